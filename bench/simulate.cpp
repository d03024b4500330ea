// usage: simulate [JOBS [FIRST_SEED]]. Runs diagnose on simulated jobs, and fails if it is ever wrong.
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "diagnose/simulator.h"

int main(int count, char** arguments) {
  using namespace lockstep::simulation;
  constexpr std::array<const char*, kInjections> kNames = {
      "none",          "wrong size", "wrong dtype", "extra call", "skipped call",
      "swapped calls", "early exit", "exception",   "kill",       "endless sleep"};
  constexpr long kMostShown = 4;
  const std::uint64_t jobs = count > 1 ? std::strtoull(arguments[1], nullptr, 10) : 1'000'000;
  const std::uint64_t first = count > 2 ? std::strtoull(arguments[2], nullptr, 10) : 0;

  struct Tally {
    long jobs = 0, named = 0, wrong = 0;
  };
  std::array<Tally, kInjections> tallies{};
  const auto start = std::chrono::steady_clock::now();
  for (std::uint64_t seed = first; seed < first + jobs; ++seed) {
    const Outcome outcome = simulate(seed);
    Tally& tally = tallies.at(static_cast<std::size_t>(outcome.injection));
    ++tally.jobs;
    tally.named += outcome.named_the_culprit ? 1 : 0;
    if (!outcome.complaint.empty() && ++tally.wrong <= kMostShown)
      std::printf("%s\n", outcome.complaint.c_str());
  }

  long wrong = 0;
  std::printf("%-14s %9s %14s %7s\n", "injected fault", "jobs", "culprit named", "wrong");
  for (std::size_t i = 0; i < tallies.size(); ++i) {
    std::printf("%-14s %9ld %14ld %7ld\n", kNames.at(i), tallies.at(i).jobs, tallies.at(i).named,
                tallies.at(i).wrong);
    wrong += tallies.at(i).wrong;
  }
  std::printf("%.0f s\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return wrong == 0 ? 0 : 1;
}
