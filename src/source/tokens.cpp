#include "source/tokens.h"

#include <utility>

namespace lockstep::source {
namespace {

// Python's own limit on brackets. It also bounds every recursion over tokens.
constexpr std::size_t kDeepestNesting = 200;

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

bool is_name_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_' ||
         is_digit(letter) || static_cast<unsigned char>(letter) >= 0x80;
}

bool is_quote(char letter) {
  return letter == '"' || letter == '\'';
}

bool is_string_prefix(std::string_view word) {
  return word.size() <= 2 && word.find_first_not_of("rRbBuUfFtT") == std::string_view::npos && word != "ff";
}

class Lexer {
 public:
  explicit Lexer(std::span<const std::string_view> lines) : lines_(lines) {}

  std::optional<std::vector<LogicalLine>> run() {
    std::vector<LogicalLine> result;
    for (; !at_end(); next_line()) {
      LogicalLine line{.indent = read_indent()};
      if (!read_logical_line(line.tokens)) return std::nullopt;
      if (!line.tokens.empty()) result.push_back(std::move(line));
    }
    return result;
  }

 private:
  bool at_end() const { return row_ >= lines_.size(); }
  std::string_view rest() const { return at_end() ? "" : lines_[row_].substr(column_); }
  char peek() const { return rest().empty() ? '\n' : rest().front(); }

  void next_line() {
    ++row_;
    column_ = 0;
  }

  void advance() {
    if (rest().empty()) {
      next_line();
    } else {
      ++column_;
    }
  }

  bool take(std::string_view text) {
    if (!rest().starts_with(text)) return false;
    column_ += text.size();
    return true;
  }

  std::string_view take_word() {
    const std::string_view from = rest();
    while (is_name_letter(peek())) advance();
    return from.substr(0, from.size() - rest().size());
  }

  int read_indent() {
    constexpr int kTabStop = 8;
    for (int indent = 0;; advance()) {
      if (peek() == ' ') {
        ++indent;
      } else if (peek() == '\t') {
        indent += kTabStop - indent % kTabStop;
      } else if (peek() == '\f') {
        indent = 0;
      } else {
        return indent;
      }
    }
  }

  bool read_logical_line(std::vector<Token>& tokens) {
    std::vector<std::size_t> open;
    while (!at_end()) {
      if (peek() == '\n' || peek() == '#') {
        if (open.empty()) return true;
        next_line();
      } else if (rest() == "\\") {
        next_line();
      } else if (peek() == ' ' || peek() == '\t' || peek() == '\f') {
        advance();
      } else if (!read_token(tokens.emplace_back()) || !match_brackets(tokens, open)) {
        return false;
      }
    }
    return false;
  }

  static bool match_brackets(std::vector<Token>& tokens, std::vector<std::size_t>& open) {
    const Token& last = tokens.back();
    if (last.is_any({"(", "[", "{"})) open.push_back(tokens.size() - 1);
    if (!last.is_any({")", "]", "}"})) return open.size() <= kDeepestNesting;
    if (open.empty()) return false;
    Token& opener = tokens[open.back()];
    opener.extent = tokens.size() - open.back();
    open.pop_back();
    return std::string_view("([{").find(opener.text) == std::string_view(")]}").find(last.text);
  }

  bool read_token(Token& token) {
    const std::string_view from = rest();
    const std::size_t first_row = row_;
    const std::string_view word = take_word();
    if (is_quote(peek()) && is_string_prefix(word)) {
      token.kind = Token::Kind::string;
      if (!skip_string(word, 0)) return false;
    } else if (!word.empty()) {
      token.kind = is_digit(word.front()) ? Token::Kind::number : Token::Kind::name;
      if (token.kind == Token::Kind::number && take(".")) take_word();
    } else if (!take_symbol()) {
      return false;
    }
    token.line = static_cast<int>(first_row) + 1;
    token.last_line = static_cast<int>(row_) + 1;
    token.text = row_ == first_row ? from.substr(0, from.size() - rest().size()) : from;
    return true;
  }

  bool take_symbol() {
    if (std::string_view("()[]{},;.~").find(peek()) != std::string_view::npos) {
      advance();
      return true;
    }
    if (take("!=") || take("->")) return true;
    if (std::string_view("+-*/%@&|^<>=:").find(peek()) == std::string_view::npos) return false;
    if (!take("**") && !take("//") && !take("<<") && !take(">>")) advance();
    take("=");
    return true;
  }

  bool skip_string(std::string_view prefix, std::size_t depth) {
    const bool has_fields = prefix.find_first_of("fFtT") != std::string_view::npos;
    const bool triple = rest().starts_with("'''") || rest().starts_with(R"(""")");
    const std::string_view quote = rest().substr(0, triple ? 3 : 1);
    take(quote);
    while (!at_end() && (triple || peek() != '\n')) {
      if (take(quote)) return true;
      if (take("\\")) {
        // Even in a raw string this keeps a quote from closing it, but it never hides a field.
        if (peek() != '{') advance();
      } else if (has_fields && take("{")) {
        if (!take("{") && !skip_field(depth + 1)) return false;
      } else {
        advance();
      }
    }
    return false;
  }

  // Since Python 3.12 a field of an f-string may hold any expression, its own quotes included.
  bool skip_field(std::size_t depth) {
    int brackets = 0;
    while (!at_end() && depth <= kDeepestNesting) {
      const std::string_view word = take_word();
      if (is_quote(peek())) {
        if (!skip_string(is_string_prefix(word) ? word : "", depth)) return false;
        continue;
      }
      if (brackets == 0 && take("}")) return true;
      if (brackets == 0 && take(":")) return skip_format(depth);
      if (peek() == '(' || peek() == '[' || peek() == '{') ++brackets;
      if (peek() == ')' || peek() == ']' || peek() == '}') --brackets;
      if (peek() == '#') column_ = lines_[row_].size();
      advance();
    }
    return false;
  }

  bool skip_format(std::size_t depth) {
    while (!at_end()) {
      if (take("}")) return true;
      if (!take("{")) {
        advance();
      } else if (!skip_field(depth + 1)) {
        return false;
      }
    }
    return false;
  }

  std::span<const std::string_view> lines_;
  std::size_t row_ = 0;
  std::size_t column_ = 0;
};

}  // namespace

bool Token::is_identifier() const {
  return kind == Kind::name &&
         !is_any({"and",  "as",     "assert", "async",  "await", "class",  "def",  "del", "elif",
                  "else", "except", "for",    "from",   "if",    "import", "in",   "is",  "lambda",
                  "not",  "or",     "raise",  "return", "while", "with",   "yield"});
}

std::size_t find_outside_brackets(Tokens tokens, std::initializer_list<std::string_view> words,
                                  std::size_t from) {
  while (from < tokens.size() && !tokens[from].is_any(words)) from += tokens[from].extent;
  return std::min(from, tokens.size());
}

std::vector<Tokens> split_at(Tokens tokens, std::initializer_list<std::string_view> words) {
  std::vector<Tokens> pieces;
  for (std::size_t begin = 0; begin < tokens.size();) {
    const std::size_t end = find_outside_brackets(tokens, words, begin);
    if (end > begin) pieces.push_back(tokens.subspan(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::optional<std::vector<LogicalLine>> tokenize(std::span<const std::string_view> lines) {
  return Lexer(lines).run();
}

}  // namespace lockstep::source
