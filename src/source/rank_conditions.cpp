#include "source/rank_conditions.h"

#include <string>
#include <utility>

namespace lockstep::source {
namespace {

constexpr int kMostDefinitionsFollowed = 32;

bool is_about_this_rank(Meaning meaning) {
  return meaning == Meaning::rank || meaning == Meaning::rank_test;
}

std::string joined(Tokens tokens) {
  std::string text;
  for (const Token& token : tokens) text.append(token.text);
  return text;
}

bool is_flag(Tokens tokens) {
  return tokens.size() == 1 && tokens.front().is_any({"None", "True", "False"});
}

// What a script assigns when it runs alone: `master_process = True`, `local_rank = -1`.
bool is_constant(Tokens tokens) {
  return is_flag(tokens) || std::ranges::all_of(tokens, [](const Token& token) {
           return token.kind == Token::Kind::number || token.is("-");
         });
}

// `local_rank != -1` and its like ask whether the job is distributed, and all ranks answer alike.
bool holds_for_all_or_none(std::string_view comparison) {
  constexpr std::string_view kAlike =
      " ==-1 !=-1 >-1 <=-1 >=0 <0 ==None !=None isNone isnotNone -1== -1!= -1< 0<= 0> ";
  return kAlike.find(std::string(" ").append(comparison).append(" ")) != std::string_view::npos;
}

// The text of the first plain string among `arguments`, as in `os.environ["RANK"]`.
std::string_view key_in(Tokens arguments) {
  for (const Tokens argument : split_at(arguments, {","})) {
    const std::string_view text = argument.front().text;
    if (argument.size() == 1 && text.size() > 2 && (text.front() == '"' || text.front() == '\'')) {
      return text.substr(1, text.size() - 2);
    }
  }
  return {};
}

// A rank read from the environment is a string, and "0" is as true as "1".
bool is_bare_environment_read(Tokens tokens) {
  const std::size_t bracket = find_outside_brackets(tokens, {"(", "["});
  return bracket < tokens.size() && bracket + tokens[bracket].extent == tokens.size() &&
         find_outside_brackets(tokens, {"environ", "getenv"}) < bracket;
}

std::string_view class_around(const Statement& statement) {
  const Statement* scope = statement.scope();
  while (scope != nullptr && scope->keyword != "class") scope = scope->scope();
  return scope == nullptr || scope->tokens.empty() ? "" : scope->tokens.front().text;
}

bool has_parameter(const Statement& function, std::string_view name) {
  const std::size_t bracket = find_outside_brackets(function.tokens, {"("});
  if (function.keyword != "def" || bracket == function.tokens.size()) return false;
  return std::ranges::any_of(split_at(inside(function.tokens, bracket), {","}),
                             [name](Tokens parameter) { return parameter.front().is(name); });
}

}  // namespace

RankConditions::RankConditions(const Outline& outline) {
  for (const Statement& statement : outline.statements()) {
    const Tokens tokens = statement.tokens;
    if (tokens.empty()) continue;
    if (statement.keyword.empty()) {
      index_assignment(statement);
    } else if (statement.keyword == "for") {
      for (const Token& target : tokens.first(find_outside_brackets(tokens, {"in"}))) {
        if (target.is_identifier())
          definitions_.emplace(target.text, Definition{&statement, statement.scope(), {}, false});
      }
    } else if (const Statement* last = statement.last_child; statement.keyword == "def" && last != nullptr &&
                                                             last->keyword.empty() &&
                                                             last->tokens.front().is("return")) {
      const Statement* scope = statement.scope();
      const bool is_method = scope != nullptr && scope->keyword == "class";
      definitions_.emplace(tokens.front().text, Definition{last, scope, last->tokens.subspan(1), is_method});
    }
  }
}

void RankConditions::index_assignment(const Statement& statement) {
  const Tokens tokens = statement.tokens;
  const std::size_t equals = find_outside_brackets(tokens, {"="});
  if (equals == tokens.size()) return;
  const std::vector<Tokens> targets =
      split_at(tokens.first(find_outside_brackets(tokens, {":", "="})), {","});
  const std::vector<Tokens> values = split_at(tokens.subspan(equals + 1), {","});
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Tokens target = targets[i];
    const bool is_attribute = target.size() == 3 && target[0].is("self");
    const Tokens value = targets.size() == values.size() ? values[i] : Tokens();
    if ((target.size() == 1 || is_attribute) && (value.empty() || !is_constant(value))) {
      definitions_.emplace(target.back().text,
                           Definition{&statement, statement.scope(), value, is_attribute});
    }
  }
}

// The last one before `where` in its own scope, or else the last one in the nearest scope around it.
const RankConditions::Definition* RankConditions::find_definition(std::string_view name, bool is_attribute,
                                                                  const Statement& where) const {
  const auto [first, last] = definitions_.equal_range(name);
  const Statement* own_scope = where.scope();
  for (const Statement* scope = own_scope;; scope = scope->scope()) {
    const Definition* found = nullptr;
    for (auto entry = first; entry != last; ++entry) {
      const Definition& definition = entry->second;
      const Statement& statement = *definition.statement;
      if (definition.is_attribute != is_attribute || &statement == &where) continue;
      if (is_attribute) {
        if (scope != nullptr && scope->keyword == "class" && statement.is_within(*scope)) found = &definition;
      } else if (definition.scope == scope && (scope != own_scope || statement.line <= where.line)) {
        if (statement.keyword != "for" || where.is_within(statement)) found = &definition;
      }
    }
    if (found != nullptr || scope == nullptr || (!is_attribute && has_parameter(*scope, name))) return found;
  }
}

