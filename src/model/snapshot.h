// What each rank of a job called, and what became of it. Every source of evidence makes one of these.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/code.h"
#include "model/error_facts.h"
#include "model/signature.h"
#include "model/step_timing.h"
#include "model/training_record.h"
#include "model/unchecked.h"
#include "model/words.h"

namespace lockstep {

/// Index into Snapshot::all_series.
using SeriesId = std::uint32_t;
inline constexpr SeriesId kNoSeries = ~SeriesId{0};

/// The sends from one rank to another under one tag, and their receives.
struct Channel {
  SeriesId group = 0;
  int sender = 0;
  int receiver = 0;
  int tag = 0;
};

/// A series of calls that pair by number: a group's collectives on one backend, or a channel.
struct CallSeries {
  std::string name;   ///< c10d's: "0", "1", or a hash.
  std::string label;  ///< For people: "default", or the group's description.
  std::string backend;
  Ranks members;  ///< In the group's own order, which need not be sorted.
  /// As on NCCL: a call returns once it is enqueued, and it is the device's queue that waits.
  bool queued = false;
  std::optional<Channel> channel;
  std::optional<Duration> timeout;
  enum class TimeoutSource : std::uint8_t { torch_default, script, lockstep };
  TimeoutSource timeout_source = TimeoutSource::torch_default;
  StackId timeout_set_at = 0;
  std::uint64_t key = 0;  ///< What the source of the evidence knows it by.
  /// Unbatched sends and receives run on the same CUDA stream as the group's collectives. If not, those with
  /// each peer may have one of their own.
  bool has_one_backend_queue = false;
  /// Its calls are the splits of the group's NCCL communicator, in which every member must take part.
  bool counts_splits = false;

  /// A log may not give a call's number. All such calls are then number 1.
  enum class Numbering : std::uint8_t {
    known,
    one_call,  ///< It says that they met.
    unknown,   ///< They may be different calls, even on different groups.
  };
  Numbering numbering = Numbering::known;
  /// A channel whose ends are only lined up at their first unfinished calls, so that sizes need not pair.
  bool is_lined_up = false;
  bool has_all_members = true;  ///< If not, `members` are those that a log happens to show.
  int size = 0;                 ///< How many there are then; 0 if that is unknown too.
};

enum class CallState : std::uint8_t {
  entered,    ///< The backend has it, and may yet refuse it.
  sent,       ///< The backend accepted it. It may or may not have completed.
  held,       ///< It cannot pair, and was kept from the backend.
  withdrawn,  ///< The backend refused it. It does not count, and a snapshot leaves it out.
  failed,     ///< The backend gave up on it.
};

/// How far the rank's GPU was seen to have come with a call.
enum class OnDevice : std::uint8_t {
  unknown,
  not_reached,  ///< It was still at earlier work.
  reached,      ///< Nothing tells whether the call has ended.
  unfinished,
  finished,
};

/// How far a rank's training had come, counted from the start of its process.
struct alignas(8) Training {
  std::uint32_t steps = 0;            ///< Of its optimizers. It stays 0 if they are not seen.
  std::uint16_t backward_passes = 0;  ///< Begun so far. It wraps around.
  bool is_in_step = false;            ///< A backward pass has begun since the last step.
};

struct Call {
  static constexpr std::uint8_t kUnknownQueue = 255;

  Signature signature;
  SeriesId series = 0;         ///< kNoSeries for a new_group by a rank that is no member.
  std::uint64_t sequence = 0;  ///< From 1. The making of a group is its call 0.
  CallState state = CallState::sent;
  StackId stack = 0;
  Duration time{};
  std::uint64_t running_hash = 0;  ///< Of the series up to and with this call; 0 if unknown.
  /// For an all_to_all, the elements for and from each member: one entry if even, none if unknown.
  std::vector<std::int64_t> sends, receives;

  /// For the making of a group: the number that c10d gave it, if any, and its members.
  std::optional<std::uint32_t> group_number;
  Ranks group_members;

