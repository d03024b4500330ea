#include "monitor/linked_scene.h"

#include <algorithm>
#include <utility>

#include "monitor/strict.h"
#include "os/clock.h"

namespace lockstep::monitor {

LinkedScene::LinkedScene(const LinkPlan& plan, board::Board& board, Observer& observer, Voice& voice,
                         const Situation& situation)
    : Scene(observer, situation),
      plan_(plan),
      board_(board),
      voice_(voice),
      status_desk_(board),
      began_at_(os::now()) {
  if (board.has(board::Roster::kStrict) || board.has(board::Roster::kClearsNewCalls))
    start_clearing_calls(board.path(), plan);
}

void LinkedScene::clear_new_calls() {
  if (situation_.holds_calls && !board_.has(board::Roster::kStrict) &&
      board_.set(board::Roster::kClearsNewCalls))
    start_clearing_calls(board_.path(), plan_);
}

bool LinkedScene::is_hurried() const {
  return os::now() - detailed_at_ < std::chrono::seconds(1);
}

Duration LinkedScene::age() const {
  return os::now() - began_at_;
}

Ranks LinkedScene::local_ranks() const {
  Ranks ranks;
  for (const auto& entry : observer_.seats()) ranks.push_back(entry.first);
  return ranks;
}

std::uint32_t LinkedScene::calls_for(Depth depth) const {
  if (depth == Depth::fates) return 0;
  return std::min<std::uint32_t>(link::calls_of_each_rank(board_.world_size()),
                                 depth == Depth::whole ? board::kRecords : link::kCallsOfAGlance);
}

Snapshot LinkedScene::local_detail(std::uint32_t calls, bool with_source) {
  detailed_at_ = os::now();
  if (calls > 0) observer_.ask_for_stacks();
  return with_source ? observer_.full_snapshot(calls) : observer_.snapshot(calls);
}

bool LinkedScene::has_just_ended() {
  if (ended_at_ || !observer_.have_all_left(plan_.local_ranks)) return false;
  ended_at_ = os::now();
  voice_.ask_for_time();
  return true;
}

bool LinkedScene::may_let_run_go(bool is_judged) const {
  if (!ended_at_) return false;
  if (os::now() - *ended_at_ > kLongestStay) return true;
  if (situation_.has_reported) return has_local_trouble() || !situation_.may_retract;
  return is_judged && (!has_local_trouble() || situation_.interrupted_at);
}

void LinkedScene::warn_of_lost_link(const std::string& cause) {
  if (!std::exchange(has_warned_, true))
    voice_.say("warning: " + cause + ". Until they are back in touch, each host guards its own ranks");
}

}  // namespace lockstep::monitor
