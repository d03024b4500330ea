// A finding, with what the monitors need in order to act on it.
#pragma once

#include <optional>
#include <string>

#include "model/finding.h"

namespace lockstep {

struct Diagnosis {
  Finding finding;
  /// For a stall that goes on: how long the longest wait has lasted, and what tells it from other stalls.
  Duration stalled_for{};
  std::string stall_key;
  /// Calls cannot pair, so ranks that still run have nothing to finish.
  bool calls_disagree = false;
  bool repeats = false;  ///< As weigh_recurrence() says; the monitor fills it in.
  struct Disputed {
    std::uint64_t key = 0;  ///< The series's.
    std::uint64_t sequence = 0;
  };
  std::optional<Disputed> disputed;
  /// Ranks in a barrier that waits only for ranks that finished cleanly, on a backend that can let go.
  struct Release {
    Ranks ranks;
    std::uint64_t key = 0;  ///< The series's.
  };
  std::optional<Release> release;
  /// Only the monitor that judges needs this.
  enum class StallKind : std::uint8_t { other, likely_cycle, all_asleep, backend_gave_up };
  StallKind stall_kind = StallKind::other;
};

}  // namespace lockstep
