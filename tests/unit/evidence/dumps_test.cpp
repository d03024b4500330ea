// Dumps written by hand, for what needs a GPU or an older torch. tests/jobs has those of the real torch.
#include "evidence/dumps/dumps.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace lockstep::evidence {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

struct Entry {
  std::string name = "nccl:all_reduce";
  int sequence = 1;
  std::string inputs = "[[4]]";
  std::string outputs = "[[4]]";
  std::string state = "completed";
  bool retired = false;
  int transfer = 0;
  std::string group = "0";
  int group_id = 0;
  std::string dtype = "Float";
  std::string more;
  std::string description = "undefined";
};

struct Recorded {
  std::vector<Entry> entries;
  int first_record = 0;
  std::string groups = R"("0": {"ranks": "[0, 1]"})";
  std::string more;
};

std::string as_json(const Recorded& dump) {
  std::vector<std::string> entries;
  for (const Entry& entry : dump.entries) {
    entries.push_back(fmt::format(
        R"({{"record_id": {0}, "pg_id": {1}, "process_group": ["{2}", "{12}"], "collective_seq_id": {3},
            "p2p_seq_id": {4}, "profiling_name": "{5}", "input_sizes": {6}, "output_sizes": {7}, "state": "{8}",
            "retired": {9}, "input_dtypes": ["{10}", "{10}"], "output_dtypes": ["{10}", "{10}"] {11}}})",
        dump.first_record + std::ssize(entries), entry.group_id, entry.group, entry.sequence, entry.transfer,
        entry.name, entry.inputs, entry.outputs, entry.state, entry.retired, entry.dtype, entry.more,
        entry.description));
  }
  return fmt::format(R"({{"version": "2.10", "pg_config": {{{}}}, "entries": [{}] {}}})", dump.groups,
                     fmt::join(entries, ","), dump.more);
}

// Why the file is refused, or nothing.
std::string add(Dumps& dumps, const std::string& name, const std::string& bytes) {
  try {
    Input input = Input::of_bytes(name, bytes);
    dumps.add(input);
  } catch (const BadInput& error) {
    return error.what();
  }
  return {};
}

Snapshot snapshot_of(const std::vector<Recorded>& ranks) {
  Dumps dumps;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank)
    EXPECT_EQ(add(dumps, fmt::format("trace_{}", rank), as_json(ranks[rank])), "");
  SnapshotBuilder builder;
  std::move(dumps).move_into(builder);
  return std::move(builder).finish();
}

std::vector<std::string> calls_of(const Snapshot& snapshot, std::size_t rank = 0) {
  std::vector<std::string> calls;
  for (const Call& call : snapshot.ranks.at(rank).calls) {
    calls.push_back(fmt::format("{} {}{}", call.sequence, describe(call.signature),
                                call.state == CallState::failed ? " unfinished" : ""));
  }
  return calls;
}

std::string call_from(const Entry& entry) {
  return calls_of(snapshot_of({{{entry}}})).at(0);
}

TEST(Dumps, FillTheSnapshot) {
  const Snapshot snapshot = snapshot_of({{
      .entries =
          {{}, {.sequence = 2, .state = "started", .more = R"(, "timeout_ms": 5000, "time_created_ns": 77)"}},
      .groups = R"("0": {"ranks": "[0, 1, 2]"})",
      .more = R"(, "comm_lib_version": "2.27.5")",
  }});
  EXPECT_THAT(calls_of(snapshot),
              ElementsAre("1 all_reduce of 4 x float32", "2 all_reduce of 4 x float32 unfinished"));
  EXPECT_EQ(snapshot.job.world_size, 3);
  EXPECT_EQ(snapshot.job.versions.at("nccl"), "2.27.5");
  const CallSeries& series = snapshot.all_series.at(0);
  EXPECT_EQ(series.label, "default");
  EXPECT_TRUE(series.queued);
  EXPECT_EQ(series.timeout, std::chrono::seconds(5));
  EXPECT_THAT(series.members, ElementsAre(0, 1, 2));
  ASSERT_EQ(snapshot.ranks.size(), 1);
  const Rank& rank = snapshot.ranks[0];
  EXPECT_FALSE(rank.forgot_series);
  EXPECT_EQ(rank.progress.at(0).calls, 2);
  EXPECT_EQ(rank.calls[1].time.count(), 77);
  EXPECT_THAT(rank.quotes, ElementsAre(Quote{
                               "trace_0", 0,
                               "first unfinished call: all_reduce of 4 x float32, call 2 of group default"}));
}

