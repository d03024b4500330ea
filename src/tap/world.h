// One rank's part in one world: its groups, its calls on the board, and the holding of a call that
// cannot pair. Knows neither torch nor Python.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "board/board.h"
#include "board/journal.h"
#include "board/peer_check.h"
#include "board/writer.h"
#include "tap/device_marks.h"
#include "tap/step_counter.h"

namespace lockstep::tap {

/// The address of a ProcessGroup or a Work. Never followed, and never keeps its object alive.
using Handle = std::uintptr_t;

struct Caller {
  board::FrameId stack = 0;
  std::uint16_t handling = 0;
  bool in_backward = false;
  std::uint32_t intent = 0;  ///< As in Signature.
};

/// What the world asks of the program around it. Called on the calling thread, one call at a time.
class Host {
 public:
  virtual ~Host() = default;
  virtual Caller caller(board::Writer& writer) = 0;
  virtual std::uint8_t current_queue(Device device) = 0;
  virtual std::string_view type_name(Device device) = 0;
  /// The backend's own count of the group's calls. Nothing if it keeps none, which is slow to learn.
  virtual std::optional<std::uint64_t> backends_count(Handle group, Device device) = 0;
  /// The call that is being made has a note in the journal, to which the program may add a name.
  virtual void ask_for_name() {}
};

struct GroupSpec {
  std::string name;
  std::string label;
  Op made_by = Op::new_group;
  std::uint64_t occurrence = 0;  ///< How many earlier groups had this name.
  bool is_unused = false;        ///< Its backends will have made no call by the time that it is finished.
  Ranks members;
  std::map<std::string, std::string> backend_by_device;
  Duration timeout{};
  CallSeries::TimeoutSource timeout_source = CallSeries::TimeoutSource::torch_default;
};

/// Whether the tap knows how this backend pairs calls, and waits for them.
bool knows_backend(std::string_view name);

struct CallSpec {
  Handle group = 0;
  Device device;
  Signature signature;  ///< Its root is a rank within the group; kNoRoot for a recv from any source.
  int tag = 0;
  bool synchronous = false;
  bool coalesced = false;  ///< Several tensors, whose sizes make the signature's shares_digest.
  /// Its own arguments disagree, so the backend will refuse it, in better words than ours.
  bool malformed = false;
  /// Kinds of backend that refuse such a call before they send anything. A script may try it, and fall back.
  bool is_refused_by_gloo = false;
  bool is_refused_by_nccl = false;
  /// What the sizes imply for the group's; 0 if nothing.
  std::size_t implied_group_size = 0;
  /// Of an all_to_all: elements by member, or empty and `received` in all if they are even.
  std::vector<std::int64_t> sends, receives;
  std::int64_t received = 0;
  /// Of a call that a CUDA graph replays: where it was captured.
  std::optional<board::FrameId> captured_at;

  /// NCCL drops these without a word to the peers. Its other calls are made of sends and receives, which pair
  /// even when they are empty. Gloo counts them all.
  bool is_skipped_by_nccl() const {
    const Op op = signature.op;
    return signature.count == 0 && !signature.sparse && !malformed &&
           (is_reduction(op) || op == Op::broadcast || op == Op::all_gather);
  }
};

/// Thrown in place of a call that cannot pair.
class OutOfStep : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Thread-safe.
class World {
  struct SeriesState;
  struct Group;

 public:
  /// A call between enter() and leave().
  struct Ticket {
    std::shared_ptr<SeriesState> series;  ///< Null if the call goes unchecked.
    board::Position position = 0;
    board::Record record;
    std::uint64_t hash_before = 0;
    bool disputed = false;
    /// The CUDA stream on which the device has marked the call's start, if its end is to be marked too.
    std::optional<CudaStream> marked_on;
    /// The collectives whose count in the backend this call may move, even if it goes unchecked.
    std::shared_ptr<SeriesState> counted;
    bool is_timed_on_device = false;
    bool needs_completion_time = false;  ///< It is on Gloo, and may be waited for out of our sight.
  };

  /// Attaches the rank to the board, or throws. Unless it `holds`, enter() never holds a call or throws.
  World(const std::string& board_path, int world_size, int rank, bool holds, std::unique_ptr<Host> host);
  ~World();

