#include "model/tensor_values.h"

#include <algorithm>
#include <cctype>

#include "model/words.h"

namespace lockstep {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;
constexpr std::string_view kBlanks = " \t\r\n";

bool is_decimal(char letter) {
  return letter >= '0' && letter <= '9';
}

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

// Of the number, word or quoted string at the start of `text`; 0 if it is none that a tensor holds.
std::size_t length_of_value(std::string_view text, bool may_be_string) {
  if (may_be_string && (text[0] == '\'' || text[0] == '"'))
    return std::min(text.find(text[0], 1), text.size() - 1) + 1;
  const std::size_t sign = text[0] == '-' || text[0] == '+' ? 1 : 0;
  std::size_t end = sign;
  if (sign < text.size() && is_decimal(text[sign])) {
    end = std::min(text.find_first_not_of("0123456789.e+-j", sign), text.size());
    // Three dots mark a cut. More than one for each part of a complex number makes a version or an address.
    const std::string_view number = text.substr(0, std::min(end, text.substr(0, end).find("...")));
    if (std::ranges::count(number, '.') > (number.ends_with('j') ? 2 : 1) && end < text.size()) return 0;
  }
  for (const std::string_view word : {"nan", "inf", "True", "False"}) {
    if (text.substr(sign).starts_with(word)) end = sign + word.size();
  }
  return end == sign || (end < text.size() && is_in_name(text[end])) ? 0 : end;
}

// Values, with the brackets, commas, dots and blanks between them.
struct ValueRun {
  ValueRun(std::string_view text, bool may_hold_strings, bool ends_with_list) {
    for (std::size_t& at = read; at < text.size();) {
      const char letter = text[at];
      const bool may_be_string = may_hold_strings && depth > 0 && contains("[, ", text.substr(at - 1, 1));
      if (letter == '\\' && text.substr(at + 1).starts_with('n')) {  // A message that was printed as a repr.
        at += 2;
      } else if (contains("[],.", {&text[at], 1}) || contains(kBlanks, {&text[at], 1})) {
        depth += static_cast<int>(letter == '[') - static_cast<int>(letter == ']');
        ++at;
        if (letter == '[' || letter == ']' || letter == '.') length = at;
        if (ends_with_list && letter == ']' && depth == 0) break;
      } else if (const std::size_t size = length_of_value(text.substr(at), may_be_string)) {
        ++values;
        has_fraction = has_fraction || text.substr(at, size).find_first_of(".n") != kNowhere;
        length = at += size;
      } else {
        break;
      }
    }
  }

  std::size_t read = 0;
  std::size_t length = 0;  // Up to its last value, bracket or dot.
  int values = 0;
  int depth = 0;  // Brackets that are still open; negative if it closes those of an earlier line.
  bool has_fraction = false;
};

// Whether `before`, which a parenthesis follows, ends in the name under which values are printed.
bool ends_in_printed_name(std::string_view before) {
  std::size_t begin = before.size();
  while (begin > 0 && is_in_name(before[begin - 1])) --begin;
  const std::string_view name = before.substr(begin);
  const std::string_view module = before.substr(0, begin);
  if (module.ends_with("np.") && (name.starts_with("float") || name.starts_with("complex"))) return true;
  // With its module it is code.
  if (module.ends_with("torch.") || module.ends_with("np.") || module.ends_with("numpy.")) return false;
  return name == "matrix" || name.ends_with("tensor") || name.ends_with("Tensor") ||
         name.ends_with("array") || name.ends_with("Array");
}

// How much of `rest`, which follows "tensor(", is to go; 0 if it begins with no value.
std::size_t length_of_arguments(std::string_view rest) {
  const ValueRun run(rest, true, false);
  if (run.values == 0) return 0;
  // The device and the dtype go along, up to the parenthesis.
  const std::string_view tail = rest.substr(run.length);
  const std::size_t next = tail.find_first_not_of(", \t\r\n");
  if (next != kNowhere && tail[next] == ')') return run.length + next + 1;
  const std::size_t close = tail.find_first_of("()");
  const bool has_options = run.depth == 0 && tail.starts_with(',') && close != kNowhere && tail[close] == ')';
  return run.length + (has_options ? close + 1 : 0);
}

// Whether `run`, at the start of `rest`, is a later line of a tensor that began on another.
bool is_later_line(const ValueRun& run, std::string_view rest) {
  const std::string_view values = rest.substr(0, run.length);
  const bool fills_line = rest.find_first_not_of(", \t\r\n", run.length) == kNowhere;
  return run.values > 0 &&
         (run.depth < 0 || (fills_line && run.values > 1 && values.find_first_of(",.[") != kNowhere));
}

}  // namespace

std::string without_tensor_values(std::string_view text) {
  std::string kept;
  const std::size_t first_word = text.find_first_not_of(kBlanks);
  // Each kind of run is read once, so that a long one that stays costs no more than its length.
  std::size_t no_list_before = 0;
  std::size_t no_line_before = 0;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view before = text.substr(0, at);
    const std::string_view rest = text.substr(at);
    if (rest[0] == '(' && ends_in_printed_name(before)) {
      if (const std::size_t length = length_of_arguments(rest.substr(1))) {
        kept += "(...)";
        at += 1 + length;
        continue;
      }
    }
    // Later lines are indented, behind whatever a launcher puts first.
    if (at >= no_line_before && !contains(kBlanks, rest.substr(0, 1)) &&
        (at == first_word || before.ends_with("    ") || before.ends_with('\n'))) {
      const ValueRun run(rest, false, false);
      if (is_later_line(run, rest)) {
        kept += "...";
        at += run.length;
        continue;
      }
      no_line_before = at + run.read;
    }
    // Whole numbers in brackets are shapes and ranks.
    if (at >= no_list_before && rest[0] == '[') {
      const ValueRun run(rest, false, true);
      const bool is_cut = run.length == rest.size() || rest.substr(0, run.length).ends_with("...");
      if (run.has_fraction && (run.values > 1 || (run.depth > 0 && is_cut))) {
        kept += "[...]";
        at += run.length;
        continue;
      }
      no_list_before = at + run.read;
    }
    kept += text[at++];
  }
  return kept;
}

}  // namespace lockstep
