#include "diagnose/describe/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "diagnose/describe/timeouts.h"
#include "model/libraries.h"

namespace lockstep::diagnosis {
namespace {

std::string who(const RankSet& side) {
  return name_ranks(side.ranks);
}

std::string_view op_of(const RankSet& side) {
  return side.call != nullptr ? name_of(side.call->signature.op) : "a collective";
}

std::string numbered_op_of(const Job& job, const RankSet& side) {
  if (side.call == nullptr || !job.is_numbered(side.call->series)) return std::string(op_of(side));
  return fmt::format("{} (call {})", op_of(side), side.call->sequence);
}

std::string summarise_mismatch(const Job& job, const Fault& fault, const RankSet& first,
                               const RankSet& second) {
  // With no lines to show, the call's number and what it looks like are all there is to go by.
  if (!job.coverage().is_whole && (first.stack == 0 || second.stack == 0)) {
    return fmt::format("{}{} called {}, while {} called {}",
                       is_numbered(job, fault) ? fmt::format("at call {}, ", fault.sequence) : "", who(first),
                       action_of(job, fault, first), who(second), action_of(job, fault, second));
  }
  const std::string_view doing = accelerators_words(job.stack(first.call->stack));
  const std::string_view others_doing = accelerators_words(job.stack(second.call->stack));
  if (doing != others_doing && !doing.empty() && !others_doing.empty()) {
    return fmt::format("{} {} {} while {} {} {}", who(first), by_number(first.ranks, "is", "are"), doing,
                       who(second), by_number(second.ranks, "is", "are"), others_doing);
  }
  if (fault.difference == Difference::intent)
    return fmt::format("{} and {} are {}, but at different places in the data", who(first), who(second),
                       doing);
  const Signature& a = first.call->signature;
  const Signature& b = second.call->signature;
  std::string one = describe(a);
  std::string other = describe(b);
  if (fault.difference == Difference::op) {
    one = name_of(a.op);
    other = name_of(b.op);
  } else if (fault.difference == Difference::reduce_op) {
    one = fmt::format("{} with {}", name_of(a.op), name_of(a.reduce_op));
    other = fmt::format("it with {}", name_of(b.reduce_op));
  } else if (fault.difference == Difference::memory_order) {
    return fmt::format("{} called {} on a tensor that lies differently in memory than on {}", who(first),
                       name_of(a.op), who(second));
  } else if (one == other) {
    other = "it with other sizes for the parts";
  }
  return fmt::format("{} called {} while {} called {}", who(first), one, who(second), other);
}

std::string headline_of(const RankSet& failed) {
  return who(failed) + " " + describe_failure(failed, failed.ranks.size() > 1);
}

std::string summarise_failure(const Job& job, const Fault& fault) {
  const RankSet& side = fault.sides[0];
  const bool is_whole = job.coverage().is_whole;
  const bool is_everyone =
      is_whole && side.ranks.size() > 1 && std::ssize(side.ranks) == job.snapshot().job.world_size;
  std::string headline = is_everyone ? "every rank " + describe_failure(side, false) : headline_of(side);
  if (fault.verdict == Verdict::setup)
    return (step_of(side) ? "the job is not set up to run here: " : "the job never formed: ") + headline;
  if (fault.verdict == Verdict::suspected_desync) return "the ranks were probably out of step: " + headline;
  if (fault.verdict == Verdict::mismatch) return "the ranks did not agree: " + headline;
  if (side.exception != nullptr && side.exception->facts.is_nccl_warning &&
      side.exception->facts.kind == ErrorKind::own)
    return headline + ", and the log shows no progress after that";
  const ExitState& end = side.representative->exit_state;
  if (is_whole || side.exception != nullptr || !is_among(end.signal, {0, SIGABRT}) ||
      (end.kind == ExitState::Kind::killed && end.signal == 0))
    return headline;
  if (end.signal == SIGABRT)
    headline = who(side) + " aborted, as a rank also does that only timed out waiting";
  return headline + ", and the log does not say why";
}

std::string summarise_absence(const Job& job, const Fault& fault) {
  const RankSet& waiting = fault.sides[0];
  const RankSet& absent = fault.sides[1];
  if (fault.sign == Sign::absence_from_several_calls) {
    const bool is_one_op = fault.are_ops_alike && waiting.call->signature.op != Op::unknown;
    return fmt::format("{} each never came to {} in which other ranks waited", who(absent),
                       is_one_op ? fmt::format("the {}", op_of(waiting)) : "a call");
  }
  if (waiting.call != nullptr && waiting.call->sequence != fault.sequence)
    return fmt::format("{} never made call {}, and {} waited", who(absent), fault.sequence, who(waiting));
  const Rank& rank = *absent.representative;
  const std::string_view end = rank.exit_state.kind == ExitState::Kind::finished && !rank.left_at
                                   ? "had finished"
                                   : "had left the group";
  if (job.coverage().is_whole)
    return fmt::format("{} called {}, but {} {}", who(waiting), op_of(waiting), who(absent), end);
  return fmt::format("{} waited in {} for {}, which {}", who(waiting), numbered_op_of(job, waiting),
                     who(absent), absent.role == Role::gone ? end : "never got there");
}

std::string name_thread_that_may_call(const Job& job, const Fault& fault) {
  for (const auto& link : fault.cycle) {
    const Rank& rank = *link.first->rank;
    for (const Thread& thread : rank.threads) {
      if (!thread.daemon || thread.idle || thread.has_communicated || thread.stack == 0) continue;
      const std::string place = job.place(thread.stack);
      return fmt::format("thread \"{}\" of rank {}{}", thread.name, rank.rank,
                         place.empty() ? "" : ", at " + place + ",");
    }
  }
  return "another thread";
}

std::string summarise_cycle(const Job& job, const Fault& fault) {
  Ranks members;
  for (const auto& link : fault.cycle) members.push_back(link.first->rank->rank);
  return fmt::format("{} {}{}", name_ranks(sorted(members)),
                     job.coverage().is_final ? "waited for each other, and none could go on"
                                             : "wait for each other, and none can go on",
                     fault.sign == Sign::likely_cycle
                         ? fmt::format(" unless {} makes a call", name_thread_that_may_call(job, fault))
                         : "");
}

std::string describe_lateness(const Job& job, const RankSet& late) {
  const Ranks& ranks = late.ranks;
  if (late.role == Role::never_joined)
    return fmt::format(", which {} not called init_process_group", by_number(ranks, "has", "have"));
  if (late.role == Role::late_on_device)
    return fmt::format(", whose {} not reached that call", by_number(ranks, "GPU has", "GPUs have"));
  const Rank& rank = *late.representative;
  if (rank.exit_state.may_go_on)
    return fmt::format(", whose {} ended", by_number(ranks, "program has", "programs have"));
  if (job.place(late.stack).empty()) return "";
  const bool is_current = rank.threads_complete && !rank.threads.empty();
  return fmt::format(
      ", which {}{}",
      describe_activity(is_current ? rank.threads[0].activity : rank.activity, ranks.size() > 1),
      is_current ? at_place(job, late.stack) : "");
}

std::string summarise_stall(const Job& job, const Fault& fault) {
  const auto waiting = std::ranges::find(fault.sides, Role::waiting, &RankSet::role);
  std::string text = fmt::format("{} waited {} in {}", who(*waiting), name_duration(fault.waited),
                                 name_call(job, waiting->call));
  if (!fault.silent_hosts.empty() || waiting == fault.sides.begin()) return text;
  text += " for " + name_ranks(ranks_of({fault.sides.begin(), waiting}));
  return waiting == fault.sides.begin() + 1 ? text + describe_lateness(job, fault.sides[0]) : text;
}

std::string summarise_stale_dumps(const Fault& fault) {
  const RankSet& stuck = fault.sides[0];
  return fmt::format(
      "{} stopped first: {} unfinished calls that the other members had completed{}", who(stuck),
      by_number(stuck.ranks, "its dump lists as", "their dumps list as"),
      fault.sides.size() > 1 ? fmt::format("; and {} never came to a call", who(fault.sides[1])) : "");
}

std::string summarise_stacks(const Job& job, const Fault& fault) {
  const auto tell = [&](const RankSet& side) {
    return fmt::format("{} {} {}", who(side), by_number(side.ranks, "was", "were"),
                       action_of(job, fault, side));
  };
  return fault.sides.size() == 1 ? tell(fault.sides[0]) + ", and nothing shows progress after that"
                                 : tell(fault.sides[0]) + ", while " + tell(fault.sides.back());
}

std::string summarise_waits(const Job& job, const Fault& fault) {
  const auto say_where = [&](const RankSet& side) {
    return numbered_op_of(job, side) + (caller_from_other_line(job, side) ? "" : at_place(job, side.stack));
  };
  const std::string first =
      fmt::format("{} {} in {}", who(fault.sides[0]), fault.timed_out != nullptr ? "timed out" : "waited",
                  say_where(fault.sides[0]));
  if (fault.sign == Sign::unexplained_wait && are_ends_unequal(job, fault))
    return first + ", and the other end's first unfinished call has another size or dtype";
  if (fault.sign == Sign::unexplained_wait && !ports_behind(job, fault).empty())
    return first + ", after a network port had gone down";
  if (fault.sign == Sign::unexplained_wait)
    return first + (have_all_come(job, fault) ? ", though every member had made that call alike"
                                              : ", and nothing shows why");
  return fmt::format("{}, but {} in {}{}", first, who(fault.sides[1]), say_where(fault.sides[1]),
                     fault.verdict == Verdict::missing ? ", so some rank never made the earlier call" : "");
}

std::string summarise_timeout(const RankSet& side) {
  const ErrorCode code = side.exception != nullptr ? side.exception->facts.code : ErrorCode::other;
  // Words that are not torch's own are the best account of the wait.
  if (is_among(code, {ErrorCode::ras_counts_differ, ErrorCode::server_timeout, ErrorCode::foreign_timeout}))
    return "the job made no progress, and the log does not show why: " + headline_of(side);
  return who(side) + (code == ErrorCode::watchdog_stuck
                          ? " stopped responding, NCCL's watchdog included, and the log does not show why"
                          : " gave up on a call, and the log shows neither which nor why");
}

std::string summarise_backend_error(const Job& job, const Fault& fault) {
  std::string text = "the backend failed on " + who(fault.sides.back());
  if (!fault.silent_hosts.empty()) return text;
  return text + (std::ssize(job.ranks()) == job.snapshot().job.world_size
                     ? ", and no rank was out of step"
                     : ", and the cause may lie with a rank that Lockstep did not see");
}

std::string summarise_event(const Job& job, const Fault& fault, const JobEvent& event) {
  if (event.code == ErrorCode::lost_host)
    return event.host.empty() ? event.scheduler + " ended the job because one of its hosts failed"
                              : "the launcher lost host " + event.host;
  if (event.signal == SIGINT) {
    const std::string where =
        fault.sides.empty() ? "" : ", with " + who(fault.sides[0]) + at_place(job, fault.sides[0].stack);
    return fmt::format("the job was interrupted with Ctrl-C{}, and nothing shows whether it hung", where);
  }
  std::string what = fmt::format("the job was stopped by {} from outside", name_signal(event.signal));
  if (event.code == ErrorCode::time_limit) what = event.scheduler + " ended the job at its time limit";
  if (event.code == ErrorCode::preemption) what = event.scheduler + " pre-empted the job";
  if (event.code == ErrorCode::requeue) what = event.scheduler + " requeued the job";
  if (event.code == ErrorCode::removal || event.code == ErrorCode::cancellation)
    what = "the job was cancelled";
  return what + ", with no failure before";
}

std::string summarise_sign(const Job& job, const Fault& fault, const std::vector<const RankSet*>& shown) {
  if (fault.event != nullptr) return summarise_event(job, fault, *fault.event);
  const RankSet& first = fault.sides.front();
  const RankSet& last = fault.sides.back();
  switch (fault.sign) {
    case Sign::splits_differ:
      if (fault.difference != Difference::splits) break;
      return fmt::format("ranks {} and {} called all_to_all, and disagree on how much passes between them",
                         first.ranks[0], last.ranks[0]);
    case Sign::earlier_calls_differ:
      return fmt::format("{} made a different call than {} at some point before call {}", who(first),
                         who(fault.sides[1]), number(fault.sequence));
    case Sign::groups_misnumbered:
      return fmt::format("the {} new_group call of {} is for {}, while that of {} is for {}",
                         ordinal(first.call->group_number.value_or(0)), who(first),
                         name_ranks(sorted(first.call->group_members)), who(last),
                         name_ranks(sorted(last.call->group_members)));
    case Sign::failure:
      return summarise_failure(job, fault);
    case Sign::absence:
    case Sign::absence_from_several_calls:
      return summarise_absence(job, fault);
    case Sign::cycle:
    case Sign::likely_cycle:
      return summarise_cycle(job, fault);
    case Sign::late_ranks:
      return summarise_stall(job, fault);
    case Sign::stale_dumps:
      return summarise_stale_dumps(fault);
    case Sign::all_asleep:
      return fmt::format(
          "every rank has slept for {} and made no call{}", name_duration(fault.waited),
          fault.sides.size() == 1 && !job.place(first.stack).empty() ? "," + at_place(job, first.stack) : "");
    case Sign::stacks:
      return summarise_stacks(job, fault);
    case Sign::different_waits:
    case Sign::unexplained_wait:
      return summarise_waits(job, fault);
    case Sign::timeout:
      return summarise_timeout(first);
    case Sign::backend_error:
      return summarise_backend_error(job, fault);
    case Sign::broken_link:
      if (first.call == nullptr) return "a connection between ranks failed: " + headline_of(first);
      return fmt::format("NCCL reported a network or system error on {}, in {}, while every rank was alive",
                         who(first), name_call(job, first.call));
    case Sign::exit_barrier:
      return "one host's ranks had finished, and its torchrun gave up waiting for the other hosts";
    case Sign::lost_peer:
      return who(first) + " lost a peer that had died or left, and the log does not show which";
    case Sign::stopped:
      return "the job was stopped, and the log does not show why: " + headline_of(first);
    case Sign::calls_differ:
    case Sign::job_event:
      break;
  }
  return summarise_mismatch(job, fault, *shown[0], *shown[1]);
}

std::string describe_divergence(const Job& job, const Fault& fault) {
  const std::size_t first = fault.side_with_extra_calls.value_or(fault.sides[0].culprit ? 0 : 1);
  const RankSet& ahead = fault.sides[first];
  const RankSet& behind = fault.sides[1 - first];
  const std::string call =
      std::string(name_of(ahead.divergence->signature.op)) + at_place(job, ahead.divergence->stack);
  const std::string what = !fault.side_with_extra_calls
                               ? fmt::format("{} parted from {} with the {}", who(ahead), who(behind), call)
                           : behind.culprit ? fmt::format("{} skipped the {}", who(behind), call)
                                            : fmt::format("{} made an extra {}", who(ahead), call);
  return fmt::format("{}, and {} later ", what,
                     counted(static_cast<std::int64_t>(fault.sequence - ahead.divergence->sequence), "call"));
}

std::string describe_series(const Job& job, const Fault& fault, SeriesId series) {
  std::string text = describe_group(job.series(job.group_of(series)));
  if (const auto& channel = job.series(series).channel) {
    text += fmt::format(", message {} from rank {} to rank {}", number(fault.sequence), channel->sender,
                        channel->receiver);
    return channel->tag == 0 ? text : fmt::format("{} with tag {}", text, channel->tag);
  }
  return !is_numbered(job, fault) ? text : fmt::format("{}, call {}", text, number(fault.sequence));
}

void add_cycle(const Job& job, const Fault& fault, std::vector<std::string>& lines) {
  constexpr std::size_t kMostShown = 6;
  for (const auto& [wait, awaited] : std::span(fault.cycle).first(std::min(fault.cycle.size(), kMostShown))) {
    const bool is_queued = job.arrival(awaited, wait->series, wait->sequence) == Arrival::made;
    lines.push_back(fmt::format("rank {} {} in {} for rank {}{}", wait->rank->rank,
                                job.coverage().is_final ? "waited" : "waits", name_call(job, wait->call),
                                awaited, is_queued ? ", which has queued it behind its own wait" : ""));
  }
  if (fault.cycle.size() > kMostShown) {
    lines.push_back(fmt::format("and so on, through {} more ranks, back to rank {}",
                                fault.cycle.size() - kMostShown, fault.cycle[0].first->rank->rank));
  }
}

std::string name_groups(const Job& job, const std::vector<SeriesId>& groups) {
  const CallSeries& group = job.series(groups[0]);
  if (group.label.empty()) return "";
  if (groups.size() == 1) return fmt::format(" on group \"{}\"", group.label);
  const std::string count = counted(std::ssize(groups), "group");
  return group.label == group.name ? " on " + count : fmt::format(" on {} \"{}\"", count, group.label);
}

// From the effect to the cause.
void add_chain(const Job& job, const Chain& chain, std::vector<std::string>& lines) {
  constexpr std::size_t kMostShown = 8;
  std::int64_t untold = 0;
  for (std::size_t i = kMostShown; i < chain.links.size(); ++i) untold += std::ssize(chain.links[i].waiting);
  if (untold > 0) lines.push_back(counted(untold, "more rank") + " waited behind these");
  for (std::size_t i = std::min(chain.links.size(), kMostShown); i-- > 0;) {
    const ChainLink& link = chain.links[i];
    lines.push_back(fmt::format("{} waited in {}{} for {}", name_ranks(link.waiting), name_of(link.op),
                                name_groups(job, link.groups), name_ranks(link.awaited)));
  }
}

}  // namespace

bool is_numbered(const Job& job, const Fault& fault) {
  return fault.series && *fault.series != kNoSeries && fault.sequence != 0 &&
         !job.series(*fault.series).counts_splits && job.is_numbered(*fault.series);
}

bool diverged_earlier(const Fault& fault) {
  return fault.series && !fault.sides.empty() && fault.sides[0].divergence != nullptr &&
         fault.sides[0].divergence != fault.sides[0].call;
}

std::optional<StepReached> step_of(const RankSet& side) {
  if (side.representative == nullptr) return std::nullopt;
  const Call* call = side.divergence != nullptr ? side.divergence : side.call;
  const Training training = call != nullptr ? call->training : side.representative->training;
  if (training.steps == 0) return std::nullopt;
  return StepReached{std::uint64_t{training.steps} + (training.is_in_step ? 1 : 0), !training.is_in_step};
}

// A rank that has ended one step may be in the forward pass of the next, as its peers then show.
std::optional<StepReached> step_of(const std::vector<const RankSet*>& sides) {
  std::optional<StepReached> reached;
  for (const RankSet* side : sides) {
    const auto own = step_of(*side);
    if (!reached || (own && reached->is_over && !own->is_over && own->number == reached->number + 1))
      reached = own;
  }
  return reached;
}

std::string name_step(StepReached step) {
  return fmt::format("{} step {}", step.is_over ? "after" : "in", step.number);
}

std::string summary_of(const Job& job, const Fault& fault, const std::vector<const RankSet*>& sides) {
  std::string text = summarise_sign(job, fault, sides);
  if (diverged_earlier(fault)) text.insert(0, describe_divergence(job, fault));
  if (!fault.silent_hosts.empty()) {
    text.insert(0, fmt::format("{} {} went silent, and ", fault.silent_hosts.size() == 1 ? "host" : "hosts",
                               name_hosts(fault.silent_hosts)));
  }
  const auto step = step_of(sides);
  return step ? name_step(*step) + ", " + text : text;
}

std::vector<std::string> context_of(const Job& job, const Fault& fault) {
  std::vector<std::string> lines;
  if (fault.series && *fault.series != kNoSeries &&
      (is_numbered(job, fault) || job.series(*fault.series).timeout || job.coverage().is_whole))
    lines.push_back(describe_series(job, fault, *fault.series));
  add_cycle(job, fault, lines);
  add_chain(job, fault.chain, lines);
  return lines;
}

}  // namespace lockstep::diagnosis
