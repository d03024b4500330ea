// A Python file as a tree of statements, found from its indentation.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "source/tokens.h"

namespace lockstep::source {

/// A simple statement, or one clause of a compound one: `elif` and `else` stand beside their `if`.
struct Statement {
  std::string_view keyword;  ///< Of a clause, without `async`. Empty for a simple statement.
  Tokens tokens;             ///< For a clause, those between the keyword and the colon.
  int line = 0;
  int last_own_line = 0;  ///< For a clause, the line of its colon.
  int last_line = 0;      ///< With its body.
  const Statement* parent = nullptr;
  const Statement* previous = nullptr;  ///< In the same body.
  const Statement* next = nullptr;
  const Statement* last_child = nullptr;

  bool is_any(std::initializer_list<std::string_view> keywords) const {
    return std::find(keywords.begin(), keywords.end(), keyword) != keywords.end();
  }
  bool is_loop() const { return is_any({"for", "while"}); }
  bool is_scope() const { return is_any({"def", "class"}); }
  bool is_decorator() const { return keyword.empty() && tokens.front().is("@"); }
  bool is_within(const Statement& clause) const;
  /// The def or class that it is in, or null at the top level.
  const Statement* scope() const;
};

class Outline {
 public:
  /// Null if `text` cannot be Python.
  static std::unique_ptr<const Outline> parse(std::string text);

  // Statements point into the text and at each other.
  Outline(const Outline&) = delete;
  Outline& operator=(const Outline&) = delete;

  /// In file order.
  const std::deque<Statement>& statements() const { return statements_; }

  /// The last statement with code on that line, so the body of a one-line `if`. Null if there is none.
  const Statement* statement_at(int line) const;

  std::string text_of(int line) const;

 private:
  explicit Outline(std::string text);
  bool build();
  Statement& add(Statement statement, Statement* parent, Statement*& previous);

  std::string text_;
  std::vector<std::string_view> lines_;
  std::vector<LogicalLine> logical_lines_;
  std::deque<Statement> statements_;
};

}  // namespace lockstep::source
