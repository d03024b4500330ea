#include "diagnose/simulator.h"

#include <gtest/gtest.h>

#include <array>

namespace lockstep::simulation {
namespace {

TEST(Simulator, RaisesNoFalseAlarmAndBlamesNoVictim) {
  std::array<int, kInjections> jobs{};
  std::array<int, kInjections> named{};
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const Outcome outcome = simulate(seed);
    EXPECT_EQ(outcome.complaint, "");
    ++jobs.at(static_cast<std::size_t>(outcome.injection));
    named.at(static_cast<std::size_t>(outcome.injection)) += outcome.named_the_culprit ? 1 : 0;
  }
  // Blaming nobody would pass the check above.
  EXPECT_GT(jobs[0], 200);
  for (std::size_t injection = 1; injection < jobs.size(); ++injection) {
    EXPECT_GT(named.at(injection), jobs.at(injection) / 3) << "injection " << injection;
  }
}

}  // namespace
}  // namespace lockstep::simulation
