#include "diagnose/job/job.h"

#include <algorithm>

#include "model/libraries.h"

namespace lockstep::diagnosis {
namespace {

const Progress* progress_of(const Rank& rank, SeriesId series) {
  const auto found = rank.progress.find(series);
  return found == rank.progress.end() ? nullptr : &found->second;
}

}  // namespace

const Rank* Job::rank(int number) const {
  const auto index = static_cast<std::size_t>(number);
  if (index < ranks().size() && ranks()[index].rank == number) return &ranks()[index];
  const auto found = std::ranges::lower_bound(ranks(), number, {}, &Rank::rank);
  return found != ranks().end() && found->rank == number ? &*found : nullptr;
}

const SourceContext* Job::source(const Frame& frame) const {
  const auto found = snapshot_.source.find({frame.file, frame.line});
  return found == snapshot_.source.end() ? nullptr : &found->second;
}

std::optional<Duration> Job::gone_at(const Rank& rank, SeriesId id) const {
  if (const Progress* group = progress_of(rank, group_of(id)); group != nullptr && group->closed_at) {
    return group->closed_at;
  }
  if (rank.left_at) return rank.left_at;
  const bool has_finished = rank.exit_state.kind == ExitState::Kind::finished && !rank.exit_state.may_go_on;
  return rank.exit_state.process_gone || has_finished ? std::optional(rank.exit_state.time) : std::nullopt;
}

Arrival Job::arrival(int member, SeriesId id, std::uint64_t sequence) const {
  const Rank* seen = rank(member);
  if (seen == nullptr) return Arrival::unknown;
  const Progress* progress = progress_of(*seen, id);
  if (progress == nullptr ? seen->forgot_series : !is_reliable_at(*seen, id, sequence))
    return Arrival::unknown;
  if (progress != nullptr && progress->calls >= sequence) return Arrival::made;
  return gone_at(*seen, id) ? Arrival::never : Arrival::not_yet;
}

Ranks Job::absent(SeriesId id, std::uint64_t sequence) const {
  Ranks found;
  for (const int member : series(id).members) {
    if (arrival(member, id, sequence) != Arrival::made) found.push_back(member);
  }
  return sorted(std::move(found));
}

bool Job::lacks_a_member(SeriesId id, std::uint64_t sequence) const {
  const auto is_late = [&](int member) {
    const Arrival found = arrival(member, id, sequence);
    const bool is_awaited_here = snapshot_.single_host && sequence <= 1 && rank(member) == nullptr;
    return found == Arrival::not_yet || found == Arrival::never || is_awaited_here;
  };
  const auto [known, is_new] = lacks_a_member_.try_emplace({id, sequence});
  if (is_new) known->second = std::ranges::any_of(series(id).members, is_late);
  return known->second;
}

bool Job::have_all_made(SeriesId id, std::uint64_t sequence) const {
  return id != kNoSeries && series(id).has_all_members && absent(id, sequence).empty();
}

Ranks Job::unseen_ranks() const {
  int size = snapshot_.job.world_size;
  for (const Rank& one : ranks()) {
    if (is_named(one.rank)) size = std::max(size, one.rank + 1);
    // It may be any of them.
    if (!is_named(one.rank) && !one.calls.empty()) return {};
  }
  for (const CallSeries& one : snapshot_.all_series) size = std::max(size, one.size);
  Ranks unseen;
  for (int number = 0; number < size; ++number) {
    const Rank* seen = rank(number);
    if (seen == nullptr || (seen->progress.empty() && seen->exit_state.kind != ExitState::Kind::raised &&
                            seen->exit_state.kind != ExitState::Kind::finished))
      unseen.push_back(number);
  }
  return unseen;
}

bool Job::may_be_barrier(const Call& call) const {
  const Signature& signature = call.signature;
  return is_barrier(signature.op) ||
         (signature.op == Op::all_reduce && call.stack == 0 && signature.count <= 1 &&
          signature.dtype == Dtype::unknown && series(call.series).queued);
}

std::string Job::place(StackId id) const {
  const auto frames = user_frames(stack(id));
  return frames.empty() ? "" : place_of(*frames[0]);
}

std::string place_of(const Frame& frame) {
  return frame.file.substr(frame.file.rfind('/') + 1) + ":" + std::to_string(frame.line);
}

const Call* find_call(const Rank& rank, SeriesId series, std::uint64_t sequence) {
  for (auto call = rank.calls.rbegin(); call != rank.calls.rend(); ++call) {
    if (call->series == series && call->sequence <= sequence)
      return call->sequence == sequence ? &*call : nullptr;
  }
  return nullptr;
}

History history_of(const Rank& rank, SeriesId series, std::uint64_t last) {
  History history;
  for (const Call& call : rank.calls) {
    if (call.series == series && call.sequence >= 1 && call.sequence <= last) history.push_back(&call);
  }
  return history;
}

bool is_reliable_at(const Rank& rank, SeriesId series, std::uint64_t sequence) {
  const Progress* progress = progress_of(rank, series);
  return progress == nullptr || !progress->unreliable_from || sequence < *progress->unreliable_from;
}

std::uint64_t calls_made(const Rank& rank, SeriesId series) {
  const Progress* progress = progress_of(rank, series);
  return progress == nullptr ? 0 : progress->calls;
}

const Thread* main_thread(const Rank& rank) {
  return rank.threads.empty() ? nullptr : &rank.threads.front();
}

Activity activity_of(const Rank& rank) {
  return rank.threads.empty() || is_halted(rank.activity) ? rank.activity : rank.threads.front().activity;
}

bool has_dump(const Rank& rank) {
  return std::ranges::count(rank.quotes, 0U, &Quote::line) > 0;
}

bool has_finished(const Rank& rank) {
  return rank.exit_state.kind == ExitState::Kind::finished && rank.exit_state.status == 0;
}

std::string_view by_number(const Ranks& ranks, std::string_view one, std::string_view several) {
  return ranks.size() == 1 ? one : several;
}

Ranks sorted(Ranks ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace lockstep::diagnosis