  Training training;
  std::uint8_t thread = 0;  ///< Tells the rank's threads apart; 0 if unknown.
  bool in_backward = false;
  std::uint16_t handling = 0;  ///< Tells apart the exceptions that were being handled; 0 for none.
  std::uint64_t position = 0;  ///< Among all of the rank's calls.
  std::uint8_t queue = 0;      ///< The device queue (CUDA stream) that was current.
  /// On a queued series: the rank's calls from `position` on that use `queue` start after this one ends.
  struct Awaited {
    std::uint64_t position = 0;
    std::uint8_t queue = 0;
  };
  std::optional<Awaited> awaited;
  bool on_backend_queue = false;  ///< It is asynchronous, and runs on a CUDA stream of the backend's.
  bool replayed = false;          ///< By a CUDA graph.
  /// The position of the first call that was launched together with it, in a batch or a graph; 0 if none was.
  std::uint64_t batch = 0;
  OnDevice on_device = OnDevice::unknown;
  /// For a send or recv in a dump: its number among the rank's in that group, with any peer; 0 if unknown.
  std::uint32_t transfer_number = 0;
};

/// How far a rank has got on a series.
struct Progress {
  std::uint64_t calls = 0;
  /// From this call on, its numbers may rightly differ from its peers', as after a receive from any source.
  std::optional<std::uint64_t> unreliable_from;
  std::optional<Duration> closed_at;
  StackId closed_by = 0;
  /// The latest call with no elements that the backend skipped, and the number that it would have had.
  struct Skipped {
    std::uint64_t sequence = 0;
    StackId stack = 0;
  };
  std::optional<Skipped> skipped;
};

/// A group in which a rank's dump has a count of calls, and no entry.
struct QuietGroup {
  SeriesId like = 0;    ///< A group with the same description, in which other dumps have entries.
  bool is_own = false;  ///< `like` is this very group.
  bool counts_transfers = false;
  int place = -1;  ///< The rank's among the members, as place_among gives it.
  std::uint64_t calls = 0;
};

struct Exception {
  std::string type;
  std::string message;
  StackId stack = 0;
  std::vector<Exception> earlier;  ///< Those that were being handled when it was raised, latest first.
  bool answers_signal = false;     ///< A signal's handler raised it on purpose.
  ErrorFacts facts;
};

/// The latest exception that one line of the user's code caught.
struct CaughtError {
  Exception exception;  ///< Its stack begins with that line.
  std::uint64_t times = 0;
  std::uint32_t steps = 0;  ///< Made by then.
};

/// A metric that a library reduces over the ranks.
struct SyncedMetric {
  std::string name;
  StackId logged_at = 0;
};

enum class Activity : std::uint8_t { unknown, computing, sleeping, reading, stopped, debugged, dead };

constexpr bool is_halted(Activity activity) {
  return activity == Activity::stopped || activity == Activity::debugged;
}

struct Thread {
  std::string name;
  StackId stack = 0;
  bool daemon = false;
  bool has_communicated = false;
  Activity activity = Activity::unknown;
  Duration still_for{};  ///< How long it has been seen on this stack, with no new call by its rank.
  std::optional<Exception> handling;

  /// The call that the thread is inside of, or waits for.
  struct Wait {
    SeriesId series = 0;
    std::uint64_t sequence = 0;
    Duration since{};
    bool bounded = false;  ///< It has a timeout of its own, so the script may expect it to fail.
  };
  std::optional<Wait> wait;
  /// It will make no call unless another thread of its rank wakes it. See _threads.py.
  bool idle = false;
};

/// How a rank's program ended.
struct ExitState {
  enum class Kind : std::uint8_t {
    running,
    finished,  ///< Reached its end, or exited with `status`.
    raised,    ///< `exception` ended it.
    killed,    ///< By `signal`, which is 0 if unknown.
  };
  Kind kind = Kind::running;
  bool process_gone = false;  ///< Until then, its connections may be open.
  int status = 0;
  int signal = 0;
  bool out_of_memory = false;  ///< The kernel's OOM killer struck at that time.
  Duration time{};
  /// For a running rank: what it was handling when it destroyed its groups.
  std::optional<Exception> exception;
  StackId stack = 0;  ///< Where it called exit.
  /// Its exit handlers have run, but Python is still shutting down, and a destructor may yet make calls.
  bool may_go_on = false;
};

/// A timeout that a library was given, and did not apply because the group existed already.
struct IgnoredTimeout {
  Duration timeout{};
  std::string given_to;
  StackId stack = 0;
};

/// The backend's watchdog has given up on a rank's calls. It aborts them next, and as a rule the process.
struct BackendFailure {
  /// Numbered as c10d::ErrorType.
  enum class Kind : std::uint8_t { timeout = 1, error, error_elsewhere };
  Kind kind = Kind::timeout;
  Duration time{};
  std::optional<Exception> device_error;  ///< What the driver then said, if the device itself had failed.
};

/// When the calls' `on_device` was read. After a BackendFailure it is not read again.
struct DeviceReading {
  Duration time{};
  Duration moved_at{};  ///< When the device last reached or finished a call.
};

struct UncheckedCalls {
  Unchecked reason{};
  std::string group;
  StackId stack = 0;  ///< Of the first.
};

/// A line of a log, or what a dump says, as evidence.
struct Quote {
  std::string file;
  std::uint64_t line = 0;  ///< 0 for a dump.
  std::string text;

