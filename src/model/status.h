// What a running job is doing, for `lockstep status`.
#pragma once

#include "model/finding.h"

namespace lockstep {

struct JobStatus {
  /// Ranks that are doing the same thing on the same line.
  struct Row {
    Ranks ranks;
    std::string doing;
    std::optional<Frame> frame;
    std::string source;
    double calls_per_second = 0;  ///< Of each.
  };
  struct Group {
    std::string label;
    std::string backend;
    Ranks members;
    Duration timeout{};
    std::string timeout_origin;  ///< "set at train.py:12".
  };
  /// The rank that the others wait for most.
  struct Straggler {
    int rank = 0;
    double share = 0;  ///< Of the other ranks' time, from 0 to 1.
    Duration over{};
  };

  JobInfo job;
  Verdict verdict = Verdict::healthy;
  std::string summary;  ///< Empty if healthy.
  std::vector<Row> rows;
  std::vector<Group> groups;
  std::optional<Straggler> straggler;
  std::vector<std::string> notes;
};

}  // namespace lockstep
