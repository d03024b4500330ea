#include "source/outline.h"

#include <utility>

namespace lockstep::source {
namespace {

// Python's own limit.
constexpr std::size_t kDeepestIndent = 100;

bool starts_clause(Tokens tokens, const Statement* parent) {
  // `match` and `case` are keywords only where they can be nothing else.
  if (tokens.front().is("match")) return tokens.back().is(":");
  if (tokens.front().is("case")) return parent != nullptr && parent->keyword == "match";
  return tokens.front().is_any(
      {"if", "elif", "else", "for", "while", "try", "except", "finally", "with", "def", "class"});
}

// A lambda in the header has a colon of its own.
std::size_t find_header_colon(Tokens tokens) {
  int lambdas = 0;
  for (std::size_t at = 0; at < tokens.size(); at += tokens[at].extent) {
    if (tokens[at].is("lambda")) ++lambdas;
    if (tokens[at].is(":") && lambdas-- == 0) return at;
  }
  return tokens.size();
}

Statement simple_statement(Tokens tokens) {
  return {.tokens = tokens, .line = tokens.front().line, .last_own_line = tokens.back().last_line};
}

}  // namespace

bool Statement::is_within(const Statement& clause) const {
  const Statement* around = parent;
  while (around != nullptr && around != &clause) around = around->parent;
  return around != nullptr;
}

const Statement* Statement::scope() const {
  const Statement* around = parent;
  while (around != nullptr && !around->is_scope()) around = around->parent;
  return around;
}

std::unique_ptr<const Outline> Outline::parse(std::string text) {
  std::unique_ptr<Outline> outline(new Outline(std::move(text)));
  return outline->build() ? std::move(outline) : nullptr;
}

Outline::Outline(std::string text) : text_(std::move(text)) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string_view rest = text_;
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  // Python counts a lone carriage return as a line ending too.
  while (!rest.empty()) {
    lines_.push_back(rest.substr(0, rest.find_first_of("\r\n")));
    rest.remove_prefix(lines_.back().size());
    rest.remove_prefix(std::min<std::size_t>(rest.starts_with("\r\n") ? 2 : 1, rest.size()));
  }
}

bool Outline::build() {
  auto tokenized = tokenize(lines_);
  if (!tokenized) return false;
  logical_lines_ = std::move(*tokenized);

  struct Body {
    int indent;
    Statement* clause;
    Statement* last;
  };
  std::vector<Body> open = {{0, nullptr, nullptr}};
  Statement* needs_body = nullptr;
  for (const LogicalLine& line : logical_lines_) {
    if ((needs_body != nullptr) != (line.indent > open.back().indent)) return false;
    if (needs_body != nullptr) open.push_back({line.indent, std::exchange(needs_body, nullptr), nullptr});
    while (line.indent < open.back().indent) open.pop_back();
    if (line.indent != open.back().indent || open.size() > kDeepestIndent) return false;

    Body body = open.back();
    Tokens tokens = line.tokens;
    if (tokens.front().is("async") && tokens.size() > 1) tokens = tokens.subspan(1);
    const bool is_clause = starts_clause(tokens, body.clause);
    if (is_clause) {
      const std::size_t colon = find_header_colon(tokens);
      if (colon == tokens.size()) return false;
      const Statement header{tokens.front().text, tokens.subspan(1, colon - 1), tokens.front().line,
                             tokens[colon].line};
      body = {0, &add(header, body.clause, open.back().last), nullptr};
      tokens = tokens.subspan(colon + 1);
      if (tokens.empty()) needs_body = body.clause;
    }
    for (const Tokens piece : split_at(tokens, {";"})) {
      add(simple_statement(piece), body.clause, is_clause ? body.last : open.back().last);
    }
    for (const Body& around : open) {
      if (around.last != nullptr) around.last->last_line = line.tokens.back().last_line;
    }
  }
  return needs_body == nullptr;
}

Statement& Outline::add(Statement statement, Statement* parent, Statement*& previous) {
  statement.last_line = statement.last_own_line;
  statement.parent = parent;
  statement.previous = previous;
  Statement& added = statements_.emplace_back(statement);
  if (parent != nullptr) parent->last_child = &added;
  if (previous != nullptr) previous->next = &added;
  previous = &added;
  return added;
}

const Statement* Outline::statement_at(int line) const {
  const auto after =
      std::partition_point(statements_.begin(), statements_.end(),
                           [line](const Statement& statement) { return statement.line <= line; });
  if (after == statements_.begin() || std::prev(after)->last_own_line < line) return nullptr;
  return &*std::prev(after);
}

std::string Outline::text_of(int line) const {
  return std::string(lines_.at(static_cast<std::size_t>(line) - 1));
}

}  // namespace lockstep::source
