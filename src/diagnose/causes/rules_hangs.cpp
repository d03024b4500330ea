// The table of causes: ranks that wait for a late one, or for each other.
#include "diagnose/causes/rule.h"

namespace lockstep::diagnosis {
namespace {

using enum Verdict;

Match late_rank(const FaultQuery& q) {
  return q.side_that([](const RankSet& side) {
    return side.culprit && is_among(side.role, {Role::live, Role::sampled});
  });
}

bool is_doing(const RankSet& side, Activity activity) {
  const Thread* thread = main_thread(*side.representative);
  return side.representative->activity == activity || (thread != nullptr && thread->activity == activity);
}

Match in_debugger(const FaultQuery& q) {
  return q.side_that([&](const RankSet& side) {
    return side.culprit && side.role == Role::live &&
           (is_doing(side, Activity::debugged) || q.is_under(side, "/bdb.py") || q.is_under(side, "/pdb.py"));
  });
}

Match stopped_by_signal(const FaultQuery& q) {
  return q.side_that([](const RankSet& side) {
    return side.culprit && side.role == Role::live && is_doing(side, Activity::stopped);
  });
}

Match in_data_loader(const FaultQuery& q) {
  return q.side_that([&](const RankSet& side) {
    return (side.culprit || q.fault.sign == Sign::all_asleep) && side.call == nullptr &&
           q.is_under(side, "/torch/utils/data/");
  });
}

Match all_in_data_loader(const FaultQuery& q) {
  return in_data_loader(q).when(q.fault.sign == Sign::all_asleep);
}

Match late_at_work(const FaultQuery& q) {
  const Match late = late_rank(q);
  return late.when(late && late.side->role == Role::live &&
                   (late.side->rank_condition || is_doing(*late.side, Activity::computing) ||
                    is_doing(*late.side, Activity::reading)));
}

Match late_in_sample(const FaultQuery& q) {
  return late_rank(q).when(q.fault.sign == Sign::stacks);
}

Match waits_in_split(const FaultQuery& q) {
  return q.side_that([&](const RankSet& side) {
    return side.call != nullptr && side.call->series != kNoSeries &&
           q.job.series(side.call->series).counts_splits &&
           !q.job.absent(side.call->series, side.call->sequence).empty();
  });
}

Match making_group_on_record(const FaultQuery& q) {
  return q.side_that([](const RankSet& side) { return FaultQuery::op_of(side) == Op::new_group; })
      .when(!q.job.coverage().is_whole);
}

// A small send ends without its receiver, and a large one does not. So sends that block each other only
// stall.
Match transfers_queued_behind_each_other(const FaultQuery& q) {
  const auto is_another_call = [&](const RankSet& side) {
    return side.call == nullptr || !is_point_to_point(side.call->signature.op) ||
           !q.job.series(side.call->series).queued;
  };
  return !q.fault.sides.empty() && !q.side_that(is_another_call) && q.fault.skipper == nullptr &&
         (q.fault.verdict == deadlock || (q.fault.sign == Sign::late_ranks && q.all_calls_are({Op::send})));
}

template <Op Transfer>
Match all_in(const FaultQuery& q) {
  return q.all_calls_are({Transfer}) && q.fault.skipper == nullptr;
}

Match all_receive_on_record(const FaultQuery& q) {
  return q.fault.sign == Sign::unexplained_wait && q.all_calls_are({Op::recv}) &&
         ranks_of(q.fault.sides).size() > 1 && q.fault.chain.links.empty();
}

// Where only one side is under a rank condition, the condition is the better lead.
Match cycle_across_groups(const FaultQuery& q) {
  const auto is_no_collective = [](const RankSet& side) {
    return side.call == nullptr || side.call->sequence == 0 || makes_group(side.call->signature.op) ||
           is_point_to_point(side.call->signature.op);
  };
  return !q.side_that(is_no_collective) && !q.guard();
}

// A skipped call leaves a cycle too. Only equal counts show that it is the order alone that differs.
Match same_calls_in_other_orders(const FaultQuery& q) {
  const auto is_level = [&](const std::pair<const Wait*, int>& link) {
    const SeriesId series = link.first->series;
    return calls_made(*q.job.rank(link.second), series) == calls_made(*link.first->rank, series);
  };
  return cycle_across_groups(q) && q.fault.skipper == nullptr && std::ranges::all_of(q.fault.cycle, is_level);
}

Match cycle_after_a_skip(const FaultQuery& q) {
  return q.fault.skipper != nullptr;
}

Match ends_unequal(const FaultQuery& q) {
  return q.fault.sign == Sign::unexplained_wait && are_ends_unequal(q.job, q.fault);
}

Match all_members_came(const FaultQuery& q) {
  return q.fault.culprits().empty() && have_all_come(q.job, q.fault);
}

Match a_port_went_down(const FaultQuery& q) {
  return !ports_behind(q.job, q.fault).empty();
}

// nccl2's lines give no call, size or number, so a mismatch reads just as a dead link does.
Match all_timed_out_in_unnamed_calls(const FaultQuery& q) {
  const auto has_unnamed_call = [&](const Rank& rank) {
    if (rank.calls.empty() || rank.calls.back().series == kNoSeries) return false;
    const CallSeries& series = q.job.series(rank.calls.back().series);
    return series.queued && series.numbering == CallSeries::Numbering::unknown && !series.label.empty();
  };
  return q.job.ranks().size() > 1 && std::ranges::all_of(q.job.ranks(), has_unnamed_call) &&
         q.job.unseen_ranks().empty();
}

Match somebody_was_awaited(const FaultQuery& q) {
  return is_among(q.fault.sign, {Sign::unexplained_wait, Sign::different_waits, Sign::timeout}) &&
         !have_all_come(q.job, q.fault);
}

Match awaited_in_first_call(const FaultQuery& q) {
  return somebody_was_awaited(q) && q.fault.series && q.fault.sequence == 1 &&
         q.job.is_numbered(*q.fault.series);
}

// No history tells how it went astray. One that had to be stopped was stuck.
Match absent_without_history(const FaultQuery& q) {
  const Match absent = has_role<Role::absent>(q);
  return absent.when(absent && !q.guard() &&
                     (absent.side->representative->calls.empty() ||
                      absent.side->representative->exit_state.kind == ExitState::Kind::killed));
}

constexpr Rule kHangRules[] = {
    {"a-stuck-data-loader/all-ranks",
     {stalled},
     kWaits + 70,
     all_in_data_loader,
     "No rank waits for another: the data loader of {ranks} has not produced its next batch. When all ranks "
     "stop at once, look at what they share, such as the storage. No group's timeout applies here."},
    {"every-rank-sleeps/all-ranks",
     {stalled},
     kWaits + 65,
     sign_is<Sign::all_asleep>,
     "No rank waits for another. When all ranks stop at once, look at what the lines shown wait for and "
     "share, such as the storage, a queue or a server. No group's timeout applies here."},
    {"a-faulty-gpu/stale-dump",
     {stalled},
     kWaits + 65,
     has_role<Role::stale>,
     "The GPU or NCCL's watchdog probably stopped on {ranks}, and the other ranks only waited. Read the last "
     "lines printed there, look for Xid lines in `dmesg` on those hosts, and resume without them if there "
     "are any.",
     "fixed"},
    {"a-rank-never-joins/unseen",
     {stalled},
     kWaits + 60,
     has_role<Role::never_joined>,
     "Check that the launcher started {ranks}, that WORLD_SIZE is the number of processes, and that nothing "
     "before init_process_group exits or waits on some ranks only. A longer timeout helps only if the start "
     "is merely slow.",
     "fixed"},
    {"a-rank-is-stopped-or-in-a-debugger/debugger",
     {stalled},
     kWaits + 55,
     in_debugger,
     "A debugger holds {ranks}; let it continue. To debug one rank while the others wait safely, call "
     "torch.distributed.breakpoint(rank) on all ranks, and raise the timeout with `lockstep run --timeout`.",
     "fixed_with_breakpoint"},
    {"a-rank-is-stopped-or-in-a-debugger/signal",
     {stalled},
     kWaits + 50,
     stopped_by_signal,
     "A signal has stopped {ranks}, as Ctrl-Z or reading the terminal from the background does. `kill -CONT "
     "{pid}` on its host lets it go on; a longer timeout only leaves more time for that.",
     "fixed_with_sigcont"},
    {"one-rank-is-busy-for-too-long/gpu",
     {stalled},
     kWaits + 45,
     has_role<Role::late_on_device>,
     "A kernel on the GPU of {ranks} is very slow, or stuck. Run again with CUDA_LAUNCH_BLOCKING=1: the CPU "
     "then waits at the line that launches it, and this report shows that line. A longer timeout helps only "
     "if the kernel will end."},
    {"a-stuck-data-loader/late-rank",
     {stalled, missing},
     kWaits + 40,
     in_data_loader,
     "The data loader of {ranks} has not produced its next batch. Look for a reader thread or worker that "
     "ended without saying so, or a read that hangs. A longer timeout helps only if the data is merely slow.",
     "fixed"},
    {"one-rank-is-busy-for-too-long/at-work",
     {stalled},
     kWaits + 35,
     late_at_work,
     "If this work on {ranks} is meant to take so long, share it among the ranks. Here a longer timeout does "
     "help: use {set_timeout}, or `lockstep run --timeout` for every group, and raise any --stall-limit.",
     "fixed tests/jobs/causes/test_remedies.py"},
    {"one-rank-is-busy-for-too-long/sampled",
     {stalled},
     kWaits + 35,
     late_in_sample,
     "The other ranks wait in a call that {ranks} had not come to. Find why the line shown takes so long "
     "there, or why only {ranks} came to it."},
    {"one-rank-is-busy-for-too-long/held-up",
     {stalled},
     kWaits + 30,
     late_rank,
     "Find what holds up {ranks} at the line shown: perhaps a lock, a queue, a download or a child process. "
     "A longer timeout (`lockstep run --timeout`) helps only if that will end by itself."},
    {"the-cause-is-elsewhere/stacks",
     {stalled},
     kWaits + 28,
     sign_is<Sign::stacks>,
     "Take the stacks of all ranks on all hosts, each under a heading such as `rank 3`, and look for one "
     "that is elsewhere than the rest. Take them twice, to tell a hang from slow work."},
    {"groups-created-differently/split-awaited",
     {stalled},
     kWaits + 25,
     waits_in_split,
     "Making this group splits a NCCL communicator, which waits for all of that one's ranks. Call "
     "new_group() or split_group() on every rank, members or not, in the same order and with the same ranks.",
     "fixed"},
    {"groups-created-differently/member-absent",
     {stalled, missing, deadlock, suspected_desync},
     kWaits + 24,
     making_group_on_record,
     "A member never came to make this group. Call new_group() for every group on every rank, members or "
     "not, in the same order and with the same ranks.",
     "fixed"},
    {"every-rank-receives-before-it-sends/queued",
     {stalled, deadlock},
     kWaits + 20,
     transfers_queued_behind_each_other,
     "On NCCL a rank's sends and receives run one after another, even as isend and irecv, so each rank's "
     "second call waits behind its first. Start them together with dist.batch_isend_irecv(), and wait "
     "afterwards.",
     "fixed"},
    {"every-rank-receives-before-it-sends/recv",
     {deadlock},
     kWaits + 10,
     all_in<Op::recv>,
     "Each rank waits to receive before it sends. Let one side send first (even ranks, say), or start both "
     "with dist.batch_isend_irecv() and wait afterwards.",
     "fixed fixed_by_taking_turns"},
    {"every-rank-receives-before-it-sends/send",
     {deadlock},
     kWaits + 10,
     all_in<Op::send>,
     "A send waits for its receiver, and here each rank sends first. Let one side receive first (odd ranks, "
     "say), or start both with dist.batch_isend_irecv() and wait afterwards.",
     "fixed fixed_by_taking_turns"},
    {"two-groups-used-in-different-orders/cycle",
     {deadlock},
     kWaits,
     same_calls_in_other_orders,
     "Each rank waits in a group that another has not reached. Make all ranks call on these groups in the "
     "same order; on NCCL, async_op=True is not enough.",
     "fixed"},
    {"two-groups-used-in-different-orders/likely",
     {deadlock},
     kNamesInSource + 99,
     each_blocked_in_its_group,
     "Each rank waits in a group that another has not reached. Probably they use the groups in different "
     "orders, though a skipped call looks the same. Make all ranks make the same calls on these groups, in "
     "the same order; on NCCL, async_op=True is not enough.",
     "fixed"},
    {"an-extra-or-skipped-call/cycle",
     {deadlock},
     kBlockAlone + 55,
     cycle_after_a_skip,
     "The waits began when {skipper} went on without a call that its peers made. Probably a condition "
     "skipped it: make the call on all ranks, even with nothing to add.",
     "fixed_for_all_ranks"},
    {"the-ranks-are-out-of-step/groups",
     {deadlock},
     kVerdictAlone + 10,
     cycle_across_groups,
     "Each rank waits in a group that another has not reached. Look for a call that one of them skipped, "
     "added or moved: all ranks must make the same calls on these groups, in the same order."},

    // Nobody is seen to be late.
    {"one-rank-is-busy-for-too-long/absent",
     {missing},
     kNamesInSource + 90,
     absent_without_history,
     "Find what {ranks} did instead, in the last lines printed there. The likely causes are long work such "
     "as saving or preparing data, a stuck data loader, and a branch that skips this call. A longer timeout "
     "helps only with long work."},
    {"the-ranks-are-out-of-step/unequal-ends",
     {stalled},
     kBlockAlone + 99,
     ends_unequal,
     "Probably this send and its recv disagree on the tensor, or one end skipped a transfer. The dumps have "
     "lost the earlier calls that would prove it, so compare the shape and dtype at both ends."},
    {"every-rank-receives-before-it-sends/likely",
     {stalled},
     kCallsAlone + 99,
     all_receive_on_record,
     "If each rank receives before it sends, none ever sends. Let one side send first, or start both with "
     "dist.batch_isend_irecv() and wait afterwards.",
     "fixed fixed_by_taking_turns"},
    {"the-cause-is-elsewhere/unnamed-calls",
     {stalled},
     kCallsAlone + 98,
     all_timed_out_in_unnamed_calls,
     "Every rank in this log was waiting. Calls that do not match, a stuck GPU and a dead link all look like "
     "this, and so does a rank on another host that never came. The dumps that the ranks wrote as they timed "
     "out tell these apart: look in ~/.cache/torch, or where TORCH_FR_DUMP_TEMP_FILE points."},
    {"the-ranks-cannot-reach-each-other/first-call",
     {stalled},
     kCallsAlone + 97,
     awaited_in_first_call,
     "This was the group's first call. Either a rank was still busy, as with loading or preparing data, or "
     "the GPUs cannot reach each other. {test_links}."},
    {"one-rank-is-busy-for-too-long/unknown-rank",
     {stalled, missing},
     kCallsAlone + 96,
     somebody_was_awaited,
     "The ranks that time out are the ones that waited. Find the rank that did not, and read its last lines: "
     "it may have been evaluating, saving or loading data, or have skipped the call. If every rank timed out "
     "here, suspect the network."},
    {"the-ranks-cannot-reach-each-other/port-down",
     {stalled, Verdict::infrastructure},
     kExactError + 3,
     a_port_went_down,
     "NCCL saw {ports} go down, and the log shows no progress after that. That is probably the cause, and "
     "then a longer timeout will not help. Check `ibstat`, the cable and the switch there."},
    {"the-ranks-cannot-reach-each-other/all-came",
     {stalled},
     kCallsAlone + 95,
     all_members_came,
     "Unless this transfer is very large, suspect the links between GPUs or hosts, which a longer timeout "
     "will not mend. {test_links}."},
};

}  // namespace

Match each_blocked_in_its_group(const FaultQuery& q) {
  const auto is_blocked = [&](const std::pair<const Wait*, int>& link) {
    return link.first->call != nullptr && link.first->call == &link.first->rank->calls.back();
  };
  const bool has_left_a_path =
      !q.fault.culprits().empty() && is_among(q.fault.blame, {Blame::left_habit, Blame::like_groups});
  return cycle_across_groups(q) && !has_left_a_path && std::ranges::all_of(q.fault.cycle, is_blocked);
}

std::span<const Rule> rules_for_hangs() {
  return kHangRules;
}

}  // namespace lockstep::diagnosis
