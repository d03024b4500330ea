#include "source/inline_blocks.h"

#include <utility>

namespace lockstep::source {
namespace {

bool is_call(Tokens tokens, std::size_t at) {
  return at > 0 && tokens[at].is("(") &&
         (tokens[at - 1].is_identifier() || tokens[at - 1].is_any({")", "]"}));
}

bool has_call(Tokens tokens) {
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    if (is_call(tokens, at)) return true;
  }
  return false;
}

bool never_communicates(const Token& callee) {
  return callee.is_any({"print",  "list",   "tuple", "set",    "dict",   "sum", "min",
                        "max",    "any",    "all",   "sorted", "len",    "int", "float",
                        "append", "extend", "cat",   "stack",  "tensor", "mean"});
}

class Search {
 public:
  Search(const Outline& outline, const RankConditions& conditions, const Statement& statement, int line)
      : outline_(outline), conditions_(conditions), statement_(statement), line_(line) {}

  std::vector<Block> run() && {
    search_items(statement_.tokens);
    return std::move(blocks_);
  }

 private:
  bool covers_line(Tokens tokens) const {
    return !tokens.empty() && tokens.front().line <= line_ && line_ <= tokens.back().last_line;
  }

  bool asks_rank(Tokens condition) const { return conditions_.tells_ranks_apart(condition, statement_); }

  void add(Block::Kind kind, const Token& keyword, Tokens whole, bool depends_on_rank) {
    blocks_.push_back(
        {kind, keyword.line, whole.back().last_line, outline_.text_of(keyword.line), depends_on_rank});
  }

  void search_items(Tokens tokens) {
    for (const Tokens item :
         split_at(tokens, {",", ":", "=", "+=", "-=", "*=", "/=", ":=", "return", "yield", "assert"})) {
      if (!covers_line(item)) continue;
      add_conditionals(item);
      search_brackets(item);
    }
  }

  void add_conditionals(Tokens item) {
    bool depends_on_rank = false;
    const Token* keyword = nullptr;
    // In `a if b else c if d else e`, only the conditions up to the line's own arm decide.
    for (Tokens rest = item; covers_line(rest);) {
      const std::size_t if_at = find_outside_brackets(rest, {"if"});
      const std::size_t else_at = find_outside_brackets(rest, {"else"}, if_at);
      if (else_at == rest.size()) break;
      if (!depends_on_rank) keyword = &rest[if_at];
      depends_on_rank = depends_on_rank || asks_rank(rest.subspan(if_at + 1, else_at - if_at - 1));
      rest = rest.subspan(else_at + 1);
    }
    if (keyword != nullptr) {
      add(Block::Kind::branch, *keyword, item, depends_on_rank);
      return;
    }
    // `rank == 0 and save()`. Any other `and` is too common to be worth a mention.
    for (std::size_t at = find_outside_brackets(item, {"and", "or"}); at < item.size();
         at = find_outside_brackets(item, {"and", "or"}, at + 1)) {
      const Tokens rest = item.subspan(at + 1);
      if (covers_line(rest) && has_call(rest) && asks_rank(item.first(at))) {
        add(Block::Kind::branch, item[at], item, true);
        return;
      }
    }
  }

  void search_brackets(Tokens item) {
    for (std::size_t at = 0; at < item.size(); at += item[at].extent) {
      if (!item[at].opens() || !covers_line(item.subspan(at, item[at].extent))) continue;
      // A frame gives no column. In `gather(x, parts if rank == 0 else None)` the call is likelier to be
      // the one that communicates than its argument, and that call is made on every rank.
      if (is_call(item, at) && item[at].line == line_ && !never_communicates(item[at - 1])) continue;
      const Tokens content = inside(item, at);
      const std::size_t for_at = find_outside_brackets(content, {"for"});
      if (covers_line(content)) add_comprehension(content, for_at);
      search_items(content.first(for_at));
    }
  }

  void add_comprehension(Tokens content, std::size_t at) {
    while (at < content.size()) {
      const std::size_t end = find_outside_brackets(content, {"for", "if"}, at + 1);
      if (content[at].is("for")) {
        add(Block::Kind::loop, content[at], content, false);
      } else {
        add(Block::Kind::branch, content[at], content, asks_rank(content.subspan(at + 1, end - at - 1)));
      }
      at = end;
    }
  }

  const Outline& outline_;
  const RankConditions& conditions_;
  const Statement& statement_;
  int line_;
  std::vector<Block> blocks_;
};

}  // namespace

std::vector<Block> inline_blocks(const Outline& outline, const RankConditions& conditions,
                                 const Statement& statement, int line) {
  return Search(outline, conditions, statement, line).run();
}

}  // namespace lockstep::source