TEST(Dumps, CountOneRanksShare) {
  EXPECT_EQ(call_from({"nccl:all_gather", 1, "[[2, 3]]", "[[2, 2, 3]]"}), "1 all_gather of 6 x float32");
  EXPECT_EQ(call_from({"nccl:_all_gather_base", 1, "[[6]]", "[[12]]"}), "1 all_gather of 6 x float32");
  EXPECT_EQ(call_from({"nccl:_reduce_scatter_base", 1, "[[12]]", "[[6]]"}),
            "1 reduce_scatter of 6 x float32");
  EXPECT_EQ(call_from({"nccl:allreduce_coalesced", 1, "[[2], []]", "[[2], []]"}),
            "1 all_reduce of 3 x float32");
  EXPECT_EQ(call_from({"nccl:gather", 1, "[[4]]", "[[0]]"}), "1 gather of 4 x float32");
  EXPECT_EQ(call_from({"nccl:scatter", 1, "[[4]]", "[[0]]"}), "1 scatter of 4 x float32");
  EXPECT_EQ(call_from({"nccl:scatter", 1, "[[4]]", "[[4], [4]]"}), "1 scatter of 4 x float32");
  EXPECT_EQ(call_from({"nccl:all_reduce_barrier", 1, "[[1]]", "[[1]]"}), "1 barrier");
}

TEST(Dumps, LeaveUnknownWhatMayRightlyDiffer) {
  EXPECT_EQ(call_from({"nccl:all_to_all", 1, "[[5]]", "[[7]]"}), "1 all_to_all");
  EXPECT_EQ(call_from({"nccl2:all_gather", 1, "[[2]]", "[[2], [3]]"}), "1 all_gather");
  EXPECT_EQ(call_from({"nccl2:reduce_scatter", 1, "[[2], [3]]", "[[2]]"}), "1 reduce_scatter");
  EXPECT_EQ(call_from({"gloo:sparse_all_reduce"}), "1 all_reduce");
  EXPECT_EQ(call_from({.name = "nccl:broadcast", .dtype = "Float3"}), "1 broadcast");
  EXPECT_EQ(call_from({"nccl:broadcast", 1, "[[4000000000, 4000000000, 9]]"}), "1 broadcast");
  EXPECT_EQ(call_from({"nccl:not_invented_yet"}), "1 a collective");
}

TEST(Dumps, KeepTheSplitsOfAnAllToAllOfLists) {
  const Call call =
      snapshot_of({{{{"nccl:all_to_all", 1, "[[2], [3]]", "[[2], [2]]"}}}}).ranks[0].calls.at(0);
  EXPECT_THAT(call.sends, ElementsAre(2, 3));
  EXPECT_THAT(call.receives, ElementsAre(2));
}

TEST(Dumps, JoinThePiecesOfAnUnevenAllGather) {
  EXPECT_THAT(calls_of(snapshot_of({{{{"nccl:_broadcast_oop", 1, "[[2]]", "[[2]]", "scheduled"},
                                      {"nccl:_broadcast_oop", 1, "[[3]]", "[[3]]", "scheduled"},
                                      {"nccl:ALLGATHER_coalesced", 1, "[]", "[]"},
                                      {"nccl:all_reduce_barrier", 2}}}})),
              ElementsAre("1 all_gather", "2 barrier"));
}

Entry transfer(const std::string& name, int number, const std::string& state = "completed") {
  return {.name = name, .sequence = 0, .state = state, .transfer = number};
}

