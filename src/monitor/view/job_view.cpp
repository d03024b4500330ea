#include "monitor/view/job_view.h"

#include <algorithm>
#include <utility>

#include "diagnose/diagnose.h"
#include "monitor/view/hub_view.h"
#include "monitor/view/spoke_view.h"
#include "os/clock.h"

namespace lockstep::monitor {
namespace {

using namespace std::chrono_literals;

// Whether some rank waits, or is ahead of another. If not, their stacks are of no interest.
bool has_open_calls(const Snapshot& snapshot) {
  std::map<SeriesId, std::pair<std::uint64_t, std::size_t>> calls_and_holders;
  for (const Rank& rank : snapshot.ranks) {
    if (rank.exit_state.process_gone && rank.exit_state.kind != ExitState::Kind::finished) return true;
    if (std::ranges::any_of(rank.threads, [](const Thread& thread) { return thread.wait.has_value(); }))
      return true;
    if (!rank.calls.empty() && rank.calls.back().in_backward && snapshot.now - rank.calls.back().time > 2s)
      return true;
    const auto is_open_on_device = [&](const Call& call) {
      return (call.on_device == OnDevice::not_reached || call.on_device == OnDevice::unfinished) &&
             snapshot.now - call.time > 1500ms;
    };
    if (std::ranges::any_of(rank.calls, is_open_on_device)) return true;
    for (const auto& [series, progress] : rank.progress) {
      auto& [calls, holders] = calls_and_holders.try_emplace(series, progress.calls, 0).first->second;
      if (calls != progress.calls) return true;
      ++holders;
    }
  }
  return std::ranges::any_of(calls_and_holders, [&](const auto& entry) {
    return entry.second.first > 0 &&
           entry.second.second <
               std::min(snapshot.all_series[entry.first].members.size(), snapshot.ranks.size());
  });
}

}  // namespace

link::HostCondition JobView::local_condition() const {
  constexpr Duration kQuiet = 500ms;
  const Duration now = os::now();
  link::HostCondition condition;
  const auto lower = [&](std::optional<Duration>& age, Duration since) {
    age = std::min(age.value_or(Duration::max()), now - since);
  };
  std::optional<Duration> left_for;
  for (const auto& [rank, watched] : observer_.ranks()) {
    if (watched.troubled || watched.disputes > 0) lower(condition.troubled_for, watched.changed_at);
    condition.is_disputed = condition.is_disputed || watched.disputes > 0;
    if (!watched.is_present()) {
      lower(left_for, watched.changed_at);
    } else if (now - watched.called_at >= kQuiet || situation_.is_stalled) {
      lower(condition.paused_for, std::max(watched.called_at, watched.changed_at));
      condition.is_waiting = condition.is_waiting || watched.may_be_waiting();
    }
  }
  if (condition.paused_for && left_for) condition.paused_for = std::min(condition.paused_for, left_for);
  return condition;
}

// A job that keeps calling costs nothing. One that has paused or been disturbed gets snapshots often at
// first, and then less and less.
bool JobView::is_snapshot_due() {
  const link::HostCondition condition = local_condition();
  if (condition.troubled_for && *condition.troubled_for < 2s) return true;
  const Duration youngest = std::min(condition.troubled_for.value_or(Duration::max()),
                                     condition.paused_for.value_or(Duration::max()));
  const Duration longest = std::clamp<Duration>(situation_.first_threshold() / 16, 250ms, 1s);
  return youngest != Duration::max() &&
         os::now() - situation_.diagnosed_at >= std::clamp<Duration>(youngest / 8, 200ms, longest);
}

// A scheduler also stops the whole job because one rank has failed, and that failure is still a finding.
bool JobView::is_interrupted(const Snapshot& snapshot, std::optional<Duration> at) const {
  const auto failed_before = [&](const Rank& rank) {
    const ExitState& exit_state = rank.exit_state;
    const bool has_failed = exit_state.kind != ExitState::Kind::running &&
                            (exit_state.kind != ExitState::Kind::finished || exit_state.status != 0);
    return has_failed && exit_state.time + 20ms + snapshot.clock_error < *at;
  };
  // The first rank to end shows whether the signal ended the job. Later on, only an exit of its own counts.
  const ExitState* first = nullptr;
  for (const Rank& rank : snapshot.ranks) {
    if (rank.exit_state.kind != ExitState::Kind::running &&
        (first == nullptr || rank.exit_state.time < first->time))
      first = &rank.exit_state;
  }
  return at && snapshot.now - *at < kLongestShutdown &&
         (first == nullptr || first->kind == ExitState::Kind::finished || first->time - *at < 60s) &&
         (snapshot.clock_error == Duration{} || std::ranges::none_of(snapshot.ranks, failed_before));
}

Snapshot JobView::take_snapshot(Depth depth) {
  constexpr std::size_t kBriefDepth = 256;
  constexpr std::size_t kDepthWithStacks = 512;
  const bool had_fresh_stacks = std::exchange(has_fresh_stacks_, false);
  Snapshot snapshot;
  if (depth == Depth::brief) {
    const bool is_disputed = local_condition().is_disputed;
    const std::size_t calls = is_disputed ? board::kRecords : kBriefDepth;
    snapshot = observer_.snapshot(calls);
    // Early, as the ranks' answers also name their data workers, which may be the ones at work.
    const auto slept = time_all_have_slept(snapshot, situation_.idle_limit.has_value());
    has_fresh_stacks_ = is_disputed || has_open_calls(snapshot) || slept >= situation_.first_threshold() / 4;
    if (has_fresh_stacks_) {
      observer_.ask_for_stacks();
      snapshot = observer_.snapshot(calls);
    }
  } else if (depth == Depth::whole) {
    if (!had_fresh_stacks) observer_.ask_for_stacks();
    snapshot = observer_.full_snapshot();
  } else {
    if (depth == Depth::with_stacks) observer_.ask_for_stacks();
    snapshot = observer_.snapshot(depth == Depth::with_stacks ? kDepthWithStacks : 0);
  }
  snapshot.interrupted = is_interrupted(snapshot, situation_.interrupted_at);
  return snapshot;
}

bool JobView::is_status_due() {
  const std::uint64_t requests = status_server_.count_requests();
  return requests != std::exchange(status_requests_, requests);
}

bool JobView::has_called_since(Duration time) const {
  return std::ranges::any_of(observer_.ranks(),
                             [&](const auto& entry) { return entry.second.called_at > time; });
}

std::unique_ptr<JobView> make_job_view(board::Board& board, Observer& observer, UserOutput& output,
                                       const JobView::Situation& situation) {
  const std::optional<LinkPlan> plan = link_plan_from_environment();
  if (!plan) return std::make_unique<JobView>(board, observer, situation);
  if (plan->listener >= 0) return std::make_unique<HubView>(*plan, board, observer, output, situation);
  return std::make_unique<SpokeView>(*plan, board, observer, output, situation);
}

}  // namespace lockstep::monitor
