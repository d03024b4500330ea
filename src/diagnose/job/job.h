// Questions about a Snapshot that all of diagnose asks.
#pragma once

#include <string>
#include <vector>

#include "model/snapshot.h"

namespace lockstep::diagnosis {

/// Whether a member has made a certain call.
enum class Arrival : std::uint8_t {
  made,
  not_yet,
  never,    ///< It has ended, or destroyed the group.
  unknown,  ///< It is unseen, or its numbers cannot be trusted.
};

using History = std::vector<const Call*>;
using CallName = std::pair<SeriesId, std::uint64_t>;

class Job {
 public:
  explicit Job(const Snapshot& snapshot) : snapshot_(snapshot) {}

  const Snapshot& snapshot() const { return snapshot_; }
  const std::vector<Rank>& ranks() const { return snapshot_.ranks; }
  Duration age(Duration time) const { return snapshot_.now - time; }
  const Coverage& coverage() const { return snapshot_.coverage; }

  /// The ranks that are seen, and on a single host also those that may be about to be.
  std::size_t expected_ranks() const {
    return snapshot_.single_host ? static_cast<std::size_t>(snapshot_.job.world_size) : ranks().size();
  }

  /// Null if the rank is unseen.
  const Rank* rank(int number) const;
  const CallSeries& series(SeriesId id) const { return snapshot_.all_series.at(id); }
  /// A channel's group, or the series itself.
  SeriesId group_of(SeriesId id) const { return series(id).channel ? series(id).channel->group : id; }
  bool is_numbered(SeriesId id) const { return series(id).numbering == CallSeries::Numbering::known; }
  const Stack& stack(StackId id) const { return snapshot_.stacks.at(id); }
  /// Null if the source is not to be had.
  const SourceContext* source(const Frame& frame) const;

  Arrival arrival(int member, SeriesId id, std::uint64_t sequence) const;
  /// The members that have not made the call, or are not known to have.
  Ranks absent(SeriesId id, std::uint64_t sequence) const;
  /// Whether a member is known not to have made it, or is about to attach here.
  bool lacks_a_member(SeriesId id, std::uint64_t sequence) const;
  /// When the rank ended or destroyed the series's group, whichever came first.
  std::optional<Duration> gone_at(const Rank& rank, SeriesId id) const;

  /// Every member is known to have made the call.
  bool have_all_made(SeriesId id, std::uint64_t sequence) const;
  /// The ranks that must exist, and of which nothing is known but that their launcher stopped them.
  Ranks unseen_ranks() const;
  /// A log shows NCCL's barrier as an all_reduce of one element.
  bool may_be_barrier(const Call& call) const;

  /// "train.py:54" for the innermost of the user's frames, or empty.
  std::string place(StackId id) const;

 private:
  const Snapshot& snapshot_;
  // Every member asks the same.
  mutable std::map<CallName, bool> lacks_a_member_;
};

/// As "train.py:15".
std::string place_of(const Frame& frame);

/// Null if the rank has not made that call, or it is no longer recorded.
const Call* find_call(const Rank& rank, SeriesId series, std::uint64_t sequence);

/// The rank's recorded calls on the series, from number 1 at the earliest up to `last`.
History history_of(const Rank& rank, SeriesId series, std::uint64_t last);

bool is_reliable_at(const Rank& rank, SeriesId series, std::uint64_t sequence);

/// How many calls the rank is known to have made on the series.
std::uint64_t calls_made(const Rank& rank, SeriesId series);

/// Null if no thread is known.
const Thread* main_thread(const Rank& rank);

/// What its main thread does, unless the whole process is halted.
Activity activity_of(const Rank& rank);

bool has_dump(const Rank& rank);

/// It reached its end, with status 0.
bool has_finished(const Rank& rank);

/// The one form for a single rank, and the other for several.
std::string_view by_number(const Ranks& ranks, std::string_view one, std::string_view several);

Ranks sorted(Ranks ranks);

}  // namespace lockstep::diagnosis