TEST(Dumps, GiveABatchOfSendsTheStateOfItsLastEntry) {
  const Snapshot snapshot = snapshot_of({{{
      transfer("nccl:recv 0<-1", 1, "started"),
      transfer("nccl:send 0->1", 2, "scheduled"),
      transfer("nccl:send 0->1", 2, "scheduled"),
      transfer("nccl:coalesced", 2),
      {},
  }}});
  EXPECT_THAT(calls_of(snapshot),
              ElementsAre("1 recv of 4 x float32 from rank 1 unfinished", "1 send of 4 x float32 to rank 1",
                          "2 send of 4 x float32 to rank 1", "1 all_reduce of 4 x float32"));
  EXPECT_FALSE(snapshot.ranks[0].progress.at(0).unreliable_from);
}

TEST(Dumps, DistrustNumbersOnceABatchOfSendsHasTakenOne) {
  const Snapshot snapshot =
      snapshot_of({{{{}, {"nccl:send 0->1", 2}, {"nccl:coalesced", 2}, {.sequence = 3}}}});
  EXPECT_EQ(snapshot.ranks[0].progress.at(0).unreliable_from, 2);
}

TEST(Dumps, TurnAPeerIntoAGlobalRank) {
  Entry send = transfer("nccl:send 0->1", 1);
  send.group = "3";
  const Snapshot snapshot = snapshot_of({{.entries = {send}, .groups = R"("3": {"ranks": "[0, 8]"})"}});
  EXPECT_THAT(calls_of(snapshot), ElementsAre("1 send of 4 x float32 to rank 8"));
  EXPECT_THAT(snapshot.all_series.at(snapshot.ranks[0].calls[0].series).members, ElementsAre(0, 8));
}

TEST(Dumps, LineUpAWrappedChannelAtItsFirstUnfinishedCall) {
  const Snapshot snapshot = snapshot_of({
      {{transfer("nccl:send 0->1", 50), transfer("nccl:send 0->1", 51)}, 49},
      {{transfer("nccl:recv 1<-0", 51), transfer("nccl:recv 1<-0", 52, "started")}, 50},
  });
  EXPECT_TRUE(snapshot.ranks[0].forgot_series);
  EXPECT_THAT(calls_of(snapshot, 0),
              ElementsAre("1 send of 4 x float32 to rank 1", "2 send of 4 x float32 to rank 1"));
  EXPECT_THAT(calls_of(snapshot, 1), ElementsAre("2 recv of 4 x float32 from rank 0",
                                                 "3 recv of 4 x float32 from rank 0 unfinished"));
  EXPECT_TRUE(snapshot.all_series.at(snapshot.ranks[0].calls[0].series).is_lined_up);
}

TEST(Dumps, DistrustAChannelIntoARankThatReceivesFromAnyone) {
  const Snapshot snapshot =
      snapshot_of({{{transfer("gloo:send 0->1", 1)}}, {{transfer("gloo:recv 1<-?", 1)}}});
  EXPECT_THAT(calls_of(snapshot, 1), ElementsAre());
  EXPECT_EQ(snapshot.ranks[1].progress.at(snapshot.ranks[0].calls.at(0).series).unreliable_from, 1);
}

TEST(Dumps, KeepApartThePartsOfASplitGroup) {
  const Snapshot snapshot = snapshot_of({{{{.group = "a1"}}, 0, R"("a1": {"ranks": "[0, 2]"})"},
                                         {{{.group = "a1"}}, 0, R"("a1": {"ranks": "[1, 3]"})"}});
  EXPECT_THAT(snapshot.all_series.at(snapshot.ranks[0].calls[0].series).members, ElementsAre(0, 2));
  EXPECT_THAT(snapshot.all_series.at(snapshot.ranks[1].calls[0].series).members, ElementsAre(1, 3));
}

TEST(Dumps, KeepOnlyTheLatestWorld) {
  const Snapshot snapshot = snapshot_of({
      {{{}, {.group = "1", .group_id = 1}, {.name = "nccl:broadcast", .group_id = 2}}},
      {{{}}},
  });
  EXPECT_THAT(calls_of(snapshot, 0), ElementsAre("1 broadcast of 4 x float32"));
  EXPECT_THAT(calls_of(snapshot, 1), ElementsAre());
  EXPECT_TRUE(snapshot.ranks[1].forgot_series);
}

