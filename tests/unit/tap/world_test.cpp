#include "tap/world.h"

#include <gmock/gmock.h>

#include <future>
#include <thread>

#include "scratch_folder.h"

namespace lockstep::tap {
namespace {

using testing::ThrowsMessage;

constexpr Handle kGroup = 0x1000;

struct PlainHost : Host {
  Caller caller(board::Writer& /*writer*/) override { return {}; }
  std::uint8_t current_queue(Device /*device*/) override { return 0; }
  std::string_view type_name(Device device) override { return device.type == 0 ? "cpu" : "cuda"; }
  std::optional<std::uint64_t> backends_count(Handle /*group*/, Device /*device*/) override {
    return std::nullopt;
  }
};

CallSpec call_of(Op op, std::int64_t count, int peer = kNoRoot) {
  return {.group = kGroup,
          .signature = {.op = op, .dtype = Dtype::float32, .element_size = 4, .root = peer, .count = count}};
}

// True if the call went out with nobody disputing it.
bool send(World& world, const CallSpec& call) {
  const World::Ticket ticket = world.enter(call);
  world.leave(call, ticket, CallState::sent, 0);
  return !ticket.disputed;
}

class TwoWorlds : public testing::Test {
 protected:
  TwoWorlds() {
    for (World* world : {&first, &second}) {
      const GroupSpec spec{.name = "0",
                           .label = "default",
                           .members = {0, 1},
                           .backend_by_device = {{"cpu", "gloo"}, {"cuda", "nccl"}}};
      world->finish_group(world->begin_group(spec), kGroup);
    }
  }

  void await_hold() {
    while (second.area().disputes.load() == 0) std::this_thread::yield();
  }

