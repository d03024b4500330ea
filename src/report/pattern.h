// A regular expression whose first group is what it finds.
#pragma once

#include <re2/re2.h>

#include <array>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::report {

using Replacer = std::function<std::string(const std::string&)>;

/// Bytes and not UTF-8, as a log may hold any.
class Pattern {
 public:
  explicit Pattern(std::string_view text) : expression_(std::string(text), RE2::Latin1) {}

  bool matches(const std::string& text) const { return RE2::FullMatch(text, expression_); }

  std::string replace(const std::string& text, const Replacer& replacer) const {
    std::string result;
    std::size_t done = 0;
    std::array<re2::StringPiece, 2> groups;
    while (expression_.Match(text, done, text.size(), RE2::UNANCHORED, groups.data(), groups.size())) {
      const auto begin = static_cast<std::size_t>(groups[1].data() - text.data());
      result.append(text, done, begin - done).append(replacer(text.substr(begin, groups[1].size())));
      done = begin + groups[1].size();
    }
    return result.append(text, done);
  }

  void find(const std::string& text, const std::function<void(const std::string&)>& take) const {
    replace(text, [&](const std::string& found) {
      take(found);
      return "";
    });
  }

 private:
  RE2 expression_;
};

}  // namespace lockstep::report
