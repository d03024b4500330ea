#include "board/clearance.h"

#include "os/clock.h"
#include "os/futex.h"

namespace lockstep::board {

Clearance ask_for_clearance(Board& board, Slab& slab, Position position) {
  // At first the monitors have to load libtorch, and to find each other.
  const Duration patience = std::chrono::seconds(board.has(Roster::kClearingBegun) ? 2
                                                 : board.has(Roster::kStrict)      ? 15
                                                                                   : 5);
  const Duration deadline = os::now() + patience;
  if (board.has(Roster::kClearingPaused)) return {};
  slab.clearance_asked.store(position);
  os::count_and_wake(board.roster().clearance_requests);
  for (std::uint32_t answers = slab.clearance_answers.load(); slab.clearance_given.load() != position;
       answers = slab.clearance_answers.load()) {
    if (os::now() > deadline || board.has(Roster::kStoodDown) || board.has(Roster::kClearingPaused)) {
      board.set(Roster::kClearingPaused);
      return {};
    }
    os::await_change(slab.clearance_answers, answers, std::chrono::milliseconds(100));
  }
  const Objection objection = slab.objection.load();
  if (objection.peer < 0) return {.is_answered = true};
  return {true, Dispute{objection.peer, objection.theirs, static_cast<Difference>(objection.difference)}};
}

Position call_to_clear(const Slab& slab) {
  const Position asked = slab.clearance_asked.load();
  return asked == slab.clearance_given.load() ? 0 : asked;
}

void answer_clearance(Slab& slab, Position position, const std::optional<Dispute>& objection) {
  slab.objection.store(objection ? Objection{objection->theirs, objection->peer,
                                             static_cast<std::int32_t>(objection->difference)}
                                 : Objection{});
  slab.clearance_given.store(position);
  os::count_and_wake(slab.clearance_answers);
}

void resume_clearing(Board& board) {
  // Ranks read these flags at every call, so they are written only when they change.
  if (!board.has(Roster::kClearingBegun)) board.set(Roster::kClearingBegun);
  if (board.has(Roster::kClearingPaused))
    board.roster().flags.fetch_and(~std::uint32_t{Roster::kClearingPaused});
}

void await_clearance_request(Board& board, std::uint32_t seen, Duration timeout) {
  os::await_change(board.roster().clearance_requests, seen, timeout);
}

}  // namespace lockstep::board