  /// Records that this thread is making a group, of which the rank need not be a member. Pass the
  /// result to finish_group, with the new group, or 0 if there is none.
  std::uint64_t begin_group(const GroupSpec& spec);
  void finish_group(std::uint64_t making, Handle group, bool has_one_backend_queue = false);
  /// Within those two: the rank takes part in a split of `parent`'s NCCL communicator.
  void begin_split(Handle parent, Op op);
  void end_split(Handle parent, bool failed);
  void set_timeout(Handle group, Duration timeout);
  /// Stops judging a group, and leaves a note for the monitor to warn of.
  void give_up_on(Handle group, Unchecked reason);
  void note_backend_failure(Handle group, BackendFailure::Kind kind);
  /// Of one group, or of all if it is 0.
  void close_groups(Handle group);

  /// Publishes the call and looks at the peers'. If they disagree, it waits for the report and throws.
  /// Another thread's call on the same series waits for this one's leave().
  Ticket enter(const CallSpec& call);
  /// Two ways to learn when a call that is `marked_on` a series has ended: from the backend's watchdog, if it
  /// has one, or, for a synchronous call, from the device.
  std::optional<DeviceMarks::Token> token_for_result(const Ticket& ticket) const;
  bool mark_end(const Ticket& ticket);
  /// `state` is sent, withdrawn or failed. `is_end_marked` is for a call that is `marked_on` a series.
  void leave(const CallSpec& call, const Ticket& ticket, CallState state, Handle work,
             bool is_end_marked = false);

  /// Around the capture of a graph. Its calls are kept, and counted only when it is replayed.
  void begin_capture(Handle graph, Device device);
  void end_capture(Handle graph);
  bool has_captured_calls(Handle graph);
  /// Enters all of the graph's calls, as enter() does, and leaves them after `launch`, which returns whether
  /// it succeeded.
  void replay(Handle graph, const std::function<bool()>& launch_graph);

  /// While NCCL estimates their time, this thread's calls are not sent.
  static void set_estimating(bool is_estimating);

  /// Calls that are coalesced have no Work of their own, but one for them all.
  void begin_batch(Handle group);
  void end_batch(Handle group, Handle work);

  /// Around Work::wait. end_wait returns true if the monitor has released the rank from this call. If the
  /// wait `needs_marks`, call mark_on_device before it and after it, with no lock held.
  struct Wait {
    board::Position position = 0;  ///< 0 if the Work is unknown.
    Device device;
    bool is_queued = false;
    bool is_timed_on_device = false;
    bool ends_batch = false;  ///< A batch tells of its end only through the CUDA stream that waits for it.

    bool needs_marks() const { return is_timed_on_device || ends_batch; }
  };
  Wait begin_wait(Handle work, bool bounded);
  void mark_on_device(const Wait& wait, DeviceClock::Edge edge);
  bool end_wait(const Wait& wait, Handle work, bool failed);

  /// Call after code that waits in C++ for the calls that it made, as DDP's does. If the answer
  /// `needs_marks`, mark its end.
  Wait after_unseen_wait();
  void note_completion(board::Position position);
  /// `take` gives one sample of the training thread. It is dropped rather than wait for a call.
  void add_sample(const std::function<board::Sample(board::Writer&)>& take);
  void count_batch_elements(std::int64_t elements) {
    batch_elements_.fetch_add(elements, std::memory_order_relaxed);
  }

  /// The group whose barrier the monitor has asked this rank to abandon, or 0.
  Handle group_to_release();

  /// A backward pass begins, an optimizer has stepped, or one is gone.
  void note_backward();
  void note_step(Handle optimizer);
  void forget_optimizer(Handle optimizer);

  /// Whether to look for the faults that never hang; see probe.h.
  void set_probing(bool is_on) { is_probing_.store(is_on); }
  bool is_probing() const { return is_probing_.load(std::memory_order_relaxed); }
  /// As StepCounter's. Nothing while a CUDA graph is being captured.
  std::optional<std::uint64_t> rounds();
  /// The head of a note on this moment. Its series and sequence tell how far `group` has come, if that is
  /// given.
  board::Note::Head begin_note(board::Note::Kind kind, Handle group);
  void write_note(const board::Note& note);

  Caller caller();
  bool write_info(board::InfoKind kind, std::string_view text);
  board::RankArea& area() const { return writer_.area(); }
  /// Only for the header's flags and the file; the areas belong to this class.
  board::Board& board() { return board_; }
  std::uint64_t recorded_calls() const { return recorded_calls_.load(std::memory_order_relaxed); }
  /// The device of the latest call.
  Device device();

