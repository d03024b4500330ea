// What surrounds a line of Python.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/code.h"
#include "source/outline.h"
#include "source/rank_conditions.h"

namespace lockstep::source {

class PythonFile {
 public:
  /// Nothing if `text` cannot be Python.
  static std::optional<PythonFile> parse(std::string text);

  /// Nothing if the line holds no code: then this is not the file that ran.
  std::optional<SourceContext> context_of(int line) const;

 private:
  explicit PythonFile(std::unique_ptr<const Outline> outline);

  Block block(Block::Kind kind, const Statement& clause) const;
  bool depends_on_rank(const Statement& clause) const;
  std::vector<Block> blocks_around(const Statement& statement) const;
  std::vector<Block> exits_past(const Statement& statement) const;

  std::unique_ptr<const Outline> outline_;
  RankConditions conditions_;
};

}  // namespace lockstep::source
