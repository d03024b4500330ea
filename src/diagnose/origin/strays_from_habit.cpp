// Compares each rank's latest calls, on all groups, with its own earlier passes.
#include <algorithm>
#include <span>
#include <unordered_set>

#include "diagnose/origin/strays.h"
#include "model/hash.h"

namespace lockstep::diagnosis {
namespace {

constexpr std::size_t kLatestCalls = 256;

// A call that had never before followed the one before it.
struct Departure {
  const Rank* rank = nullptr;
  const Call* call = nullptr;
  std::vector<const Call*> usual;    ///< What had followed instead.
  std::vector<const Call*> skipped;  ///< Those of them that `call` had followed in turn.
  bool is_repeated = false;          ///< The rank went this way again later.
  const Call* early = nullptr;       ///< If it comes of two calls that changed places, the first of them.

  bool has_skipped(const Call& one) const { return std::ranges::count(skipped, &one) > 0; }
};

struct Swap {
  const Call* early;
  const Call* late;
};

std::uint64_t pair_of(Likeness& likeness, const Call& first, const Call& second) {
  return mix(mix(0, likeness.of_call(first)), likeness.of_call(second));
}

void add_departures(Likeness& likeness, const Rank& rank, std::vector<Departure>& departures) {
  constexpr std::size_t kMostFollowers = 4;
  std::unordered_map<std::uint64_t, std::vector<const Call*>> followers;
  std::unordered_map<std::uint64_t, std::size_t> pairs;
  const std::size_t first = departures.size();
  const Call* early = nullptr;
  for (std::size_t i = 1; i < rank.calls.size(); ++i) {
    const Call& before = rank.calls[i - 1];
    const Call& call = rank.calls[i];
    if (before.sequence == 0 || call.sequence == 0) continue;
    std::vector<const Call*>& usual = followers[likeness.of_call(before)];
    if (++pairs[pair_of(likeness, before, call)] > 1 || usual.size() == kMostFollowers) continue;
    if (!usual.empty() && i + kLatestCalls >= rank.calls.size() && before.thread == call.thread) {
      Departure& departure = departures.emplace_back(Departure{&rank, &call, usual});
      for (const Call* left : usual) {
        if (!pairs.contains(pair_of(likeness, *left, call))) continue;
        if (i + 1 < rank.calls.size() && likeness.of_call(rank.calls[i + 1]) == likeness.of_call(*left)) {
          early = &call;
        } else {
          departure.skipped.push_back(left);
        }
      }
      if (early != nullptr && &call - early <= 2) departure.early = early;
    }
    usual.push_back(&call);
  }
  for (Departure& one : std::span(departures).subspan(first))
    one.is_repeated = pairs[pair_of(likeness, *(one.call - 1), *one.call)] > 1;
}

// Equal for two ranks that went on alike from one point of one pass. They must meet in a collective there,
// the next or the latest, since another stage may rightly do something else.
std::uint64_t going_on(Likeness& likeness, const Rank& rank, const Call& before, const Call& next) {
  constexpr std::ptrdiff_t kMostTransfersBetween = 16;
  const std::uint64_t point = mix(pair_of(likeness, before, next), before.sequence);
  if (!is_point_to_point(next.signature.op)) return mix(point, next.series);
  const Call* latest = &before;
  while (is_point_to_point(latest->signature.op) && latest > rank.calls.data() &&
         &before - latest < kMostTransfersBetween)
    --latest;
  return mix(mix(point, latest->series), latest->sequence);
}

// The last transfer on the channel of `usual` that the rank had made by then.
CallName transfer_before(const Departure& departure, const Call& usual) {
  constexpr std::ptrdiff_t kFarthest = 1024;
  const Call* call = departure.call - 1;
  while (call > &usual && call->series != usual.series && departure.call - call < kFarthest) --call;
  return {usual.series, call->series == usual.series ? call->sequence : 0};
}

bool came_just_before(Likeness& likeness, const Departure& departure, const Call& usual) {
  return departure.call - departure.rank->calls.data() >= 2 &&
         likeness.of_call(*(departure.call - 2)) == likeness.of_call(usual);
}

bool has_met_another_line(const Job& job, Likeness& likeness, const Call& call) {
  constexpr std::size_t kMostAsked = 8;
  const Ranks& members = job.series(call.series).members;
  return std::ranges::any_of(std::span(members).first(std::min(members.size(), kMostAsked)), [&](int member) {
    const Rank* rank = job.rank(member);
    const Call* other = rank != nullptr ? find_call(*rank, call.series, call.sequence) : nullptr;
    return other != nullptr && likeness.of_call(*other) != likeness.of_call(call);
  });
}

bool holds_up_next(const Call& call) {
  return call.awaited && call.awaited->position <= call.position + 1;
}

// Two calls may change places and do no harm, unless one peer has a part in both and keeps their order.
bool is_harmful(const Job& job, Likeness& likeness, const Rank& rank, Swap swap, bool is_in_cycle) {
  const auto [early, late] = swap;
  if (early->series == late->series) return is_in_cycle || has_met_another_line(job, likeness, *early);
  const Ranks members = sorted(job.series(early->series).members);
  const bool shares_a_peer = std::ranges::any_of(job.series(late->series).members, [&](int member) {
    return member != rank.rank && std::ranges::binary_search(members, member);
  });
  return shares_a_peer && (is_in_cycle || (holds_up_next(*early) && early->signature.op != Op::send));
}

std::optional<Swap> swap_behind(const Job& job, Likeness& likeness, const Departure& departure,
                                const Call& usual, const std::unordered_set<std::uint64_t>& pairs_in_job) {
  const Call* call = departure.call;
  const Rank& rank = *departure.rank;
  const bool has_skipped = departure.has_skipped(usual);
  if (has_skipped && came_just_before(likeness, departure, usual)) return Swap{call - 2, call - 1};
  if (departure.early != nullptr) return Swap{departure.early, departure.early + 1};
  if (call == &rank.calls.back()) {
    // A live rank may be about to make the call that it seems to have skipped.
    const bool is_free =
        job.coverage().is_whole && rank.exit_state.kind == ExitState::Kind::running &&
        std::ranges::none_of(rank.threads, [](const Thread& one) { return one.wait.has_value(); });
    return has_skipped && is_free && job.age(call->time) < std::chrono::seconds(1)
               ? std::optional(Swap{call, &usual})
               : std::nullopt;
  }
  // A record that begins with a swap shows only a call that came in between. Other ranks made it one sooner.
  const bool came_one_late = likeness.of_call(*(call + 1)) == likeness.of_call(usual) &&
                             pairs_in_job.contains(pair_of(likeness, *call, *(call - 1)));
  return came_one_late ? std::optional(Swap{call - 1, call}) : std::nullopt;
}

// Sends and asynchronous calls may change places and do no harm.
bool cannot_take_its_place(const Job& job, Likeness& likeness, const Call& call, const Call& usual,
                           bool is_lacked) {
  if (is_point_to_point(call.signature.op)) return false;
  // The other end of a transfer that is put off may be waiting in it, and so never come to the collective.
  const bool keeps_peer_waiting =
      !is_point_to_point(usual.signature.op) ||
      (is_lacked && place_among(job.series(call.series).members, usual.signature.root) >= 0 &&
       usual.signature.op == Op::send && usual.awaited);
  return (holds_up_next(call) && keeps_peer_waiting) || has_met_another_line(job, likeness, call);
}

}  // namespace

std::vector<Stray> strays_from_habit(const Job& job, Likeness& likeness, const Ranks& cycle) {
  std::vector<Departure> departures;
  for (const Rank& rank : job.ranks()) add_departures(likeness, rank, departures);
  if (departures.empty()) return {};

  std::unordered_map<std::uint64_t, std::size_t> ranks_by_pair, once_by_pair;
  std::map<CallName, std::size_t> ends_that_departed;
  for (const Departure& one : departures) {
    const std::uint64_t pair = pair_of(likeness, *(one.call - 1), *one.call);
    ++ranks_by_pair[pair];
    if (!one.is_repeated) ++once_by_pair[pair];
    for (const Call* usual : one.usual) {
      if (is_point_to_point(usual->signature.op)) ++ends_that_departed[transfer_before(one, *usual)];
    }
  }
  std::unordered_set<std::uint64_t> witnessed, pairs_in_job;
  for (const Rank& rank : job.ranks()) {
    const std::size_t size = rank.calls.size();
    for (std::size_t i = size - std::min(size, 2 * kLatestCalls) + 1; i < size; ++i) {
      witnessed.insert(going_on(likeness, rank, rank.calls[i - 1], rank.calls[i]));
      pairs_in_job.insert(pair_of(likeness, rank.calls[i - 1], rank.calls[i]));
    }
  }

  std::vector<Stray> strays;
  for (const Departure& one : departures) {
    const Call& before = *(one.call - 1);
    // What several ranks begin at once is a new part of the program, such as its first evaluation.
    // But what has become another stage's habit is no excuse for a rank that does it once.
    if ((one.is_repeated ? ranks_by_pair : once_by_pair)[pair_of(likeness, before, *one.call)] > 1) continue;
    for (const Call* usual : one.usual) {
      if (!witnessed.contains(going_on(likeness, *one.rank, before, *usual))) continue;
      const bool has_skipped = one.has_skipped(*usual);
      // Both ends may have left out a transfer.
      const bool is_lacked =
          !is_point_to_point(usual->signature.op) || ends_that_departed[transfer_before(one, *usual)] == 1;
      const bool is_in_cycle = std::ranges::binary_search(cycle, one.rank->rank);
      const std::optional<Swap> swap = swap_behind(job, likeness, one, *usual, pairs_in_job);
      if (swap ? is_harmful(job, likeness, *one.rank, *swap, is_in_cycle)
               : is_in_cycle || (has_skipped && is_lacked) ||
                     cannot_take_its_place(job, likeness, *one.call, *usual, is_lacked)) {
        // The second half of a swap looks like a skip, of the call that came early.
        const bool is_skip = has_skipped && !came_just_before(likeness, one, *usual);
        strays.push_back({.kind = is_skip       ? Stray::Kind::skipped
                                  : has_skipped ? Stray::Kind::came_early
                                                : Stray::Kind::other_call,
                          .rank = one.rank,
                          .call = one.call,
                          .usual = usual,
                          .is_left_out = is_skip && one.call != &one.rank->calls.back()});
      }
    }
  }
  return strays;
}

}  // namespace lockstep::diagnosis