TEST(Dumps, ReadGloosNamelessGroupAndItsStates) {
  const Snapshot snapshot = snapshot_of({{
      .entries = {{.name = "gloo:barrier", .state = "scheduled", .retired = true},
                  {.name = "gloo:barrier", .sequence = 2, .state = "scheduled"}},
      .groups = R"("": {"ranks": "[0, 2]"})",
  }});
  EXPECT_THAT(calls_of(snapshot), ElementsAre("1 barrier", "2 barrier unfinished"));
  EXPECT_THAT(snapshot.all_series[0].members, ElementsAre(0, 1, 2));
  EXPECT_FALSE(snapshot.all_series[0].queued);
}

TEST(Dumps, TakeAGlooCallThatAllMadeAlikeForFinished) {
  const auto call_beside = [](const std::string& own, const std::string& other) {
    return calls_of(
        snapshot_of({{{{.name = own, .state = "scheduled"}}}, {{{.name = other, .state = "scheduled"}}}}));
  };
  EXPECT_THAT(call_beside("gloo:barrier", "gloo:barrier"), ElementsAre("1 barrier"));
  EXPECT_THAT(call_beside("gloo:barrier", "gloo:broadcast"), ElementsAre("1 barrier unfinished"));
  EXPECT_THAT(call_beside("nccl:barrier", "nccl:barrier"), ElementsAre("1 barrier unfinished"));
}

TEST(Dumps, InferThatARetiredGlooCallFailedIfAMemberNeverMadeIt) {
  const auto retired = [](const std::string& name, int sequence) {
    return Entry{.name = name, .sequence = sequence, .state = "scheduled", .retired = true};
  };
  const Snapshot snapshot = snapshot_of({
      {{retired("gloo:barrier", 1), retired("gloo:broadcast", 2), retired("gloo:barrier", 3)}, 0, ""},
      {{retired("gloo:barrier", 1)}, 0, ""},
  });
  EXPECT_THAT(calls_of(snapshot),
              ElementsAre("1 barrier", "2 broadcast of 4 x float32", "3 barrier unfinished"));
}

TEST(Dumps, LeaveOutACallThatGlooRefused) {
  const Snapshot snapshot = snapshot_of({
      {{{.name = "gloo:broadcast", .state = "scheduled"}, {"gloo:all_reduce", 2}, {"gloo:barrier", 3}}},
      {{{"gloo:all_reduce", 1}, {"gloo:barrier", 2}}},
  });
  EXPECT_THAT(calls_of(snapshot), ElementsAre("1 all_reduce of 4 x float32", "2 barrier"));
  EXPECT_EQ(snapshot.ranks[0].progress.at(0).calls, 2);
}

TEST(Dumps, KeepACallWhoseEndTheRecorderHeardOfLate) {
  const Snapshot snapshot = snapshot_of({
      {{{.name = "gloo:all_reduce", .state = "scheduled"}, {"gloo:barrier", 2}}},
      {{{"gloo:all_reduce", 1}, {"gloo:barrier", 2}}},
  });
  EXPECT_THAT(calls_of(snapshot), ElementsAre("1 all_reduce of 4 x float32", "2 barrier"));
}

TEST(Dumps, TellACallThatWasHeardOfLateFromOneThatGlooRefused) {
  for (const std::size_t late : {0, 1}) {
    std::vector<Recorded> ranks = {
        {{{.name = "gloo:broadcast", .state = "scheduled"},
          {"gloo:barrier", 2},
          {"gloo:all_reduce", 3},
          {"gloo:barrier", 4}}},
        {{{"gloo:barrier", 1}, {"gloo:all_reduce", 2}, {"gloo:barrier", 3}}},
    };
    ranks[late].entries.end()[-2].state = "scheduled";
    const Snapshot snapshot = snapshot_of(ranks);
    for (const std::size_t rank : {0, 1})
      EXPECT_THAT(calls_of(snapshot, rank),
                  ElementsAre("1 barrier", "2 all_reduce of 4 x float32", "3 barrier"));
  }
}

