// Which ranks share a monitor, who starts it, and how it finds those of the other hosts.
#pragma once

#include "board/board.h"
#include "train/group.h"

namespace lockstep::train {

class MonitorPlan {
 public:
  /// Collective.
  MonitorPlan(Group& group, const Meeting& meeting);

  const std::string& board_name() const { return board_name_; }
  /// Starts the board's monitor, if this is the board's first rank. Throws if it does not come up.
  void start(board::Board& board) const;

 private:
  std::string board_name_;
  bool is_first_ = false;
  std::vector<std::string> variables_;  // Those of monitor/link_plan.h.
  os::Descriptor listener_;
};

/// Passes one of monitor::Message's events on to `lockstep run`, if the job is under one.
void tell_run(const char* event);

/// What is wrong with the LOCKSTEP variables; empty if nothing.
std::string complaint_about_settings();

}  // namespace lockstep::train
