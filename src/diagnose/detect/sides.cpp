#include "diagnose/detect/sides.h"

#include <algorithm>
#include <map>

namespace lockstep::diagnosis {
namespace {

std::string_view first_line_of(const Exception& error) {
  std::string_view message = error.message;
  message.remove_prefix(std::min(message.find_first_not_of(" \n"), message.size()));
  return message.substr(0, message.find('\n'));
}

// All that a report says of a side, but for its ranks.
auto likeness(const RankSet& side) {
  std::string words = side.call != nullptr ? describe(side.call->signature) : "";
  if (side.exception != nullptr) words.append(side.exception->type).append(first_line_of(*side.exception));
  const Rank& rank = *side.representative;
  std::array<int, 4> state{};
  if (side.role == Role::live) {
    state = {static_cast<int>(activity_of(rank)), rank.tearing_down ? 1 : 0, rank.threads_complete ? 1 : 0};
  } else if (side.role == Role::gone) {
    state = {static_cast<int>(rank.exit_state.kind), rank.exit_state.status, rank.exit_state.signal,
             rank.left_at ? 1 : 0};
  }
  return std::tuple(side.stack, side.role, side.calls, state, std::move(words));
}

bool failed_alike(const Job& job, const Ended& a, const Ended& b) {
  const Exception* first = a.ending.exception;
  const Exception* second = b.ending.exception;
  if (first != nullptr && second != nullptr) {
    return first->type == second->type && job.place(first->stack) == job.place(second->stack) &&
           first->facts.kind == second->facts.kind;
  }
  const ExitState& one = a.rank->exit_state;
  const ExitState& other = b.rank->exit_state;
  const bool may_be_one_signal =
      one.signal == other.signal || (!job.coverage().is_whole && one.signal * other.signal == 0);
  return first == second && one.kind == other.kind && one.status == other.status &&
         one.out_of_memory == other.out_of_memory && may_be_one_signal;
}

}  // namespace

RankSet side_of_call(const Rank& rank, const Call* call, Role role) {
  return {role, {rank.rank}, &rank, call, nullptr, call != nullptr ? call->stack : 0};
}

RankSet side_of_live(const Rank& rank) {
  RankSet side{Role::live, {rank.rank}, &rank};
  if (const Thread* thread = main_thread(rank); thread != nullptr && thread->stack != 0) {
    side.stack = thread->stack;
  } else if (!rank.calls.empty()) {
    side.earlier_call = &rank.calls.back();
    side.stack = side.earlier_call->stack;
  }
  return side;
}

RankSet side_of_failed(const Rank& rank, const Exception* exception) {
  RankSet side{Role::failed, {rank.rank}, &rank,
               nullptr,      exception,   exception != nullptr ? exception->stack : rank.exit_state.stack};
  if (side.stack == 0 && !rank.calls.empty() && rank.calls.back().stack != 0) {
    side.earlier_call = &rank.calls.back();
    side.stack = side.earlier_call->stack;
  }
  return side;
}

RankSet side_of_first(const Job& job, const std::vector<Ended>& failed, Ranks& others) {
  const Ended& first = failed.front();
  RankSet side = side_of_failed(*first.rank, first.ending.exception);
  for (const Ended& other : failed) {
    const bool is_alike = failed_alike(job, first, other);
    (is_alike ? side.ranks : others).push_back(other.rank->rank);
    if (is_alike && side.exception != nullptr &&
        first_line_of(*other.ending.exception) != first_line_of(*side.exception))
      side.messages_differ = true;
  }
  side.ranks = sorted(std::move(side.ranks));
  others = sorted(std::move(others));
  return side;
}

std::vector<RankSet> folded(std::vector<RankSet> sides) {
  std::vector<RankSet> merged;
  std::map<decltype(likeness(sides[0])), std::size_t> index;
  for (RankSet& side : sides) {
    const auto [entry, is_new] = index.try_emplace(likeness(side), merged.size());
    if (is_new) {
      merged.push_back(std::move(side));
    } else {
      Ranks& ranks = merged[entry->second].ranks;
      ranks.insert(ranks.end(), side.ranks.begin(), side.ranks.end());
    }
  }
  for (RankSet& side : merged) side.ranks = sorted(std::move(side.ranks));
  return merged;
}

RankSet joined(std::vector<RankSet> sides) {
  Ranks all = ranks_of(sides);
  std::vector<RankSet> alike = folded(std::move(sides));
  RankSet best = *std::ranges::max_element(alike, {}, [](const RankSet& side) {
    return std::tuple(side.call != nullptr && side.stack != 0,
                      side.call != nullptr && side.call->signature.op != Op::unknown, side.ranks.size());
  });
  if (alike.size() > 1 && best.call == nullptr) best.shown_for = best.ranks;
  best.ranks = std::move(all);
  return best;
}

Ranks ranks_of(const std::vector<RankSet>& sides) {
  Ranks ranks;
  for (const RankSet& side : sides) ranks.insert(ranks.end(), side.ranks.begin(), side.ranks.end());
  return sorted(std::move(ranks));
}

bool are_ends_unequal(const Job& job, const Fault& fault) {
  if (!fault.series || *fault.series == kNoSeries || !job.series(*fault.series).is_lined_up) return false;
  std::vector<const Call*> ends;
  for (const int member : job.series(*fault.series).members) {
    const Rank* rank = job.rank(member);
    if (const Call* call = rank != nullptr ? find_call(*rank, *fault.series, fault.sequence) : nullptr)
      ends.push_back(call);
  }
  return ends.size() == 2 && compare_calls(ends[0]->signature, ends[1]->signature,
                                           job.series(*fault.series).queued) != Difference::none;
}

bool have_all_come(const Job& job, const Fault& fault) {
  const auto is_further = [&](const RankSet& side) {
    return side.call != nullptr && side.call->series == fault.series && side.call->sequence > fault.sequence;
  };
  return fault.series && job.have_all_made(*fault.series, fault.sequence) && !are_ends_unequal(job, fault) &&
         (job.coverage().is_whole || std::ranges::none_of(fault.sides, is_further));
}

std::span<const PortDown> ports_behind(const Job& job, const Fault& fault) {
  const Exception* error = fault.sides.empty() ? nullptr : fault.sides[0].exception;
  const bool has_lost_link =
      fault.verdict == Verdict::infrastructure && error != nullptr && error->facts.kind == ErrorKind::network;
  const bool has_waited = fault.verdict == Verdict::stalled && fault.culprits().empty();
  return has_lost_link || has_waited ? job.snapshot().ports_down : std::span<const PortDown>();
}

void add_victims(const Job& job, Fault& fault) {
  const Ranks shown = ranks_of(fault.sides);
  std::vector<RankSet> victims;
  for (const Rank& rank : job.ranks()) {
    const Call* call =
        std::ranges::binary_search(shown, rank.rank) ? nullptr : first_unanswered_call(job, rank);
    if (call == nullptr) continue;
    victims.push_back(side_of_call(rank, call, Role::left_waiting));
    if (!fault.series) std::tie(fault.series, fault.sequence) = CallName(call->series, call->sequence);
  }
  std::ranges::move(folded(std::move(victims)), std::back_inserter(fault.sides));
}

Ranks Fault::culprits() const {
  Ranks ranks;
  for (const RankSet& side : sides) {
    if (side.culprit) ranks.insert(ranks.end(), side.ranks.begin(), side.ranks.end());
  }
  for (const Stray& stray : strays) ranks.push_back(stray.rank->rank);
  return sorted(std::move(ranks));
}

}  // namespace lockstep::diagnosis
