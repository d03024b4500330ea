// What a log's lines say, before anyone has asked what it means.
#pragma once

#include <memory>
#include <variant>

#include "evidence/events/line_source.h"
#include "evidence/lines/survey.h"
#include "model/finding.h"
#include "model/snapshot.h"

namespace lockstep::evidence {

/// What is kept of a line or a name, and of a stack.
inline constexpr std::size_t kLongestText = 2000;
inline constexpr std::size_t kMostFrames = 256;

/// A Python exception, or an error message from native code, whose type is then empty.
struct Error {
  Exception exception;
  enum class Weight : std::uint8_t {
    fatal,
    perhaps_caught,  ///< Scripts also log the errors that they survive.
    waiting,         ///< A job that starts slowly, or recovers, prints it too and then goes on.
    momentary,       ///< It counts unless progress follows.
    last_resort,     ///< The same, and only if nothing else tells what went wrong.
  };
  Weight weight = Weight::fatal;
  bool is_relayed = false;  ///< Another rank printed it, and said whose it is.
};

/// A call that NCCL's watchdog gave up on.
struct Timeout {
  std::optional<std::uint64_t> sequence;
  Signature signature;
  bool is_collective = true;  ///< Sends and receives are counted apart, or not at all.
  int group_size = 0;         ///< 0 if the call's sizes do not show it.
  std::optional<Duration> limit;
  StackId stack = 0;
  std::string group;  ///< Only nccl2 gives it, and nothing else.
};

/// How far the source had got in a group, by NCCL's watchdog.
struct GroupStatus {
  std::string group;           ///< Empty if not given.
  bool is_local_name = false;  ///< Other processes may know other groups by this name.
  std::string description;
  std::optional<std::uint64_t> failed;
  std::uint64_t enqueued = 0;  ///< 0 too where a failure's line does not give it.
  std::int64_t completed = 0;
};

/// A rank whose backend failed, and that had dumps written for it.
struct Alarm {
  std::optional<int> rank;  ///< Nothing for the source.
  bool is_timeout = true;
};

/// What a library that compares ranks says about some of them.
struct LibraryCheck {
  enum class By : std::uint8_t {
    desync_report,
    monitored_barrier,
    communicator_setup,
    fingerprints,
    accelerate,
    ras,
    torchfrtrace
  };
  By by = By::desync_report;
  Ranks ranks;              ///< Numbered within the group.
  std::uint64_t calls = 0;  ///< That they had made. Without numbers, 1 if they made the call and 0 if not.
  bool is_numbered = false;
  std::optional<Signature> pending;  ///< Their last call, if it had not completed.
  std::string group;                 ///< c10d's name. If it is given, `ranks` are global.
  StackId stack = 0;
};

/// A process ended, by its launcher's account or its own.
struct Exit {
  enum class By : std::uint8_t {
    itself,
    launcher,       ///< Whichever started the ranks.
    first_notice,   ///< torchrun's one line, which it prints for each attempt.
    table,          ///< torchrun's closing table.
    outer_wrapper,  ///< srun or a shell, whose child may be a launcher.
  };
  static constexpr int kUnknownSignal = -255;
  By by = By::launcher;
  int status = 0;  ///< A signal is negative.
  bool is_root_cause = false;
  bool was_told_to_stop = false;
  std::string host;
  std::string launcher_id;
  StackId stack = 0;  ///< Where it crashed, by faulthandler.
};

/// torchrun told a worker to stop, because another had failed.
struct Stopped {
  int pid = 0;
};

/// The terminal's "^C".
struct CtrlC {};

struct OutOfMemory {};

/// The source reached the end of its script.
struct Finished {};

/// The job, or a new attempt at it, begins.
struct Start {
  int fewest_workers = 0;  ///< On this host.
};

struct Size {
  int world = 0;
  int workers = 0;  ///< On each host.
};

/// Where a live process was, by py-spy or faulthandler's timer.
struct Sample {
  StackId stack = 0;
};

/// The report that the guard printed into the log.
struct Printed {
  std::shared_ptr<const Finding> report;
  bool is_withdrawn = false;  ///< It has only the verdict of the warning that no longer stands.
};

struct Event {
  std::variant<Error, Timeout, GroupStatus, Alarm, LibraryCheck, Exit, Stopped, CtrlC, OutOfMemory, Finished,
               Start, Size, Printed, Sample, PortDown>
      what;
  LineSource line_source;  ///< For an Exit, the process that ended.
  /// What the message calls its writer. In a subgroup, that is not the global rank.
  std::optional<int> group_rank;
  std::size_t file = 0;
  std::uint64_t line = 0;
  std::optional<Duration> time;
  std::string text;
  std::uint64_t last_line = 0;  ///< If it is told over many lines.

  template <typename What>
  const What* as() const {
    return std::get_if<What>(&what);
  }

  bool tells_of_trouble() const { return !as<Finished>() && !as<Start>() && !as<Size>() && !as<PortDown>(); }
};

/// The events of all logs, and what they share.
struct Logs {
  struct File {
    std::string name;
    std::vector<Event> events;
    bool hides_repeats = false;  ///< Ray prints one line for many ranks.
    bool lost_store = false;
    Survey survey;
    std::optional<std::uint64_t> ominous_line;  ///< One of its last, that speaks of an error or a death.
    std::optional<Event> outlived;              ///< The last traceback that did not seem to end the job.
  };
  std::vector<File> files;
  /// Only its stacks are used, and the source lines that tracebacks quote.
  Snapshot code;
};

/// One run of the job, from start to end. The events of each file are in order.
using Attempt = std::vector<const Event*>;

}  // namespace lockstep::evidence
