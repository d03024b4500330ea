#include "evidence/dumps/dump_states.h"

#include <algorithm>
#include <set>

namespace lockstep::evidence {
namespace {

bool needs_all_members(Op op) {
  return op == Op::all_reduce || op == Op::all_gather || op == Op::reduce_scatter || op == Op::barrier;
}

using CallName = std::pair<SeriesId, std::uint64_t>;

// The unfinished calls on Gloo after which the rank still completed a collective: on the same group, or for a
// send or recv, on any. Latest first.
std::vector<Call*> passed_calls(const std::vector<CallSeries>& all_series, Rank& rank) {
  std::vector<Call*> passed;
  std::set<SeriesId> went_on;
  for (auto call = rank.calls.rbegin(); call != rank.calls.rend(); ++call) {
    const CallSeries& series = all_series[call->series];
    if (series.queued) continue;
    if (call->state == CallState::sent && !series.channel) went_on.insert(call->series);
    if (call->state == CallState::failed &&
        (series.channel ? !went_on.empty() : went_on.contains(call->series)))
      passed.push_back(&*call);
  }
  return passed;
}

void leave_out_withdrawn(Rank& rank) {
  std::map<SeriesId, std::uint64_t> counts;
  for (Call& call : rank.calls) {
    if (call.state == CallState::withdrawn) ++counts[call.series];
    if (const auto count = counts.find(call.series); count != counts.end()) call.sequence -= count->second;
  }
  std::erase_if(rank.calls, [](const Call& call) { return call.state == CallState::withdrawn; });
  for (const auto& [series, count] : counts) {
    rank.progress[series].calls -= count;
    // It may have made more such calls before its ring begins.
    if (rank.forgot_series) rank.progress[series].unreliable_from = 1;
  }
}

// How many calls all members of each group surely sent, even if every call in `passed` was refused.
std::map<SeriesId, std::uint64_t> surely_sent(const std::vector<Rank*>& ranks,
                                              const std::vector<Call*>& passed) {
  const std::set<const Call*> in_doubt(passed.begin(), passed.end());
  std::map<SeriesId, std::uint64_t> sent;
  for (const Rank* rank : ranks) {
    if (rank->forgot_series) continue;
    std::map<SeriesId, std::uint64_t> doubts;
    for (const Call& call : rank->calls) {
      if (in_doubt.contains(&call)) ++doubts[call.series];
      if (proves_all_came(call))
        sent[call.series] = std::max(sent[call.series], call.sequence - doubts[call.series]);
    }
  }
  return sent;
}

// An irecv that its rank has left behind is no wait. And newer releases give a number to a call whose
// arguments Gloo then refuses: a peer has completed a call under that number, and has counted fewer.
void settle_passed(const std::vector<CallSeries>& all_series, const std::vector<Rank*>& ranks) {
  std::vector<Call*> passed;
  std::set<CallName> names;
  for (Rank* rank : ranks) {
    for (Call* call : passed_calls(all_series, *rank)) {
      passed.push_back(call);
      names.emplace(call->series, call->sequence);
    }
  }
  if (passed.empty()) return;
  std::set<SeriesId> completed_by_peer;
  std::map<SeriesId, std::set<std::uint64_t>> counts;
  for (const Rank* rank : ranks) {
    for (const Call& call : rank->calls) {
      if (call.state == CallState::sent && names.contains({call.series, call.sequence}))
        completed_by_peer.insert(call.series);
    }
    for (const auto& [series, progress] : rank->progress) counts[series].insert(progress.calls);
  }
  auto sent = surely_sent(ranks, passed);
  for (Rank* rank : ranks) {
    const std::vector<Call*> own = passed_calls(all_series, *rank);
    std::map<SeriesId, std::uint64_t> refused;
    // Earliest first, as the recorder may only have been late to hear of the end of the latest.
    for (auto each = own.rbegin(); each != own.rend(); ++each) {
      const SeriesId series = (*each)->series;
      if (all_series[series].channel) {
        (*each)->state = CallState::sent;
      } else if (completed_by_peer.contains(series) && counts[series].size() > 1 &&
                 rank->progress[series].calls > sent[series] + refused[series]++) {
        (*each)->state = CallState::withdrawn;
      }
    }
    leave_out_withdrawn(*rank);
  }
}

// A peer cannot have completed a call that this rank never made: its dump was written earlier than the
// peer's.
void distrust_outdated(const std::vector<CallSeries>& all_series, const std::vector<Rank*>& ranks) {
  std::vector<std::uint64_t> completed(all_series.size());
  for (const Rank* rank : ranks) {
    for (const Call& call : rank->calls) {
      if (proves_all_came(call)) completed[call.series] = std::max(completed[call.series], call.sequence);
    }
  }
  for (Rank* rank : ranks) {
    const auto is_behind = [&](const auto& entry) {
      return entry.second.calls < completed[entry.first] && !entry.second.unreliable_from;
    };
    const bool has_moved_on = std::ranges::any_of(rank->progress, [&](const auto& entry) {
      return all_series[entry.first].queued && is_behind(entry);
    });
    for (auto& entry : rank->progress) {
      if (is_behind(entry) || (has_moved_on && !entry.second.unreliable_from))
        entry.second.unreliable_from = entry.second.calls + 1;
    }
    if (!has_moved_on) continue;
    rank->forgot_series = true;
    for (Call& call : rank->calls) call.state = CallState::sent;
  }
}

// The last call that no member is known to have missed.
std::uint64_t reached_by_all(const CallSeries& series, SeriesId id, const std::vector<Rank*>& ranks) {
  std::uint64_t least = UINT64_MAX;
  for (const int member : series.members) {
    const auto rank = std::ranges::lower_bound(ranks, member, {}, &Rank::rank);
    if (rank == ranks.end() || (*rank)->rank != member) continue;
    if (const auto progress = (*rank)->progress.find(id); progress != (*rank)->progress.end()) {
      least = std::min(least, progress->second.calls);
    } else if (!(*rank)->forgot_series) {
      return 0;
    }
  }
  return least;
}

// Some releases retire a call alike whether it completed or raised.
void settle_retired(const std::vector<CallSeries>& all_series, const std::vector<Rank*>& ranks) {
  std::vector<std::uint64_t> reached;
  for (SeriesId id = 0; id < all_series.size(); ++id)
    reached.push_back(reached_by_all(all_series[id], id, ranks));
  for (Rank* rank : ranks) {
    for (Call& call : rank->calls) {
      if (call.state != CallState::entered) continue;
      const bool was_missed = needs_all_members(call.signature.op) && call.sequence > reached[call.series];
      call.state = was_missed ? CallState::failed : CallState::sent;
    }
  }
}

// The recorder hears of a call's end a moment after the script does, so the last calls of a healthy job may
// look unfinished. One that all members made alike, or that gave a peer its result, held up nobody.
void settle_unfinished(const std::vector<CallSeries>& all_series, const std::vector<Rank*>& ranks) {
  struct Tally {
    Signature first;
    std::size_t alike = 0;
    bool gave_result = false;
  };
  std::map<CallName, Tally> unfinished;
  for (const Rank* rank : ranks) {
    for (const Call& call : rank->calls) {
      if (call.state == CallState::failed && !all_series[call.series].queued)
        unfinished.try_emplace({call.series, call.sequence}, Tally{call.signature});
    }
  }
  const auto tally_of = [&](const Call& call) {
    const auto found = unfinished.find({call.series, call.sequence});
    return found == unfinished.end() ? nullptr : &found->second;
  };
  for (const Rank* rank : ranks) {
    for (const Call& call : rank->calls) {
      Tally* tally = tally_of(call);
      if (tally == nullptr) continue;
      const Op op = call.signature.op;
      if (!is_point_to_point(op) && compare_collectives(tally->first, call.signature) != Difference::none)
        continue;
      ++tally->alike;
      if (needs_all_members(op) && call.state == CallState::sent) tally->gave_result = true;
    }
  }
  for (Rank* rank : ranks) {
    for (Call& call : rank->calls) {
      const Tally* tally = call.state == CallState::failed ? tally_of(call) : nullptr;
      if (tally != nullptr && (tally->gave_result || tally->alike == all_series[call.series].members.size()))
        call.state = CallState::sent;
    }
  }
}

}  // namespace

bool proves_all_came(const Call& call) {
  return call.state == CallState::sent && needs_all_members(call.signature.op) && call.signature.count != 0;
}

void settle_states(const std::vector<CallSeries>& all_series, const std::vector<Rank*>& ranks) {
  settle_passed(all_series, ranks);
  distrust_outdated(all_series, ranks);
  // In this order, since a call that was only retired is no proof of a result.
  settle_unfinished(all_series, ranks);
  settle_retired(all_series, ranks);
}

}  // namespace lockstep::evidence
