#include "source/source.h"

#include <map>
#include <set>

#include "model/libraries.h"
#include "source/python_file.h"
#include "source/trusted_text.h"

namespace lockstep {
namespace {

std::map<std::string, std::set<int>> wanted_lines(const std::vector<Stack>& stacks) {
  std::map<std::string, std::set<int>> lines;
  for (const Stack& stack : stacks) {
    const std::vector<const Frame*> users = user_frames(stack);
    for (const Frame* frame : users) lines[frame->file].insert(frame->line);
    for (const Frame& frame : stack) {
      if (users.empty() || library_of(frame.file).empty()) lines[frame.file].insert(frame.line);
    }
  }
  return lines;
}

}  // namespace

void add_source(Snapshot& snapshot, std::chrono::system_clock::time_point job_started) {
  for (const auto& [path, lines] : wanted_lines(snapshot.stacks)) {
    std::optional<std::string> text = source::read_trusted_text(path, job_started);
    if (!text) continue;
    const std::optional<source::PythonFile> file = source::PythonFile::parse(std::move(*text));
    if (!file) continue;
    for (const int line : lines) {
      if (std::optional<SourceContext> context = file->context_of(line))
        snapshot.source[{path, line}] = std::move(*context);
    }
  }
}

}  // namespace lockstep