  bool operator==(const Quote&) const = default;
};

struct Rank {
  int rank = 0;
  std::string host;
  std::string device;
  int pid = 0;
  /// Oldest first. The earliest may be lost.
  std::vector<Call> calls;
  /// A series that is absent here has not been made by this rank, unless `forgot_series`.
  std::map<SeriesId, Progress> progress;
  bool forgot_series = false;
  std::vector<QuietGroup> quiet_groups;
  /// The position after the last gap in a dump. Calls that finished out of turn leave such gaps.
  std::uint64_t unbroken_from = 0;
  std::vector<SeriesId>
      untracked_channels;  ///< Groups in which some of its sends or receives have no channel.
  std::uint64_t unchecked_calls = 0;
  std::vector<UncheckedCalls> unchecked;  ///< One for each reason.
  std::optional<DeviceReading> device_reading;
  std::optional<BackendFailure> backend_failure;

  std::vector<Thread> threads;
  bool threads_complete = false;          ///< `threads` lists all of them, as they are now.
  Activity activity = Activity::unknown;  ///< Of the whole process, backend threads included.
  std::vector<Activity> data_workers;
  bool tearing_down = false;        ///< Inside destroy_process_group.
  std::optional<Duration> left_at;  ///< When it destroyed the whole world.
  ExitState exit_state;
  std::optional<Duration> exiting_for;  ///< Since its exit handlers had all run.
  Duration asleep_for{};                ///< With its data workers, and with no call.
  bool has_trained = false;             ///< It has run a backward pass.
  Training training;
  std::vector<CaughtError> caught;           ///< The latest first.
  std::vector<SyncedMetric> synced_metrics;  ///< Sorted by name.
  TrainingRecord training_record;
  std::vector<StepTiming> step_timings;  ///< Those that no earlier snapshot had.
  std::vector<IgnoredTimeout> ignored_timeouts;
  std::optional<Exception> later_error;  ///< What it went on to raise after the error of its exit state.
  std::vector<Quote> quotes;             ///< Where all this was read, the most telling first.
  std::string inferred_by;               ///< The rule that concluded some of it, if not all was seen or read.
};

/// What a saved report needs in order to stand alone.
struct JobInfo {
  std::string name;
  std::string program;
  std::string time;  ///< ISO 8601, UTC.
  int world_size = 0;
  std::map<std::string, std::string> versions;

  bool operator==(const JobInfo&) const = default;
};

/// A host whose monitor has stopped answering. Its ranks are unseen.
struct SilentHost {
  std::string name;
  Ranks ranks;
  Duration silent_for{};
};

/// What a scheduler, a launcher or the user did to the whole job.
struct JobEvent {
  ErrorCode code = ErrorCode::signal;  ///< One of those from outside the job.
  int signal = 0;
  std::string scheduler;
  std::string host;  ///< The one that was lost, if it is named.
  Duration time{};
  Quote quote;
};

/// An InfiniBand or RoCE port that went down, after which the log shows no progress.
struct PortDown {
  std::string host;  ///< As NCCL names it. Empty if the line has lost its prefix.
  std::string port;  ///< "mlx5_0:1". Older releases of NCCL do not name it.
  Quote quote;
};

/// How much the source of the evidence can know. The defaults are a monitor's.
struct Coverage {
  bool is_whole = true;   ///< Nothing that a rank in the snapshot did, or that became of it, is left out.
  bool has_times = true;  ///< If not, times give only an order, and a rough one.
  bool is_final = false;  ///< No more evidence will come.
};
inline constexpr Coverage kLogsAndDumps{.is_whole = false, .has_times = false, .is_final = true};

struct Snapshot {
  JobInfo job;
  Duration now{};
  Duration clock_error{};  ///< How far apart two hosts' readings of one moment may be; 0 on one host.
  /// Sorted by rank. A rank that is absent is unseen: elsewhere, unguarded, or not yet started.
  std::vector<Rank> ranks;
  std::vector<SilentHost> silent_hosts;
  bool single_host = false;  ///< All ranks are known to run where this snapshot was taken.
  Coverage coverage;
  bool interrupted = false;            ///< The user or a scheduler has told the job to stop.
  std::vector<JobEvent> events;        ///< In order.
  std::vector<PortDown> ports_down;    ///< Each port once. Only logs show them.
  std::optional<int> launcher_blames;  ///< torchrun's "Root Cause".
  std::vector<std::string> caveats;    ///< What had to be assumed in reading the evidence.
  std::vector<CallSeries> all_series;
  std::vector<Stack> stacks = {Stack{}};
  /// By file and line, for the frames whose source could be trusted.
  std::map<std::pair<std::string, int>, SourceContext> source;
};

/// The rank's index in `members`, which in a pipeline is its stage. It may be -1 if they are not sorted.
int place_among(const Ranks& members, int rank);

/// Call when all ranks are in: a rank's count on a channel that it did not track is unknown, not 0.
void distrust_untracked_channels(Snapshot& snapshot);

}  // namespace lockstep
