// Python source as tokens. Comments are dropped here, so nothing later can be misled by one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace lockstep::source {

struct Token {
  enum class Kind : std::uint8_t { name, number, string, symbol };

  Kind kind = Kind::symbol;
  std::string_view text;  ///< A string keeps its prefix and quotes, so it never equals a keyword.
  int line = 0;
  int last_line = 0;
  /// The tokens up to and with the matching bracket, if this opens one; otherwise 1. Stepping by it
  /// walks one level of an expression.
  std::size_t extent = 1;

  bool is(std::string_view word) const { return text == word; }
  bool is_any(std::initializer_list<std::string_view> words) const {
    return std::find(words.begin(), words.end(), text) != words.end();
  }
  bool opens() const { return extent > 1; }
  /// A name that is no keyword.
  bool is_identifier() const;
};

/// A run of tokens whose brackets are balanced.
using Tokens = std::span<const Token>;

/// The index of the first of `words` outside all brackets, from `from` on; or `tokens.size()`.
std::size_t find_outside_brackets(Tokens tokens, std::initializer_list<std::string_view> words,
                                  std::size_t from = 0);

/// The pieces between the `words` that are outside all brackets.
std::vector<Tokens> split_at(Tokens tokens, std::initializer_list<std::string_view> words);

/// What is between the bracket that opens at `index` and its match.
inline Tokens inside(Tokens tokens, std::size_t index) {
  return tokens.subspan(index + 1, tokens[index].extent - 2);
}

struct LogicalLine {
  int indent = 0;
  std::vector<Token> tokens;  ///< Never empty.
};

/// `lines` are without their endings, and must outlive the result. Nothing if they cannot be Python.
std::optional<std::vector<LogicalLine>> tokenize(std::span<const std::string_view> lines);

}  // namespace lockstep::source