  ScratchFolder folder;
  World first{board::path_for("test"), 2, 0, true, std::make_unique<PlainHost>()};
  World second{board::path_for("test"), 2, 1, true, std::make_unique<PlainHost>()};
};

TEST_F(TwoWorlds, ACallThatCannotPairThrowsAfterTheReportAndSoDoAllLaterOnes) {
  send(first, call_of(Op::all_reduce, 1));
  auto held = std::async(std::launch::async, [&] { send(second, call_of(Op::all_reduce, 2)); });
  await_hold();
  EXPECT_EQ(held.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  first.board().set(board::BoardHeader::kReported);
  const auto refusal = ThrowsMessage<OutOfStep>(
      "lockstep: rank 1 called all_reduce of 2 x float32 while rank 0 called all_reduce of 1 x float32 "
      "(group "
      "\"default\", call 1). The call was not sent. See Lockstep's report for the cause.");
  EXPECT_THAT([&] { held.get(); }, refusal);
  EXPECT_THAT([&] { send(second, call_of(Op::all_reduce, 1)); }, refusal);
}

TEST_F(TwoWorlds, AHeldCallGoesOutWhenThePeersIsWithdrawn) {
  const CallSpec refused = call_of(Op::all_gather, 1);
  const World::Ticket ticket = first.enter(refused);
  auto held = std::async(std::launch::async, [&] { send(second, call_of(Op::all_reduce, 2)); });
  await_hold();
  first.leave(refused, ticket, CallState::withdrawn, 0);
  held.get();
  EXPECT_EQ(second.area().disputes.load(), 0);
  EXPECT_TRUE(send(first, call_of(Op::all_reduce, 2)));
}

TEST_F(TwoWorlds, AHeldCallGoesOutWhenTheMonitorIsGone) {
  send(first, call_of(Op::all_reduce, 1));
  first.board().set(board::BoardHeader::kDisabled);
  EXPECT_FALSE(send(second, call_of(Op::all_reduce, 2)));
}

TEST_F(TwoWorlds, EachBackendCountsItsOwnCalls) {
  CallSpec on_gpu = call_of(Op::all_gather, 8);
  on_gpu.device.type = 1;
  EXPECT_TRUE(send(first, on_gpu) && send(first, call_of(Op::all_reduce, 1)));
  EXPECT_TRUE(send(second, call_of(Op::all_reduce, 1)) && send(second, on_gpu));
}

TEST_F(TwoWorlds, MessagesGoUncheckedAfterAReceiveFromAnySource) {
  EXPECT_TRUE(send(first, call_of(Op::send, 100, 1)) && send(first, call_of(Op::send, 1, 1)));
  EXPECT_TRUE(send(second, call_of(Op::recv, 100)) && send(second, call_of(Op::recv, 1, 0)));
  EXPECT_EQ(second.area().unchecked.load(), 2);
}

TEST_F(TwoWorlds, ATagForEachMessageLeavesRoomForGroups) {
  for (int tag = 0; tag < 3000; ++tag) {
    CallSpec message = call_of(Op::send, 1, 1);
    message.tag = tag;
    send(first, message);
  }
  EXPECT_FALSE(first.area().forgot_series.load());
  EXPECT_GT(first.area().unchecked.load(), 0);
}

TEST_F(TwoWorlds, OnlyNcclSkipsAnEmptyCollective) {
  CallSpec on_gpu = call_of(Op::all_reduce, 0);
  on_gpu.device.type = 1;
  send(first, on_gpu);
  EXPECT_EQ(first.recorded_calls(), 0);
  send(first, call_of(Op::all_reduce, 0));
  EXPECT_EQ(first.recorded_calls(), 1);
}

TEST_F(TwoWorlds, ThreadsOfOneRankMayCallAtOnce) {
  constexpr int kCalls = 2000;
  const auto play = [](World& world) {
    for (int call = 0; call < kCalls; ++call) ASSERT_TRUE(send(world, call_of(Op::all_reduce, 1)));
  };
  {
    const std::array<std::jthread, 3> threads = {std::jthread(play, std::ref(first)),
                                                 std::jthread(play, std::ref(first)),
                                                 std::jthread(play, std::ref(second))};
  }
  EXPECT_EQ(first.recorded_calls(), 2 * kCalls);
}

TEST_F(TwoWorlds, AThreadsCallWaitsUntilTheBackendHasTakenTheOneBefore) {
  const CallSpec earlier = call_of(Op::all_reduce, 1);
  const World::Ticket ticket = first.enter(earlier);
  auto later = std::async(std::launch::async, [&] { send(first, call_of(Op::all_reduce, 2)); });
  EXPECT_EQ(later.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  first.leave(earlier, ticket, CallState::sent, 0);
  later.get();
  EXPECT_EQ(first.recorded_calls(), 2);
}

TEST_F(TwoWorlds, AThreadsCallDoesNotTakeThePlaceOfOneThatIsHeld) {
  send(first, call_of(Op::all_reduce, 1));
  auto held = std::async(std::launch::async, [&] { send(second, call_of(Op::all_reduce, 2)); });
  await_hold();
  auto later = std::async(std::launch::async, [&] { send(second, call_of(Op::all_reduce, 1)); });
  EXPECT_EQ(later.wait_for(std::chrono::milliseconds(1200)), std::future_status::timeout);
  first.board().set(board::BoardHeader::kReported);
  EXPECT_THROW(held.get(), OutOfStep);
  EXPECT_THROW(later.get(), OutOfStep);
}

TEST_F(TwoWorlds, AThreadsCallGoesOutIfTheBackendKeepsTheOneBefore) {
  first.enter(call_of(Op::monitored_barrier, 0));
  EXPECT_TRUE(std::async(std::launch::async, [&] { return send(first, call_of(Op::all_reduce, 1)); }).get());
  EXPECT_EQ(first.recorded_calls(), 2);
}

TEST_F(TwoWorlds, AGroupMayBeDestroyedWhileAThreadsCallWaits) {
  first.enter(call_of(Op::all_reduce, 1));
  auto later = std::async(std::launch::async, [&] { return send(first, call_of(Op::all_reduce, 2)); });
  later.wait_for(std::chrono::milliseconds(20));
  first.close_groups(kGroup);
  EXPECT_TRUE(later.get());
  EXPECT_EQ(first.recorded_calls(), 1);
}

// As Megatron makes them: every rank is told of every group.
TEST(LargeWorld, CallsAreStillComparedAfterTensOfThousandsOfGroups) {
  constexpr int kSize = 16384;
  const ScratchFolder folder;
  World first(board::path_for("test"), kSize, 0, false, std::make_unique<PlainHost>());
  World second(board::path_for("test"), kSize, 1, false, std::make_unique<PlainHost>());
  int number = 0;
  const auto make = [&](int start, int count, int stride, Handle handle) {
    GroupSpec spec{.name = std::to_string(++number), .backend_by_device = {{"cpu", "gloo"}}};
    for (int i = 0; i < count; ++i) spec.members.push_back(start + i * stride);
    for (World* world : {&first, &second}) world->finish_group(world->begin_group(spec), handle);
  };
  for (int start = 0; start < 1024; ++start) make(start, 16, 1024, 0);
  for (int start = 0; start < 2 * kSize; ++start) make(start % kSize, 1, 1, 0);
  for (int start = kSize - 8; start >= 0; start -= 8) make(start, 8, 1, start == 0 ? kGroup : 0);
  EXPECT_FALSE(first.area().forgot_series.load());
  EXPECT_TRUE(send(first, call_of(Op::all_reduce, 1)));
  EXPECT_FALSE(send(second, call_of(Op::all_reduce, 2)));
}

}  // namespace
}  // namespace lockstep::tap
