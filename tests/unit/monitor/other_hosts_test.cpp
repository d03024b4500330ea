// What comes from other hosts is diagnosed as if it had been seen here.
#include <gtest/gtest.h>

#include <random>

#include "diagnose/diagnose.h"
#include "link/any_record.h"
#include "link/large_job.h"
#include "link/merge.h"

namespace lockstep::link {
namespace {

using namespace std::chrono_literals;
using simulation::LargeJob;
using simulation::Mishap;

TEST(Wire, AJobSplitOverHostsWithOtherClocksGetsTheSameFinding) {
  for (const Mishap mishap : {Mishap::wrong_size, Mishap::early_exit, Mishap::exception, Mishap::sleep}) {
    const LargeJob job{6, 5, mishap};
    std::vector<Snapshot> parts;
    for (const int first : {4, 2}) {
      Snapshot part = job.snapshot(first, first + 2);
      // Each host numbers its stacks for itself.
      std::swap(part.stacks[1], part.stacks[2]);
      for (Rank& rank : part.ranks) {
        for (Call& call : rank.calls) call.stack = 3 - call.stack;
        rank.threads[0].stack = 3 - rank.threads[0].stack;
        if (rank.exit_state.exception) rank.exit_state.exception->stack = 1;
      }
      shift_clock(part, -30min);
      parts.push_back(decode<SnapshotReply>(encode(SnapshotReply{1, part})).value().snapshot);
      shift_clock(parts.back(), 30min);
    }
    const std::array<const Snapshot*, 2> others = {parts.data(), &parts[1]};
    const Finding finding = diagnose(merge(job.snapshot(0, 2), others)).value().finding;
    EXPECT_EQ(finding.culprits, Ranks{4});
    EXPECT_TRUE(finding == diagnose(job.snapshot(0, 6)).value().finding) << finding.summary;
  }
}

TEST(Wire, WhateverDecodesCanBeUsed) {
  constexpr int kTrials = 4000;
  const std::vector<std::string> samples = simulation::sample_records();
  for (const std::string& sample : samples) EXPECT_TRUE(simulation::decode_and_use(sample)) << sample[0];
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string bytes = samples[random() % samples.size()];
    EXPECT_FALSE(simulation::decode_and_use(bytes.substr(0, random() % bytes.size())));
    for (int change = 0; change <= trial % 3; ++change) {
      const std::size_t at = random() % bytes.size();
      // Now and then a number becomes one of up to 64 bits.
      const std::string longer(random() % 8 == 0 ? random() % 10 : 0, static_cast<char>(0x80 | random()));
      bytes.replace(at, 1, longer + static_cast<char>(random() % (trial % 7 == 0 ? 256 : 16)));
    }
    accepted += simulation::decode_and_use(bytes);
  }
  EXPECT_GT(accepted, kTrials / 6);
  EXPECT_LT(accepted, kTrials);
}

}  // namespace
}  // namespace lockstep::link
