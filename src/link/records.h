// What monitors tell each other. One of them, the hub, serves the store and diagnoses the whole job; the
// others are its spokes. Nothing here is ever stored, and only monitors of one version share a secret.
#pragma once

#include <algorithm>

#include "model/diagnosis.h"
#include "model/snapshot.h"
#include "model/status.h"

namespace lockstep::link {

/// The rank that started a host's monitor.
using HostId = int;

/// A few of a series's calls: the latest, and those at the latest multiples of each power of two. So hosts
/// that are far apart still have one in common, and its running hash covers all before it.
struct Digest {
  struct Sample {
    std::uint64_t sequence = 0;
    std::uint64_t running_hash = 0;
    Signature signature;
  };
  std::uint64_t series = 0;
  bool queued = false;
  std::vector<Sample> samples;
};

/// What the hub goes by in deciding when to ask for a snapshot.
struct HostCondition {
  std::optional<Duration> troubled_for;  ///< Since a rank last failed, or came to dispute a call.
  std::optional<Duration> paused_for;    ///< The shortest of the pauses in the ranks' calls.
  bool is_waiting = false;
  bool is_disputed = false;
};

/// From each spoke, a few times a second. Its size does not depend on the rate of calls.
struct Heartbeat {
  std::string host;
  Ranks ranks;
  int guarded_ranks = 0;  ///< In the whole job, as far as this host knew when it started.
  HostCondition condition;
  Duration since_call{};
  std::optional<Duration> interrupted_for;
  std::vector<Digest> digests;
  std::uint64_t status_requests = 0;
  bool has_left = false;  ///< Its monitor is going, and can print nothing more.
  std::map<Unchecked, std::string> unchecked;

  // Filled in by Spoke.
  std::uint64_t number = 0;
  std::uint64_t answered = 0;  ///< The round of its SnapshotReply.
};

/// The hub wants each host's part of a Snapshot.
struct SnapshotRequest {
  std::uint64_t round = 0;
  std::uint32_t depth = 0;  ///< Calls for each rank.
  bool with_source = false;
  TrainingRecord::Detail training =
      TrainingRecord::Detail::none;  ///< If asked for, the two above do not apply.
};

inline constexpr std::uint32_t kCallsOfABriefSnapshot = 64;

/// For a whole snapshot: as many as the hub has room and time for.
constexpr std::uint32_t calls_of_each_rank(int world_size) {
  constexpr std::uint32_t kCallsOfAJob = 1U << 19U;
  return std::max<std::uint32_t>(kCallsOfAJob / static_cast<std::uint32_t>(world_size), 8);
}

struct SnapshotReply {
  /// That of a host whose ranks have all ended, which answers every later request too.
  static constexpr std::uint64_t kFinal = ~std::uint64_t{0};

  std::uint64_t round = 0;
  Snapshot snapshot;  ///< On the hub's clock.
};

/// What the diagnosing monitor tells the others.
struct Announcement {
  enum class Kind : std::uint8_t {
    fault,
    stall,
    known_stall,  ///< To be saved, and not printed again.
    resumed,
    withdrawn,
    release,  ///< Of a barrier that was reported while some of the ranks that left it were still at work.
    warning,  ///< Of a silent fault.
    warning_withdrawn,
  };
  Kind kind = Kind::fault;
  Diagnosis diagnosis;
  std::string words;  ///< For what is resumed or withdrawn; may be empty.

  // Filled in by Hub.
  std::uint64_t number = 0;
  HostId printer = 0;  ///< Prints it in full.
  std::string printing_host;
};

/// From the hub, many times a second.
struct Bulletin {
  std::string host;
  Ranks ranks;
  std::string job;
  std::uint64_t clear_round = 0;  ///< The latest in which nothing was found.
  bool ends_ranks = false;
  bool is_closing = false;  ///< No more will be announced.

  // Filled in by Hub.
  std::uint64_t number = 0;
  Duration now{};
  SnapshotRequest request;
  std::uint64_t announcement = 0;
  std::uint64_t status = 0;
  bool has_last_snapshot = false;  ///< The hub's own ranks have ended, and it may be killed with them.
};

/// Under --strict, a host's call as the first to make it, or to be compared with that one.
struct PendingCall {
  std::uint64_t sequence = 0;
  std::uint32_t retry = 0;  ///< How many calls with this number the backend had refused.
  int rank = 0;
  std::uint64_t running_hash = 0;
  Signature signature;
  std::vector<std::int64_t> sends, receives;  ///< As in Call.
};

}  // namespace lockstep::link
