// A line's context in a form that is short enough to compare in full.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "source/python_file.h"

namespace lockstep::source {

/// "loop 1-5, branch 2-3 by rank".
inline std::string describe(const std::vector<Block>& blocks) {
  constexpr std::array kKinds = {"branch",  "loop",      "guarded", "handler", "cleanup",
                                 "context", "decorator", "skip",    "stop"};
  std::string text;
  for (const Block& block : blocks) {
    text.append(text.empty() ? "" : ", ").append(kKinds.at(static_cast<std::size_t>(block.kind))).append(" ");
    text.append(std::to_string(block.line)).append("-").append(std::to_string(block.last_line));
    if (block.depends_on_rank) text.append(" by rank");
  }
  return text;
}

/// Of the first line that has `HERE` in it. Throws if there is no context.
inline SourceContext context_here(const std::string& code) {
  const std::string before = code.substr(0, code.find("HERE"));
  const auto line = static_cast<int>(std::count(before.begin(), before.end(), '\n')) + 1;
  return PythonFile::parse(code).value().context_of(line).value();
}

inline std::string blocks(const std::string& code) {
  return describe(context_here(code).blocks);
}

inline std::string exits(const std::string& code) {
  return describe(context_here(code).exits);
}

}  // namespace lockstep::source