TEST(Dumps, KeepAnOvertakenCallThatNobodyCompleted) {
  const Snapshot snapshot = snapshot_of({
      {{{.name = "gloo:barrier", .state = "scheduled"}, {"gloo:barrier", 2}}},
      {{{.name = "gloo:broadcast", .state = "scheduled"}, {"gloo:barrier", 2}}},
  });
  EXPECT_THAT(calls_of(snapshot), ElementsAre("1 barrier unfinished", "2 barrier"));
}

TEST(Dumps, TakeAnIrecvThatWasLeftBehindForNoWait) {
  EXPECT_THAT(calls_of(snapshot_of({{{transfer("gloo:recv 0<-1", 1, "scheduled"), {"gloo:barrier"}}}})),
              ElementsAre("1 recv from rank 1", "1 barrier"));
}

TEST(Dumps, DistrustADumpThatEndsBeforeACallThatAPeerCompleted) {
  const Snapshot snapshot = snapshot_of({{{{}}}, {{{}, {.sequence = 2}}}});
  EXPECT_EQ(snapshot.ranks[0].progress.at(0).unreliable_from, 2);
  EXPECT_FALSE(snapshot.ranks[1].progress.at(0).unreliable_from);
}

TEST(Dumps, LeaveOutADumpOfAnotherWorld) {
  const Snapshot snapshot = snapshot_of({{{{"nccl:broadcast"}}, 0, R"("0": {"ranks": "[0]"})"}, {{{}}}});
  ASSERT_EQ(snapshot.ranks.size(), 1);
  EXPECT_EQ(snapshot.ranks[0].rank, 1);
  EXPECT_THAT(snapshot.caveats,
              ElementsAre("left out 1 dump of another job, whose world does not have 2 ranks"));
}

TEST(Dumps, TellARankWithNoCallsFromOneThatSavedNone) {
  const Snapshot snapshot = snapshot_of({{}, {.more = R"(, "pg_status": {"0": {}})"}});
  EXPECT_FALSE(snapshot.ranks[0].forgot_series);
  EXPECT_TRUE(snapshot.ranks[1].forgot_series);
}

// A dump of only the unfinished calls, by a rank of a job with two tensor groups.
Recorded of_tensor_rank(int rank, std::vector<Entry> entries, const std::string& more_statuses = "") {
  return {std::move(entries), 50,
          fmt::format(R"("0": {{"ranks": "[0, 1, 2, 3]"}}, "{}": {{"desc": "TENSOR", "ranks": "[{}, {}]"}})",
                      1 + rank / 2, rank / 2 * 2, rank / 2 * 2 + 1),
          fmt::format(R"(, "pg_status": {{"0": {{}}, "1": {{"last_enqueued_collective": {}}} {}}})",
                      20 + rank, more_statuses)};
}

TEST(Dumps, TieAStatusToAGroupByTheEntriesOfRanksWithTheSameIds) {
  const Entry open{
      .sequence = 20, .state = "scheduled", .group = "1", .group_id = 1, .description = "TENSOR"};
  const Snapshot snapshot = snapshot_of({of_tensor_rank(0, {open}), of_tensor_rank(1, {}),
                                         of_tensor_rank(2, {}), of_tensor_rank(3, {}, R"(, "2": {})")});
  const SeriesId group = snapshot.ranks[0].calls.at(0).series;
  EXPECT_THAT(snapshot.ranks[0].quiet_groups, ElementsAre());
  EXPECT_THAT(snapshot.ranks[1].quiet_groups, ElementsAre(testing::FieldsAre(group, true, false, 1, 21)));
  EXPECT_THAT(snapshot.ranks[2].quiet_groups, ElementsAre(testing::FieldsAre(group, false, false, 0, 22)));
  EXPECT_THAT(snapshot.ranks[3].quiet_groups, ElementsAre());
}

TEST(Dumps, LeaveAStatusAloneThatMayCountEitherKindOfCall) {
  const Entry open{
      .sequence = 20, .state = "scheduled", .group = "1", .group_id = 1, .description = "TENSOR"};
  Entry send = open;
  send.name = "nccl:send 0->1";
  send.transfer = 3;
  const Snapshot snapshot = snapshot_of({of_tensor_rank(0, {open, send}), of_tensor_rank(1, {})});
  EXPECT_THAT(snapshot.ranks[1].quiet_groups, ElementsAre());
}

