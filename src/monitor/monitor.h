// The process that watches one world's board on one host, reports its fault, and ends it.
#pragma once

#include <set>

#include "monitor/ending.h"
#include "monitor/report_files.h"

namespace lockstep::monitor {

class Monitor {
 public:
  /// `starter` is the pid of the rank that started this process.
  Monitor(board::Board& board, int starter);

  /// Returns when the ranks have all ended or moved on, or soon after `told_to_stop` does.
  void run(bool (*told_to_stop)());

 private:
  bool is_look_due() const;
  bool have_all_left() const;
  void look(bool last);
  void warn_of_stall(Diagnosis diagnosis);
  void end_stall();
  void report(const Diagnosis& diagnosis);
  void conclude();
  void hand_over_stderr();

  board::Board& board_;
  std::vector<std::string> complaints_;
  Settings settings_;
  Voice voice_;
  ReportFiles files_;
  bool single_host_;
  Observer observer_;
  Duration looked_at_{};
  std::optional<Duration> interrupted_at_;

  struct Stall {
    std::string key;
    Duration since;
    Duration noticed_at;
    bool announced;
  };
  std::optional<Stall> stall_;
  std::set<std::string> announced_stalls_;

  bool has_reported_ = false;
  bool may_retract_ = false;
  std::optional<Ending> ending_;
};

}  // namespace lockstep::monitor
