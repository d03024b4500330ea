// Finds ranks that wait for long, with no proof that they would wait for ever.
#include <algorithm>
#include <set>

#include "diagnose/detect/detect.h"
#include "diagnose/detect/sides.h"

namespace lockstep::diagnosis {
namespace {

using namespace std::chrono_literals;

// A rank that is far ahead of a peer which keeps calling is not stalled.
Duration last_progress_for(const Facts& facts, const Wait& wait) {
  Duration slowest = Duration::max();
  for (const int member : facts.graph().awaited_by(wait)) {
    const Rank* rank = facts.job.rank(member);
    if (rank == nullptr) continue;
    const Call* last = find_call(*rank, wait.series, calls_made(*rank, wait.series));
    slowest = std::min(slowest, last != nullptr && last->sequence != 0 ? last->time : Duration{});
  }
  return slowest == Duration::max() ? wait.since : std::max(wait.since, slowest);
}

// A rank whose Python is shutting down will hardly come, so that is worth a word long before a stall is.
Duration threshold_for(const Facts& facts, const Wait& wait) {
  const auto is_exiting = [&](int member) {
    const Rank* rank = facts.job.rank(member);
    return rank != nullptr && rank->exit_state.may_go_on && rank->exiting_for > 4s;
  };
  const SettleTimes& times = facts.settle_times;
  return std::ranges::any_of(facts.graph().awaited_by(wait), is_exiting)
             ? std::min(times.for_stall, times.for_cycle)
             : times.for_stall;
}

// The longest comes first.
std::vector<const Wait*> long_waits(const Facts& facts, Duration& longest) {
  const Job& job = facts.job;
  const bool is_any_exiting =
      std::ranges::any_of(job.ranks(), [](const Rank& rank) { return rank.exit_state.may_go_on; });
  std::vector<const Wait*> stalled;
  std::map<CallName, Duration> progress_by_call;
  for (const Wait& wait : facts.graph().waits()) {
    const Duration threshold = is_any_exiting ? threshold_for(facts, wait) : facts.settle_times.for_stall;
    if (!wait.holds_up_rank() || job.age(wait.since) < threshold || is_halted(wait.rank->activity) ||
        facts.graph().was_seen_before(*wait.rank, wait))
      continue;
    const auto [known, is_new] = progress_by_call.try_emplace(wait.name());
    if (is_new) known->second = last_progress_for(facts, wait);
    const Duration waited =
        std::min(job.age(std::max(wait.since, known->second)), facts.settle_times.awake_for);
    if (waited < threshold) continue;
    stalled.push_back(&wait);
    if (waited > longest) {
      longest = waited;
      std::swap(stalled.front(), stalled.back());
    }
  }
  return stalled;
}

// Each rank in one of these calls, however lately it came. Of its waits, the earliest holds up the rest.
std::vector<RankSet> sides_waiting_in(const Facts& facts, const std::vector<const Wait*>& waits) {
  std::vector<RankSet> sides;
  std::set<CallName> calls;
  std::set<int> shown;
  const auto add = [&](const Wait& wait) {
    const auto first = facts.chains().firsts().find(wait.rank->rank);
    if (first != facts.chains().firsts().end() && shown.insert(wait.rank->rank).second)
      sides.push_back(side_of_call(*wait.rank, first->second->call, Role::waiting));
  };
  for (const Wait* wait : waits) {
    calls.insert(wait->name());
    add(*wait);
  }
  for (const Wait& wait : facts.graph().waits()) {
    if (calls.contains(wait.name())) add(wait);
  }
  return folded(std::move(sides));
}

RankSet side_of_late(const Job& job, const Rank& rank) {
  // If its CPU has made the call and gone on, the line that it is at now says nothing.
  const Call* call = device_state_of(job, rank, Moment::at_failure).held_up_by_own_work;
  const bool is_device_late = call != nullptr && !is_halted(rank.activity) && rank.device_reading &&
                              rank.device_reading->time - call->time >= 1s;
  RankSet side = side_of_live(rank);
  if (is_device_late)
    side = {.role = Role::late_on_device,
            .ranks = {rank.rank},
            .representative = &rank,
            .stack = call->stack,
            .earlier_call = call};
  side.culprit = true;
  return side;
}

std::optional<Fault> stall_behind(const Facts& facts, const std::vector<const Wait*>& waits,
                                  const Ranks& late, const Ranks& unseen) {
  const Job& job = facts.job;
  std::vector<RankSet> waiting = sides_waiting_in(facts, waits);
  if (waiting.empty()) return std::nullopt;
  Fault fault{.verdict = Verdict::stalled, .sign = Sign::late_ranks};
  if (const Call* call = waiting.front().call)
    std::tie(fault.series, fault.sequence) = CallName(call->series, call->sequence);
  for (const int member : late) fault.sides.push_back(side_of_late(job, *job.rank(member)));
  fault.sides = folded(std::move(fault.sides));
  if (late.empty() && !unseen.empty()) blame_silent_hosts(job, unseen, fault);
  // Past its first call, a member that is unseen has been taking part, unguarded.
  if (fault.silent_hosts.empty() && job.snapshot().single_host && fault.sequence <= 1 && !unseen.empty()) {
    fault.sides.push_back({.role = Role::never_joined, .ranks = unseen, .culprit = true});
  } else if (fault.silent_hosts.empty()) {
    fault.unseen = unseen;
  }
  if (Chain chain = facts.chains().chain_to(fault.culprits()); chain.calls > 1)
    fault.chain = std::move(chain);
  std::ranges::move(waiting, std::back_inserter(fault.sides));
  return fault;
}

std::optional<Fault> stall_at_timeout(const Facts& facts, const Facts::Victim& victim) {
  if (!victim.has_timed_out || victim.call == nullptr) return std::nullopt;
  const Job& job = facts.job;
  // A victim that was in no call tells nothing, unless its device was seen to be late.
  Ranks late = facts.last_roots().seen;
  std::erase_if(late, [&](int rank) {
    return ending_of(job, *job.rank(rank)).kind == Ending::Kind::secondary && !job.rank(rank)->device_reading;
  });
  const std::vector<const Wait*> waits = facts.last_waits();
  if (late.empty() && facts.last_roots().unseen.empty() &&
      std::ranges::count(waits, Wait::Kind::seen, &Wait::kind) == 0)
    return std::nullopt;
  std::optional<Fault> fault = stall_behind(facts, waits, late, facts.last_roots().unseen);
  if (!fault) return fault;
  fault->timed_out = victim.ended.rank;
  const Call* call = std::ranges::find(fault->sides, Role::waiting, &RankSet::role)->call;
  fault->waited = std::max(victim.time - (call != nullptr ? call : victim.call)->time, Duration{});
  return fault;
}

std::optional<Fault> stall_by_stale_dumps(const Facts& facts) {
  const auto& stale = facts.chains().stale();
  if (stale.empty()) return std::nullopt;
  Fault fault{.verdict = Verdict::stalled, .sign = Sign::stale_dumps};
  RankSet& stuck = fault.sides.emplace_back(
      side_of_call(*facts.job.rank(stale.begin()->first), stale.begin()->second, Role::stale));
  stuck.culprit = true;
  stuck.ranks.clear();
  for (const auto& entry : stale) stuck.ranks.push_back(entry.first);
  if (const Ranks& idle = facts.last_roots().seen; !idle.empty())
    fault.sides.push_back(
        {.role = Role::absent, .ranks = idle, .representative = facts.job.rank(idle[0]), .culprit = true});
  fault.chain = facts.chains().chain_to(ranks_of(fault.sides));
  return fault;
}

std::optional<Fault> stall_of_all(const Facts& facts) {
  const Job& job = facts.job;
  const SettleTimes& times = facts.settle_times;
  const auto is_at_a_prompt = [&](const Rank& rank) {
    const Thread* thread = main_thread(rank);
    if (thread == nullptr || thread->stack == 0) return is_halted(rank.activity);
    return is_halted(rank.activity) || is_halted(thread->activity) ||
           (!times.idle_limit && job.place(thread->stack).empty());
  };
  const auto all_slept = shortest_sleep(job.snapshot(), times.idle_limit.has_value());
  if (!all_slept || std::ssize(job.ranks()) != job.snapshot().job.world_size) return std::nullopt;
  const Duration slept = std::min(*all_slept, times.awake_for);
  if (slept < std::min(times.for_stall, times.idle_limit.value_or(Duration::max())) ||
      std::ranges::any_of(facts.graph().waits(), &Wait::holds_up_rank) ||
      std::ranges::any_of(job.ranks(), is_at_a_prompt))
    return std::nullopt;
  std::vector<RankSet> sides;
  std::map<StackId, const Rank*> sleeper_at;
  for (const Rank& rank : job.ranks()) {
    sides.push_back(side_of_live(rank));
    if (activity_of(rank) == Activity::sleeping) sleeper_at.try_emplace(sides.back().stack, &rank);
  }
  // A rank that polls may be caught in its moment awake.
  for (RankSet& side : sides) {
    const auto sleeper = sleeper_at.find(side.stack);
    if (activity_of(*side.representative) == Activity::computing && sleeper != sleeper_at.end())
      side.representative = sleeper->second;
  }
  return Fault{.verdict = Verdict::stalled,
               .sign = Sign::all_asleep,
               .sides = folded(std::move(sides)),
               .is_warning = true,
               .waited = slept};
}

}  // namespace

std::optional<Duration> shortest_sleep(const Snapshot& snapshot, bool has_idle_limit) {
  // A server sleeps between its requests, and so it takes a limit to make that a fault.
  if (snapshot.ranks.empty() || (!has_idle_limit && std::ranges::none_of(snapshot.ranks, &Rank::has_trained)))
    return std::nullopt;
  Duration shortest = Duration::max();
  for (const Rank& rank : snapshot.ranks) {
    if (rank.exit_state.kind != ExitState::Kind::running || rank.left_at) return std::nullopt;
    shortest = std::min(shortest, rank.asleep_for);
  }
  return shortest;
}

void blame_silent_hosts(const Job& job, const Ranks& ranks, Fault& fault) {
  RankSet side{.role = Role::silent, .culprit = true};
  for (const SilentHost& host : job.snapshot().silent_hosts) {
    const auto is_wanted = [&](int rank) { return std::ranges::binary_search(ranks, rank); };
    if (!ranks.empty() && std::ranges::none_of(host.ranks, is_wanted)) continue;
    fault.silent_hosts.push_back(&host);
    fault.verdict = Verdict::infrastructure;
    side.ranks.insert(side.ranks.end(), host.ranks.begin(), host.ranks.end());
  }
  side.ranks = sorted(std::move(side.ranks));
  if (!side.ranks.empty()) fault.sides.insert(fault.sides.begin(), std::move(side));
}

std::optional<Fault> find_stall(const Facts& facts) {
  if (const auto& victim = facts.victim()) return stall_at_timeout(facts, *victim);
  if (facts.are_waits_over()) {
    std::optional<Fault> fault = stall_by_stale_dumps(facts);
    return fault ? fault : find_stall_in_samples(facts.job);
  }
  Duration longest{};
  const std::vector<const Wait*> stalled = long_waits(facts, longest);
  if (stalled.empty()) return stall_of_all(facts);
  const WaitChains::Roots roots = facts.chains().roots_behind(stalled);
  std::optional<Fault> fault = stall_behind(facts, stalled, roots.seen, roots.unseen);
  if (!fault) return fault;
  fault->is_warning = true;
  fault->waited = longest;
  return fault;
}

}  // namespace lockstep::diagnosis
