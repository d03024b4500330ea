#include "source/machine_code.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "model/cpp_names.h"
#include "model/libraries.h"
#include "model/words.h"
#include "os/files.h"
#include "os/spawn.h"

namespace lockstep::source {
namespace {

using FramesByOffset = std::map<int, Stack>;

bool is_a_librarys_header(const std::string& file) {
  return std::ranges::any_of(
      std::to_array<std::string_view>(
          {"/include/c++/", "/include/torch/", "/include/ATen/", "/include/c10/", "/include/lockstep/"}),
      [&](std::string_view folder) { return contains(file, folder); });
}

// For each address it prints that, and then two lines for each function there, innermost first.
void ask_addr2line(const std::string& program, FramesByOffset& frames) {
  std::vector<std::string> command = {"addr2line", "-aCfi", "-e", program};
  for (const auto& entry : frames) command.push_back((std::ostringstream() << std::hex << entry.first).str());
  std::istringstream lines(os::run_to_end(command).output);
  Stack* stack = nullptr;
  for (std::string function, place; std::getline(lines, function);) {
    if (function.starts_with("0x")) {
      stack = &frames[static_cast<int>(std::strtol(function.c_str(), nullptr, 16))];
    } else if (std::getline(lines, place) && stack != nullptr) {
      const std::size_t colon = place.rfind(':');
      const std::string file = place.substr(0, colon);
      const int line = std::atoi(place.c_str() + colon + 1);
      if (line > 0 && !is_a_librarys_header(file))
        stack->insert(stack->begin(), {os::name_as_built(file, program), line, bare_function_name(function)});
    }
  }
}

}  // namespace

void MachineCode::look_up(std::vector<Stack>& stacks) {
  const auto is_machine_code = [](const Frame& frame) { return frame.file.starts_with(kMachineCodePrefix); };
  std::map<std::string, FramesByOffset> unknown;
  for (const Stack& stack : stacks) {
    for (const Frame& frame : stack) {
      if (is_machine_code(frame) && !known_[frame.file].contains(frame.line)) unknown[frame.file][frame.line];
    }
  }
  if (known_.empty()) return;
  for (auto& [file, frames] : unknown) {
    ask_addr2line(file.substr(kMachineCodePrefix.size()), frames);
    known_[file].merge(frames);
  }
  for (Stack& stack : stacks) {
    Stack resolved;
    for (const Frame& frame : stack) {
      const Stack& found = is_machine_code(frame) ? known_[frame.file][frame.line] : Stack{frame};
      resolved.insert(resolved.end(), found.begin(), found.end());
    }
    stack = std::move(resolved);
  }
}

}  // namespace lockstep::source
