#include "source/python_file.h"

#include <utility>

#include "source/inline_blocks.h"

namespace lockstep::source {
namespace {

using Kind = Block::Kind;

std::optional<Kind> kind_of(const Statement& clause) {
  if (clause.is_any({"if", "elif", "else", "case"})) return Kind::branch;
  if (clause.is_loop()) return Kind::loop;
  if (clause.keyword == "except") return Kind::handler;
  if (clause.keyword == "finally") return Kind::cleanup;
  if (clause.keyword == "with") return Kind::context;
  if (clause.keyword == "try" && clause.next != nullptr && clause.next->keyword == "except")
    return Kind::guarded;
  return std::nullopt;
}

// The clause that is tried just before this one, or null.
const Statement* earlier_branch(const Statement& clause) {
  const Statement* previous = clause.previous;
  if (previous == nullptr) return nullptr;
  if (clause.is_any({"elif", "else"}) && previous->is_any({"if", "elif"})) return previous;
  return clause.keyword == "case" ? previous : nullptr;
}

// The simple statement that the body of `clause` always ends in, or null.
const Statement* ending_of(const Statement& clause) {
  const Statement* last = clause.last_child;
  while (last != nullptr && last->keyword == "with") last = last->last_child;
  return last != nullptr && last->keyword.empty() ? last : nullptr;
}

bool leaves_function(Tokens tokens) {
  if (tokens.front().is("return")) return true;
  std::string start;
  for (const Token& token : tokens.first(find_outside_brackets(tokens, {"("}))) start.append(token.text);
  return start == "exit" || start == "quit" || start == "sys.exit" || start == "os._exit" ||
         start == "raiseSystemExit";
}

const Statement* loop_around(const Statement& statement) {
  const Statement* around = statement.parent;
  while (around != nullptr && !around->is_loop() && !around->is_scope()) around = around->parent;
  return around != nullptr && around->is_loop() ? around : nullptr;
}

// A loop's header runs again on every pass, so it counts as inside.
bool repeats(const Statement* loop, const Statement& statement) {
  return loop != nullptr && (loop == &statement || statement.is_within(*loop));
}

bool share_a_loop(const Statement& exit, const Statement& statement) {
  const Statement* loop = loop_around(exit);
  while (loop != nullptr && !repeats(loop, statement)) loop = loop_around(*loop);
  return loop != nullptr;
}

}  // namespace

std::optional<PythonFile> PythonFile::parse(std::string text) {
  std::unique_ptr<const Outline> outline = Outline::parse(std::move(text));
  if (outline == nullptr) return std::nullopt;
  return PythonFile(std::move(outline));
}

PythonFile::PythonFile(std::unique_ptr<const Outline> outline)
    : outline_(std::move(outline)), conditions_(*outline_) {}

std::optional<SourceContext> PythonFile::context_of(int line) const {
  const Statement* statement = outline_->statement_at(line);
  if (statement == nullptr) return std::nullopt;
  SourceContext context{outline_->text_of(line), blocks_around(*statement), exits_past(*statement)};
  for (Block& found : inline_blocks(*outline_, conditions_, *statement, line))
    context.blocks.push_back(std::move(found));
  return context;
}

Block PythonFile::block(Kind kind, const Statement& clause) const {
  return {kind, clause.line, clause.last_line, outline_->text_of(clause.line), depends_on_rank(clause)};
}

bool PythonFile::depends_on_rank(const Statement& clause) const {
  if (clause.keyword == "case" && conditions_.tells_ranks_apart(clause.parent->tokens, *clause.parent))
    return true;
  for (const Statement* branch = &clause; branch != nullptr; branch = earlier_branch(*branch)) {
    Tokens condition = branch->tokens;
    if (branch->keyword == "case") {
      condition = condition.subspan(std::min(find_outside_brackets(condition, {"if"}) + 1, condition.size()));
    }
    if (branch->is_any({"if", "elif", "while", "with", "case"}) &&
        conditions_.tells_ranks_apart(condition, *branch)) {
      return true;
    }
  }
  return false;
}

std::vector<Block> PythonFile::blocks_around(const Statement& statement) const {
  std::vector<Block> blocks;
  if (statement.is_loop()) blocks.push_back(block(Kind::loop, statement));
  // A call in the condition of an elif is reached only if the branches before it were not taken.
  if (const Statement* earlier = earlier_branch(statement)) {
    blocks.push_back(block(Kind::branch, statement));
    blocks.back().depends_on_rank = depends_on_rank(*earlier);
  }
  const Statement* around = statement.parent;
  for (; around != nullptr && !around->is_scope(); around = around->parent) {
    if (const std::optional<Kind> kind = kind_of(*around)) blocks.push_back(block(*kind, *around));
  }
  if (around != nullptr) {
    for (const Statement* above = around->previous; above != nullptr && above->is_decorator();
         above = above->previous) {
      if (conditions_.tells_ranks_apart(above->tokens.subspan(1), *above)) {
        blocks.push_back(
            {Kind::decorator, above->line, around->last_line, outline_->text_of(above->line), true});
      }
    }
  }
  std::reverse(blocks.begin(), blocks.end());
  return blocks;
}

std::vector<Block> PythonFile::exits_past(const Statement& statement) const {
  std::vector<Block> exits;
  const Statement* scope = statement.scope();
  for (const Statement& clause : outline_->statements()) {
    if (!clause.is_any({"if", "elif", "else", "case", "except"}) || clause.scope() != scope) continue;
    const Statement* ending = ending_of(clause);
    if (ending == nullptr || statement.is_within(clause)) continue;
    const Token& word = ending->tokens.front();
    const bool is_way_past = word.is_any({"continue", "break"})
                                 ? repeats(loop_around(*ending), statement)
                                 : leaves_function(ending->tokens) &&
                                       (clause.line < statement.line || share_a_loop(clause, statement));
    if (is_way_past) exits.push_back(block(word.is("continue") ? Kind::skip : Kind::stop, clause));
  }
  return exits;
}

}  // namespace lockstep::source