TEST(Dumps, KnowWhereTheirLastGapIs) {
  // Of a key that comes twice, the later counts.
  const Snapshot snapshot = snapshot_of({{{{},
                                           {.sequence = 2, .more = R"(, "record_id": 7)"},
                                           {.sequence = 3, .more = R"(, "record_id": 8)"}}}});
  EXPECT_EQ(snapshot.ranks[0].unbroken_from, snapshot.ranks[0].calls.at(1).position);
}

TEST(Dumps, ShareStacksOutermostFirstWithoutNativeFrames) {
  const Recorded dump{{{.more = R"(, "frames": [
      {"name": "c10d::allreduce", "filename": "Ops.cpp", "line": 9}, {"name": "f", "filename": "??", "line": 0},
      {"name": "step", "filename": "a.py", "line": 5}, {"name": "<module>", "filename": "a.py", "line": 8}])"}}};
  const Snapshot snapshot = snapshot_of({dump, dump});
  EXPECT_THAT(snapshot.stacks, ElementsAre(Stack{}, Stack{{"a.py", 8, "<module>"}, {"a.py", 5, "step"}}));
  EXPECT_EQ(snapshot.ranks[0].calls[0].stack, 1);
  EXPECT_EQ(snapshot.ranks[1].calls[0].stack, 1);
}

TEST(Dumps, TakeTheRankFromTheName) {
  Dumps dumps;
  const std::string dump = as_json({{{}}});
  EXPECT_THAT(add(dumps, "run7/trace.json", dump), HasSubstr("does not end in a number"));
  EXPECT_THAT(add(dumps, "trace_20240131", dump),
              HasSubstr("20240131 is beyond the limit of 1,000,000 ranks"));
  EXPECT_THAT(add(dumps, "trace_2", dump), HasSubstr("rank 2, but its job had only 2 ranks"));
  EXPECT_TRUE(dumps.empty());
  EXPECT_EQ(add(dumps, "a/trace_01.json.gz", dump), "");
  EXPECT_EQ(add(dumps, "b/trace_1.pkl", dump),
            "rank 1 has a dump already, a/trace_01.json.gz. Give the dumps of one run at a time");
}

TEST(Dumps, RefuseWhatIsNoDump) {
  Dumps dumps;
  EXPECT_THAT(add(dumps, "trace_0", "\x80\x02}."), HasSubstr("it is no Flight Recorder dump"));
  EXPECT_THAT(add(dumps, "trace_0", R"({"version": "1.5", "pg_config": {}, "entries": []})"),
              HasSubstr("version 1"));
  EXPECT_THAT(add(dumps, "trace_0", R"({"version": "2.1", "pg_config": {}, "entries": [7]})"),
              HasSubstr("entry 0 of the dump lacks"));
  EXPECT_THAT(add(dumps, "trace_0", as_json({.groups = R"("0": {"ranks": "[0, 99999999999999999999]"})"})),
              HasSubstr("limit of 1,000,000 ranks"));
  EXPECT_TRUE(dumps.empty());
}

TEST(Dumps, RefuseAPickleThatRepeatsItselfThroughItsMemo) {
  const auto text = [](const std::string& word) { return "\x8c"s + static_cast<char>(word.size()) + word; };
  std::string bytes = "\x80\x04}(" + text("version") + text("2.10") + text("entries") + "](}q\0("s +
                      text("profiling_name") + text("nccl:broadcast") + text("collective_seq_id") + "K\x01" +
                      text("process_group") + text("0") + "\x85" + text("frames") + "(" +
                      std::string(5000, 'N') + "tu";
  for (int copy = 0; copy < 5000; ++copy) bytes += "h\0"s;
  Dumps dumps;
  EXPECT_THAT(add(dumps, "trace_0", bytes + "eu."), HasSubstr("repeats its own contents"));
}

}  // namespace
}  // namespace lockstep::evidence