 private:
  struct WorkNote {
    Handle work = 0;
    board::SeriesKey series = 0;
    std::uint64_t sequence = 0;
    board::Position position = 0;
    Device device;
    bool queued = false;
    bool barrier = false;
    bool awaits_marks = false;  ///< It is a batch.
    bool was_waited_for = false;
    bool is_timed_on_device = false;  ///< And so its wait is to be marked.
    std::vector<board::Position> rest_of_batch;
  };

  /// Where a call stands among those that are launched with it.
  struct Launch {
    board::Position first = 0;  ///< 0 if it is the first itself.
    bool is_batch = false;
  };

  Ticket record(const CallSpec& call, const std::optional<CudaStream>& on, Launch& launch);
  static void let_earlier_call_go_first(SeriesState& series, std::unique_lock<std::mutex>& lock);
  board::RecordStatus status_on_queue(const CallSpec& call, bool can_mark, Launch& launch);
  std::uint16_t timing_flags(const CallSpec& call, const board::Record& record, std::uint64_t sequence,
                             bool can_mark) const;
  board::CallTimes& times_of(board::Position position) const {
    return area().timing.calls[position % board::kRecords];
  }
  void mark_start(Ticket& ticket, const CudaStream& on, board::Stage stage);
  bool is_sent(const CallSpec& call, Group& group, SeriesState& collectives,
               const std::optional<CudaStream>& on);
  bool keep_if_captured(const CallSpec& call, Group& group, const std::optional<CudaStream>& on);
  bool compare_with_backends_count(const CallSpec& call, Group& group, SeriesState& collectives);
  bool needs_strict_check(const CallSpec& call, const board::Record& record, SeriesState& series);
  void note_small_reduction(const board::Record& record, SeriesState& series);
  void forget_backends_count(Handle group);
  bool may_be_refused(const CallSpec& call, const Group& group, const SeriesState& series);
  void give_up_on(Group& group, Unchecked reason);
  void note_unchecked(Unchecked reason, std::string_view group);
  std::shared_ptr<SeriesState> open_series(board::SeriesKey key, const board::SeriesInfo& info,
                                           const Group& group);
  std::shared_ptr<SeriesState> collectives_for(const CallSpec& call, Group& group);
  std::shared_ptr<SeriesState> channel_for(const CallSpec& call, Group& group, SeriesState& collectives);
  bool describe_exchange(const CallSpec& call, std::size_t size, board::Record& record);
  void hold(Ticket& ticket, std::unique_lock<std::mutex>& lock,
            const std::optional<board::Dispute>& objection);
  void close(Group& group, Duration time, board::FrameId stack);
  void mark_wait(board::SeriesKey series, std::uint64_t sequence, Duration since, bool bounded = false);
  WorkNote& note_for(Handle work);

  std::mutex mutex_;  // Guards all below.
  board::Board board_;
  board::Writer writer_;
  const int rank_;
  const bool holds_;
  const std::unique_ptr<Host> host_;
  std::unordered_map<Handle, std::unique_ptr<Group>> groups_;
  std::map<std::uint64_t, std::unique_ptr<Group>> groups_in_making_;
  std::uint64_t groups_begun_ = 0;
  std::size_t open_channels_ = 0;
  std::array<WorkNote, 1024> works_{};
  StepCounter steps_;
  Device device_;
  std::optional<std::uint8_t> queue_of_model_;
  Wait unseen_wait_;  // The latest call, if it is timed on a device and has not been waited for.
  std::unordered_map<Handle, WorkNote> batches_;  // The open ones, by group.
  std::atomic<std::uint64_t> recorded_calls_ = 0;
  std::unordered_map<Handle, std::vector<CallSpec>> graphs_;  // Only those that have calls.
  std::map<Handle, std::uint64_t> open_captures_;             // With CUDA's id, or 0 if that is unknown.
  std::map<std::pair<board::FrameId, board::FrameId>, board::FrameId> replay_stacks_;

  // These need no lock.
  DeviceMarks marks_;
  std::atomic<bool> has_watchdogs_ = true;
  std::atomic<bool> is_probing_ = false;
  std::atomic<std::int64_t> batch_elements_ = 0;
};

}  // namespace lockstep::tap
