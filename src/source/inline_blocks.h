// Branches and loops within one statement: conditional expressions, comprehensions, `a and b()`.
#pragma once

#include <vector>

#include "model/code.h"
#include "source/outline.h"
#include "source/rank_conditions.h"

namespace lockstep::source {

/// Those of `statement` that are around `line`, outermost first.
std::vector<Block> inline_blocks(const Outline& outline, const RankConditions& conditions,
                                 const Statement& statement, int line);

}  // namespace lockstep::source
