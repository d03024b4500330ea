// Makes Snapshots of a live job, from its board and its ranks' processes.
#pragma once

#include <map>

#include "board/board.h"
#include "monitor/observe/rank_info.h"
#include "monitor/observe/rank_process.h"
#include "monitor/observe/sleep_watch.h"
#include "monitor/observe/step_log.h"
#include "monitor/observe/training_log.h"
#include "source/machine_code.h"

namespace lockstep::monitor {

class Observer {
 public:
  struct WatchedRank {
    board::RankArea* area;
    RankProcess process;
    bool moved_on = false;   ///< It is now a rank of another world.
    bool finishing = false;  ///< Python is shutting down, and answers no more requests.
    bool troubled = false;   ///< It has noted an exception, or ended other than with status 0.
    Duration changed_at{};   ///< When it last ended, left, or came to dispute a call.
    Duration called_at{};    ///< When it was last seen to have made a call.

    bool is_present() const { return !moved_on && !process.end(); }
    bool may_be_waiting() const;

    // For noticing changes.
    board::Position written = 0;
    std::uint64_t exit_state_version = 0;
    std::uint32_t disputes = 0;
    std::optional<std::uint32_t> request;
    std::map<int, std::pair<Stack, Duration>> still_since;
    SleepWatch sleep;
    TrainingLog training;
    StepLog steps;
  };

  /// `single_host` says that the launcher has put all ranks here.
  Observer(board::Board& board, bool single_host) : board_(board), single_host_(single_host) {}

  /// Notices new ranks, new calls and ends. Cheap.
  void update();

  /// Keeps on the board since when each rank has slept. Only the monitor calls this, and often.
  void watch_sleep();

  /// At least `expected` ranks are to come here.
  bool have_all_left(int expected = 0) const;

  /// Sleeps for `timeout`, or until a rank's process ends.
  void wait(Duration timeout) const;

  /// Asks the ranks for their threads' stacks, and gives them a moment to answer.
  void ask_for_stacks();

  /// With the latest `depth` calls of each rank, and no source.
  Snapshot snapshot(std::size_t depth);

  /// With the source around the calls.
  Snapshot full_snapshot(std::size_t depth = board::kRecords);

  /// With the ranks' training records. A full one comes with the latest calls and the source; see
  /// diagnose_training. If `calls` is given, it has that many of each rank in any case.
  Snapshot training_snapshot(TrainingRecord::Detail detail, std::optional<std::size_t> calls = {});
  /// Follows the ranks' steps. Only the monitor calls this, and often.
  void time_steps();
  /// Moves the steps that have ended into a snapshot of these ranks.
  void move_steps_into(Snapshot& snapshot);
  void add_source_to(Snapshot& snapshot);

  /// Grows with each note that a rank writes.
  std::uint64_t journal_words() const;

  const std::map<int, WatchedRank>& ranks() const { return ranks_; }

  /// For each reason why calls go unchecked here, a sentence about the first rank that was seen to have it.
  const std::map<Unchecked, std::string>& unchecked() const { return unchecked_; }

 private:
  void add_threads(WatchedRank& watched, Snapshot& snapshot, StackTable& stacks, Rank& rank,
                   std::vector<int>& ids);

  board::Board& board_;
  bool single_host_;
  OomWatch oom_;
  source::MachineCode machine_code_;
  std::uint32_t arrivals_ = 0;
  Duration asked_at_{};
  std::map<int, WatchedRank> ranks_;
  std::map<Unchecked, std::string> unchecked_;
};

}  // namespace lockstep::monitor