bool RankConditions::tells_ranks_apart(Tokens expression, const Statement& where) const {
  // The items of a `with` may be in brackets.
  if (!expression.empty() && expression.front().is("(") && expression.front().extent == expression.size()) {
    expression = inside(expression, 0);
  }
  int budget = kMostDefinitionsFollowed;
  const Lookup lookup{&where, &budget};
  return std::ranges::any_of(split_at(expression, {","}), [&](Tokens item) {
    item = item.first(find_outside_brackets(item, {"as"}));
    const Meaning meaning = of_expression(item, lookup);
    if (meaning == Meaning::restriction) return where.is_decorator() || where.keyword == "with";
    return is_about_this_rank(meaning) && !is_bare_environment_read(item);
  });
}

Meaning RankConditions::of_expression(Tokens tokens, Lookup lookup) const {
  const std::size_t if_at = find_outside_brackets(tokens, {"if"});
  const std::size_t else_at = find_outside_brackets(tokens, {"else"}, if_at);
  if (else_at < tokens.size()) {
    const Tokens chosen = tokens.first(if_at);
    // `writer = Writer() if rank == 0 else None` makes a test of `writer`.
    if ((is_flag(chosen) || is_flag(tokens.subspan(else_at + 1))) &&
        is_about_this_rank(of_expression(tokens.subspan(if_at + 1, else_at - if_at - 1), lookup))) {
      return Meaning::rank_test;
    }
    return of_expression(chosen, lookup);
  }
  if (find_outside_brackets(tokens, {"and", "or"}) == tokens.size() &&
      (tokens.empty() || !tokens.front().is("not"))) {
    return of_comparison(tokens, lookup);
  }
  for (Tokens operand : split_at(tokens, {"and", "or"})) {
    while (!operand.empty() && operand.front().is("not")) operand = operand.subspan(1);
    if (!is_bare_environment_read(operand) && is_about_this_rank(of_comparison(operand, lookup)))
      return Meaning::rank_test;
  }
  return Meaning::unrelated;
}

Meaning RankConditions::of_comparison(Tokens tokens, Lookup lookup) const {
  const std::vector<Tokens> sides = split_at(tokens, {"==", "!=", "<", "<=", ">", ">=", "is", "not", "in"});
  if (sides.size() == 1) return of_arithmetic(sides.front(), lookup);
  for (const Tokens side : sides) {
    const Meaning meaning = of_arithmetic(side, lookup);
    if (meaning == Meaning::rank_test) return meaning;
    const auto begin = static_cast<std::size_t>(side.data() - tokens.data());
    const std::string the_rest = joined(tokens.first(begin)) + joined(tokens.subspan(begin + side.size()));
    if (meaning == Meaning::rank && !holds_for_all_or_none(the_rest)) return Meaning::rank_test;
  }
  return Meaning::unrelated;
}

// `rank % 2` and `3 + rank` still differ by rank alone. `loss + rank` is a loss.
Meaning RankConditions::of_arithmetic(Tokens tokens, Lookup lookup) const {
  if (tokens.size() > 2 && tokens[1].is(":=")) tokens = tokens.subspan(2);
  const std::size_t divided = find_outside_brackets(tokens, {"%", "//"});
  Meaning result = Meaning::unrelated;
  for (const Tokens operand : split_at(tokens.first(divided), {"+", "-", "*", "&", "|", "^"})) {
    if (is_constant(operand)) continue;
    result = of_primary(operand, lookup);
    if (!is_about_this_rank(result)) return result;
  }
  return result;
}

// A name with its attributes, calls and subscripts. The last name decides: arguments and indices do not.
Meaning RankConditions::of_primary(Tokens tokens, Lookup lookup) const {
  if (tokens.front().is("(") && tokens.front().extent == tokens.size()) {
    const std::vector<Tokens> items = split_at(inside(tokens, 0), {","});
    return items.size() == 1 ? of_expression(items.front(), lookup) : Meaning::unrelated;
  }
  std::string_view name;
  std::string_view owner;
  std::size_t last = 0;
  for (std::size_t at = 0; at < tokens.size(); at += tokens[at].extent) {
    if (tokens[at].is_identifier() && (at == 0 || tokens[at - 1].is("."))) {
      owner = std::exchange(name, tokens[at].text);
    } else if (!tokens[at].is_any({".", "(", "["})) {
      return Meaning::unrelated;
    }
    last = at;
  }
  if (name.empty()) return Meaning::unrelated;
  if (tokens[last].opens()) {
    const Tokens arguments = inside(tokens, last);
    if (tokens[last].is("[") || name == "get" || name == "getenv" || name == "getattr") {
      return meaning_of_name(key_in(arguments), name);
    }
    if (name == "int" || name == "bool" || name == "str") return of_expression(arguments, lookup);
  }
  return of_name(name, owner, lookup);
}

Meaning RankConditions::of_name(std::string_view name, std::string_view owner, Lookup lookup) const {
  const Meaning by_name = meaning_of_name(name, owner == "self" ? class_around(*lookup.where) : owner);
  if (by_name == Meaning::rank_test || !(owner.empty() || owner == "self")) return by_name;
  const Definition* definition = find_definition(name, !owner.empty(), *lookup.where);
  if (definition == nullptr || (*lookup.budget)-- <= 0) return by_name;
  // In `for rank in range(world_size)` it is each rank in turn, the same on all.
  if (definition->statement->keyword == "for") return Meaning::unrelated;
  const Meaning by_value = of_expression(definition->value, {definition->statement, lookup.budget});
  // `self.rank = rank` says nothing that the class's name has not.
  if (by_name == Meaning::other_rank && definition->value.size() == 1) return by_name;
  return by_value == Meaning::unrelated ? by_name : by_value;
}

}  // namespace lockstep::source
