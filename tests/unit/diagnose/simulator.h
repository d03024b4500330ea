// Seeded random jobs with at most one injected fault, and so a known answer, for testing diagnose.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::simulation {

enum class Injection : std::uint8_t {
  none,
  wrong_size,
  wrong_dtype,
  extra_call,
  skipped_call,
  swapped_calls,
  early_exit,
  exception,
  kill,
  endless_sleep,
};
inline constexpr int kInjections = 10;

struct Outcome {
  Injection injection = Injection::none;
  bool named_the_culprit = false;
  /// Empty unless diagnose raised a false alarm, blamed a victim, gave a wrong verdict or missed a hang.
  std::string complaint;
};

/// Runs one job, diagnosing it at random moments as a monitor would, until there is a finding or no rank
/// can move.
Outcome simulate(std::uint64_t seed);

}  // namespace lockstep::simulation
