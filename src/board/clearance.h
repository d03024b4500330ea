// A rank asks its monitor whether other hosts object to a call, and waits for the answer. It does so for each
// call under --strict, and otherwise for those that are new.
#pragma once

#include "board/lookout.h"

namespace lockstep::board {

struct Clearance {
  bool is_answered = false;
  std::optional<Dispute> objection;
};

/// For the rank; one call at a time. If no answer comes, later calls do not wait until the monitor resumes.
Clearance ask_for_clearance(Board& board, Slab& slab, Position position);

// For the monitor.

/// 0 if the rank is not asking.
Position call_to_clear(const Slab& slab);
void answer_clearance(Slab& slab, Position position, const std::optional<Dispute>& objection);
void resume_clearing(Board& board);
/// Returns when the roster's `clearance_requests` is no longer `seen`, or after `timeout`.
void await_clearance_request(Board& board, std::uint32_t seen, Duration timeout);

}  // namespace lockstep::board
