// For each rule about ranks that wait: a job that fires it, and one that nearly does.
#include "diagnose/fixture.h"

namespace lockstep::fixtures {
namespace {

Fixture after_port_error(const Fixture& job) {
  return job.in_log().with([](Snapshot& snapshot) { snapshot.ports_down = {{"node2", "mlx5_0:1"}}; });
}

using namespace std::chrono_literals;

Fixture late_in(const std::string& what) {
  return {"work()\ndist.barrier()", {"2:barrier*2", "2:barrier " + what, "2:barrier*2"}};
}

Fixture all_asleep_in(const std::string& path) {
  return Fixture("work()", {path + ":sleep", path + ":sleep"}).with([](Snapshot& snapshot) {
    for (Rank& rank : snapshot.ranks) {
      rank.has_trained = true;
      rank.asleep_for = 99s;
    }
  });
}

Fixture without_rank_1(const Fixture& job) {
  return job.with([](Snapshot& snapshot) { snapshot.ranks.erase(snapshot.ranks.begin() + 1); });
}

Fixture both_in(const std::string& op) {
  return {"transfer()", {"1:" + op + "#1", "1:" + op + "#0"}};
}

Fixture unnumbered(const Fixture& job) {
  return job.with([](Snapshot& snapshot) {
    for (CallSeries& series : snapshot.all_series) series.numbering = CallSeries::Numbering::unknown;
    for (Rank& rank : snapshot.ranks) {
      for (auto& entry : rank.progress) entry.second.unreliable_from = entry.second.calls + 1;
    }
  });
}

// As py-spy shows it.
Fixture sampled(const Fixture& job) {
  return unnumbered(job).with([](Snapshot& snapshot) { snapshot.coverage = kLogsAndDumps; });
}

Fixture counts_unknown(const Fixture& job) {
  return job.in_log().with([](Snapshot& snapshot) {
    for (CallSeries& series : snapshot.all_series) series.name = series.channel ? "" : series.name;
    for (Rank& rank : snapshot.ranks) {
      rank.forgot_series = true;
      rank.progress.clear();
      for (const Call& call : rank.calls) rank.progress[call.series] = {call.sequence, call.sequence + 1};
    }
  });
}

// Dumps of two ranks on NCCL that have finished none of these calls.
Fixture queued(const std::string& first, const std::string& second) {
  return Fixture("first()\nsecond()", {first, second}).on_record().on_nccl().with([](Snapshot& snapshot) {
    for (Rank& rank : snapshot.ranks) {
      for (Call& call : rank.calls) call.state = CallState::failed;
    }
  });
}

Fixture lined_up(const std::string& recv) {
  return queued("1:send#1", recv).with([](Snapshot& snapshot) {
    snapshot.all_series.back().is_lined_up = true;
  });
}

// In a job with subgroups, rank 1 makes `calls` where rank 0 begins a third pass like the first two.
Fixture after_two_passes(const std::string& calls) {
  const std::string pass = "1:all_reduce 2:all_reduce#1 3:broadcast#1 ";
  const Fixture job("first()\nsecond()\nthird()", {pass + pass + pass, pass + pass + calls});
  return job.on_record().on_nccl().with([](Snapshot& snapshot) {
    snapshot.job.world_size = 4;
    snapshot.all_series[0].label = "first";
    for (Rank& rank : snapshot.ranks) {
      for (std::size_t i = 6; i < rank.calls.size(); ++i) rank.calls[i].state = CallState::failed;
    }
  });
}

}  // namespace

std::vector<RuleExample> examples_of_waits() {
  const Fixture asleep = late_in("1:sleep");
  const Fixture all_came("dist.all_reduce(x)", {"1:all_reduce*2", "1:all_reduce*2"});
  const Fixture first_call("work()\ndist.barrier()", {"2:barrier", "1:sleep", "2:barrier"});
  const Fixture crossed("if rank == 0:\n    dist.all_reduce(x)\nelse:\n    dist.all_reduce(y, group=metrics)",
                        {"2:all_reduce", "4:all_reduce#1"});
  const Fixture one_call_short = queued("1:all_reduce 2:all_reduce#1", "2:all_reduce#1");
  const Fixture mixed("dist.barrier()\ndist.recv(x)", {"1:barrier", "2:recv#0"});
  const Fixture making("dist.new_group()\nwork()", {"1:new_group#1", "2:sleep"});
  const Fixture on_gpu = all_came.on_nccl().with([](Snapshot& snapshot) {
    for (Rank& rank : snapshot.ranks) {
      rank.device_reading = {snapshot.now, 0s};
      rank.calls.back().on_device = rank.rank == 0 ? OnDevice::unfinished : OnDevice::not_reached;
    }
  });
  return {
      {"a-stuck-data-loader/all-ranks", all_asleep_in("1>loader"), all_asleep_in("1")},
      {"every-rank-sleeps/all-ranks", all_asleep_in("1"), asleep},
      {"a-faulty-gpu/stale-dump", all_came.on_record().with([](Snapshot& snapshot) {
         snapshot.ranks[1].calls.back().on_device = OnDevice::finished;
       }),
       all_came.on_record()},
      {"a-rank-never-joins/unseen", without_rank_1(first_call), without_rank_1(asleep)},
      {"the-cause-is-elsewhere/wait", without_rank_1(asleep), crossed},
      {"a-rank-is-stopped-or-in-a-debugger/debugger", late_in("1>pdb:sleep"), asleep},
      {"a-rank-is-stopped-or-in-a-debugger/signal", late_in("1:stop"), asleep},
      {"one-rank-is-busy-for-too-long/gpu", on_gpu, all_came.on_nccl()},
      {"a-stuck-data-loader/late-rank", late_in("1>loader:sleep"), asleep},
      {"one-rank-is-busy-for-too-long/at-work", late_in("1:compute"), asleep},
      {"one-rank-is-busy-for-too-long/held-up", asleep, all_came},
      {"one-rank-is-busy-for-too-long/sampled", sampled(first_call), sampled(all_came)},
      {"the-cause-is-elsewhere/stacks", sampled(all_came), all_came},
      {"groups-created-differently/split-awaited",
       without_rank_1(asleep).with([](Snapshot& snapshot) { snapshot.all_series[0].counts_splits = true; }),
       without_rank_1(asleep)},
      {"groups-created-differently/member-absent", making.on_record(), making},
      {"every-rank-receives-before-it-sends/queued", both_in("recv").on_nccl(), both_in("recv")},
      {"every-rank-receives-before-it-sends/recv", both_in("recv"), both_in("send")},
      {"every-rank-receives-before-it-sends/send", both_in("send"), both_in("recv")},
      {"every-rank-receives-before-it-sends/likely", unnumbered(counts_unknown(both_in("recv"))),
       unnumbered(counts_unknown(both_in("send")))},
      {"two-groups-used-in-different-orders/cycle",
       queued("1:all_reduce 2:all_reduce#1", "2:all_reduce#1 1:all_reduce"), one_call_short},
      {"two-groups-used-in-different-orders/likely", crossed, after_two_passes("2:all_reduce#1")},
      {"the-ranks-are-out-of-step/unequal-ends", lined_up("1:recv/2#0"), lined_up("1:recv#0")},
      {"the-ranks-are-out-of-step/groups", one_call_short, mixed},
      {"an-extra-or-skipped-call/cycle", after_two_passes("2:all_reduce#1 3:broadcast#1"),
       after_two_passes("2:all_reduce#1")},
      {"the-ranks-are-out-of-step/cycle", mixed, asleep},
      {"one-rank-is-busy-for-too-long/absent", asleep.in_log(), late_in("1:finish").in_log()},
      {"different-numbers-of-batches/finished", late_in("1:finish").in_log(), asleep.in_log()},
      {"a-collective-inside-a-rank-condition/likely",
       Fixture("dist.barrier()", {"1:barrier", "1:finish"}).in_log(),
       Fixture("gather()", {"1:all_gather", "1:finish"}).in_log()},
      {"the-cause-is-elsewhere/unnamed-calls",
       unnumbered(Fixture("call()", {"1:all_reduce", "1:all_reduce"}).in_log()), all_came.in_log()},
      {"the-ranks-cannot-reach-each-other/first-call", counts_unknown(first_call), counts_unknown(asleep)},
      {"one-rank-is-busy-for-too-long/unknown-rank", counts_unknown(asleep), all_came.in_log()},
      {"the-ranks-cannot-reach-each-other/port-down", after_port_error(all_came), after_port_error(asleep)},
      {"the-ranks-cannot-reach-each-other/all-came", all_came, asleep},
      {"an-extra-or-skipped-call/waits", counts_unknown({"call()", {"1:all_reduce*2", "1:all_reduce*3"}}),
       counts_unknown(all_came)},
  };
}

}  // namespace lockstep::fixtures
