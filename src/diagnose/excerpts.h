// The frames and source lines that a report shows for a stack.
#pragma once

#include "diagnose/fault.h"

namespace lockstep::diagnosis {

/// The innermost of the user's frames, `most` in all unless more are marked, with their lines and marks.
std::vector<Excerpt> excerpts_of(const Job& job, StackId stack, const std::vector<Mark>& marks,
                                 std::size_t most);

/// The sides' last calls, for the HTML report. `order` lists the sides to show.
std::vector<Lane> lanes_of(const Job& job, const Fault& fault, const std::vector<std::size_t>& order);

}  // namespace lockstep::diagnosis
