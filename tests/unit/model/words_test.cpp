#include "model/words.h"

#include <gtest/gtest.h>

#include "model/libraries.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

TEST(Words, FoldsRanks) {
  EXPECT_EQ(name_ranks({0}), "rank 0");
  EXPECT_EQ(name_ranks({1, 2, 3}), "ranks 1-3");
  EXPECT_EQ(name_ranks({0, 2, 3}), "ranks 0, 2 and 3");
  EXPECT_EQ(name_ranks({0, 2, 4, 6, 8, 10, 12, 14}), "ranks 0, 2, 4, 6, 8, 10 and 2 more");
}

TEST(Words, WritesNumbers) {
  EXPECT_EQ(with_commas(-262668288), "-262,668,288");
  EXPECT_EQ(ordinal(1) + ordinal(12) + ordinal(23), "1st12th23rd");
  EXPECT_EQ(name_duration(400ms) + name_duration(90s) + name_duration(600s) + name_duration(65min),
            "0.4s90s10m1h 5m");
}

TEST(Words, ReadsDurations) {
  EXPECT_EQ(parse_duration("90"), 90s);
  EXPECT_EQ(parse_duration("1.5s"), 1500ms);
  EXPECT_EQ(parse_duration("10m"), 10min);
  EXPECT_EQ(parse_duration("2h"), 2h);
  for (const char* text : {"", "s", "-1", "1e3", "nan", "10ms", "1.2.3", "1 s", "999999999999h"}) {
    EXPECT_EQ(parse_duration(text), std::nullopt) << text;
  }
}

TEST(Libraries, PrefersTheUsersOwnFrames) {
  const Stack stack = {
      {"/usr/lib/python3.11/runpy.py", 1, "run"},
      {"/job/train.py", 2, "main"},
      {"/env/lib/python3.11/site-packages/helper/io.py", 3, "save"},
      {"/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py", 4, "barrier"}};
  EXPECT_EQ(user_frames(stack), std::vector{&stack[1]});
}

TEST(Libraries, TakesAnInstalledTrainerForTheUsers) {
  const Stack stack = {{"/env/bin/train", 1, "<module>"},
                       {"/env/lib/python3.11/site-packages/trainer/loop.py", 3, "fit"},
                       {"/env/lib/python3.11/site-packages/torch/_tensor.py", 4, "backward"}};
  EXPECT_EQ(user_frames(stack).front(), &stack[1]);
}

}  // namespace
}  // namespace lockstep
