// Decides whether an expression tells ranks apart. A rank inside such a condition gets the blame, so
// the answer is no when in doubt.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "source/outline.h"
#include "source/rank_names.h"

namespace lockstep::source {

class RankConditions {
 public:
  explicit RankConditions(const Outline& outline);

  /// `expression` is part of `where`, whose place decides what its variables stand for.
  bool tells_ranks_apart(Tokens expression, const Statement& where) const;

 private:
  /// An assignment, a loop variable, or a function that ends in `return value`.
  struct Definition {
    const Statement* statement;
    const Statement* scope;
    Tokens value;
    bool is_attribute;
  };

  /// How many more definitions one question may follow. Assignments can form cycles.
  struct Lookup {
    const Statement* where;
    int* budget;
  };

  void index_assignment(const Statement& statement);
  const Definition* find_definition(std::string_view name, bool is_attribute, const Statement& where) const;

  Meaning of_expression(Tokens tokens, Lookup lookup) const;
  Meaning of_comparison(Tokens tokens, Lookup lookup) const;
  Meaning of_arithmetic(Tokens tokens, Lookup lookup) const;
  Meaning of_primary(Tokens tokens, Lookup lookup) const;
  Meaning of_name(std::string_view name, std::string_view owner, Lookup lookup) const;

  std::multimap<std::string_view, Definition> definitions_;  // Each name's are in file order.
};

}  // namespace lockstep::source
