// Who waits for whom, and which of those waits can never end.
#pragma once

#include <map>

#include "diagnose/device_queues.h"

namespace lockstep::diagnosis {

struct Wait {
  enum class Kind : std::uint8_t {
    thread,   ///< The thread is blocked on this very call.
    device,   ///< The device's queue is, whatever the threads do.
    implied,  ///< It looks that way. Enough for a stall warning, and no proof.
  };
  Kind kind = Kind::thread;
  const Rank* rank = nullptr;
  const Thread* thread = nullptr;  ///< Null for a device's wait.
  const Call* call = nullptr;      ///< Null if it is no longer recorded.
  StreamId stream = 0;
  std::uint64_t sequence = 0;
  Duration since{};

  /// A daemon thread may listen for ever in a healthy job.
  bool holds_up_rank() const { return thread == nullptr || !thread->daemon; }
};

class WaitGraph {
 public:
  explicit WaitGraph(const Job& job);

  const std::vector<Wait>& waits() const { return waits_; }
  std::vector<const Wait*> waits_of(int rank) const;

  /// The members that have not started the call: they have not made it, or it is queued behind another.
  const Ranks& awaited_by(const Wait& wait) const;

  /// Whether the call cannot end without `member`. A broadcast's receiver needs only the root.
  bool needs(const Wait& wait, int member) const;

  /// For each wait that has lasted `age` and can never end, a member that it waits for in vain.
  enum class Question : std::uint8_t {
    /// Closed cycles among live ranks, none of whose threads could break them.
    proven_cycles,
    /// Waits on ranks that are gone or in dispute too, whatever a rank's other threads might do.
    trapped,
  };
  std::map<const Wait*, int> hopeless_waits(Question question, Duration age) const;

 private:
  using CallName = std::pair<StreamId, std::uint64_t>;

  void add_thread_waits(const Rank& rank, const Call* may_halt_device);
  bool is_stuck_for(const Wait& wait, int member, Question question,
                    const std::map<const Wait*, int>& hopeless) const;

  const Job& job_;
  std::vector<Wait> waits_;
  std::multimap<int, std::size_t> waits_by_rank_;
  DeviceQueues queues_;
  mutable std::map<CallName, Ranks> awaited_;
};

}  // namespace lockstep::diagnosis
