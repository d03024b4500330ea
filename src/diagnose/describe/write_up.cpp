#include "diagnose/describe/write_up.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

#include "diagnose/causes/retry.h"
#include "diagnose/describe/excerpts.h"
#include "diagnose/describe/notes.h"
#include "diagnose/describe/summary.h"
#include "diagnose/describe/why.h"
#include "model/libraries.h"

namespace lockstep::diagnosis {
namespace {

using Sides = std::vector<const RankSet*>;

constexpr std::size_t kMostParties = 3;
constexpr std::size_t kMostLanes = 24;

// Culprits first. With several sides to blame, the one that they all differ from must still be shown.
Sides in_order_of_showing(const Fault& fault) {
  Sides sides;
  for (const RankSet& side : fault.sides) sides.push_back(&side);
  const auto innocent =
      std::stable_partition(sides.begin(), sides.end(), [](const RankSet* side) { return side->culprit; });
  if (innocent != sides.end() && innocent - sides.begin() > 1)
    std::rotate(sides.begin() + 1, innocent, innocent + 1);
  return sides;
}

std::span<const RankSet* const> first_of(const Sides& sides, std::size_t most) {
  return std::span(sides).first(std::min(sides.size(), most));
}

// Where the ranks diverged long before the fault, that is what to show.
bool is_shown_at_divergence(const Fault& fault, const RankSet& side) {
  return diverged_earlier(fault) && side.divergence != nullptr && side.divergence != side.call;
}

StackId stack_shown(const Fault& fault, const RankSet& side) {
  return is_shown_at_divergence(fault, side) ? side.divergence->stack : side.stack;
}

Party party_of(const Job& job, const Fault& fault, const RankSet& side) {
  const std::size_t frames = fault.sides.size() == 1 ? 4 : side.culprit || fault.sides.size() == 2 ? 2 : 1;
  Party party{side.ranks, action_of(job, fault, side),
              excerpts_of(job, stack_shown(fault, side), side, frames), details_of(job, fault, side)};
  if (is_shown_at_divergence(fault, side)) {
    const std::string at = side.call != nullptr ? at_place(job, side.call->stack) : "";
    party.details.push_back(side.call == nullptr
                                ? "then " + party.action
                                : fmt::format("then, as call {}: {}{}", number(fault.sequence), party.action,
                                              at.empty() ? "" : "," + at));
    party.action = fmt::format("as call {}, {}", number(side.divergence->sequence),
                               describe_call(job, *side.divergence));
  }
  for (const Mark& mark : side.marks) {
    if (mark.error == nullptr) continue;
    party.details.push_back(
        fmt::format("{} had caught {}{}", name_ranks(mark.others),
                    mark.error->steps > 0 ? fmt::format("this after step {}: ", mark.error->steps) : "",
                    describe_exception(mark.error->exception)));
  }
  const std::int64_t unnamed =
      std::ranges::count(side.ranks, false, is_named) - (is_named(side.ranks[0]) ? 0 : 1);
  if (unnamed > 0) party.details.push_back(fmt::format("so did {} more, unnamed", with_commas(unnamed)));
  return party;
}

// By the steps that they had completed.
bool are_steps_apart(const Sides& sides) {
  std::set<std::uint64_t> steps;
  for (const RankSet* side : first_of(sides, kMostParties)) {
    if (const auto step = step_of(*side)) steps.insert(step->number - (step->is_over ? 0 : 1));
  }
  return steps.size() > 1;
}

void add_parties(const Job& job, const Fault& fault, const Sides& sides, Finding& finding) {
  const auto under = [](const Frame& frame) {
    return fmt::format("under {}() of {}, at {}", frame.function, library_of(frame.file), place_of(frame));
  };
  StackId previous = 0;
  for (const RankSet* side : first_of(sides, kMostParties)) {
    Party party = party_of(job, fault, *side);
    if (const auto step = step_of(*side); step && are_steps_apart(sides))
      party.action += ", " + name_step(*step);
    if (!finding.parties.empty() && !party.excerpts.empty() &&
        party.excerpts == finding.parties.back().excerpts) {
      party.excerpts.clear();
      party.action += ", on the same line";
      if (const auto frames =
              divergence_in_library(job.stack(previous), job.stack(stack_shown(fault, *side)))) {
        finding.parties.back().details.push_back(under(*frames->first));
        party.details.push_back(under(*frames->second));
      }
    }
    previous = stack_shown(fault, *side);
    finding.parties.push_back(std::move(party));
  }
  Ranks unshown;
  for (std::size_t i = kMostParties; i < sides.size(); ++i)
    std::ranges::copy(sides[i]->ranks, std::back_inserter(unshown));
  if (!unshown.empty()) finding.notes.push_back(name_ranks(sorted(unshown)) + " did something else again");
  // It would only repeat the headline and the evidence.
  if (!job.coverage().is_whole && !sides.empty() && finding.parties[0].excerpts.empty() &&
      finding.parties[0].details.empty() && fault.sides[0].call == nullptr && !is_out_of_step(fault.verdict))
    finding.parties.erase(finding.parties.begin());
}

void add_location(Finding& finding, const Frame& frame, const Ranks& ranks) {
  const auto same_line = [&](const Location& one) {
    return one.frame.line == frame.line && one.frame.file == frame.file;
  };
  if (const auto known = std::ranges::find_if(finding.locations, same_line);
      known != finding.locations.end()) {
    known->ranks.insert(known->ranks.end(), ranks.begin(), ranks.end());
    known->ranks = sorted(std::move(known->ranks));
  } else if (finding.locations.size() < Finding::kMostLocations) {
    finding.locations.push_back({frame, ranks});
  }
}

// Each side's own line first, then the blocks that explain them, the calls that finally failed, and callers.
void add_locations(const Job& job, const Fault& fault, const Sides& sides, Finding& finding) {
  const auto add_line = [&](StackId stack, const Ranks& ranks) {
    if (const auto frames = user_frames(job.stack(stack)); !frames.empty())
      add_location(finding, *frames[0], ranks);
  };
  const auto shown = first_of(sides, kMostParties);
  for (const RankSet* side : shown) add_line(stack_shown(fault, *side), side->ranks);
  for (const Stray& stray : std::span(fault.strays).first(std::min(fault.strays.size(), kMostParties))) {
    if (stray.call != nullptr)
      add_line((stray.is_about_usual() ? stray.usual : stray.call)->stack, {stray.rank->rank});
  }
  for (const RankSet* side : shown) {
    for (const Mark& mark : side->marks)
      add_location(finding, {mark.frame.file, mark.block.line, mark.frame.function}, side->ranks);
  }
  for (const RankSet* side : shown) {
    if (side->call != nullptr) add_line(side->call->stack, side->ranks);
  }
  for (const Party& party : finding.parties) {
    for (const Excerpt& excerpt : party.excerpts) {
      if (library_of(excerpt.frame.file).empty()) add_location(finding, excerpt.frame, party.ranks);
    }
  }
  if (const auto skipped = skipped_call_of(job, fault)) add_line(skipped->call.stack, skipped->ranks);
}

std::vector<Quote> quotes_for(const Job& job, const Fault& fault, const Sides& sides) {
  constexpr std::size_t kMostQuotes = 6;
  std::vector<Quote> quotes;
  const auto add = [&](std::span<const Quote> some, std::size_t most) {
    for (const Quote& quote : some.first(std::min(most, some.size()))) {
      const auto is_same_line = [&](const Quote& other) {
        return other.line == quote.line && other.file == quote.file;
      };
      if (quotes.size() < kMostQuotes && std::ranges::none_of(quotes, is_same_line)) quotes.push_back(quote);
    }
  };
  if (fault.event != nullptr) quotes.push_back(fault.event->quote);
  if (const auto ports = ports_behind(job, fault); !ports.empty()) quotes.push_back(ports[0].quote);
  for (const RankSet* side : sides) {
    if (side->representative != nullptr) add(side->representative->quotes, side == sides[0] ? 2 : 1);
  }
  for (const Rank& rank : job.ranks()) {
    if (quotes.empty()) add(rank.quotes, 1);
  }
  return quotes;
}

std::string describe_hosts(const Job& job, const Ranks& culprits, bool with_device = true) {
  constexpr std::size_t kMostNamed = 2;
  std::vector<std::string> parts;
  for (const int culprit : culprits) {
    const Rank* rank = job.rank(culprit);
    if (rank == nullptr || rank->host.empty() || parts.size() == kMostNamed) continue;
    const std::string device = with_device ? rank->device : "";
    const std::string pid = rank->pid == 0 ? "" : fmt::format(" pid {}", rank->pid);
    parts.push_back(
        fmt::format("rank {} is{} on {}{}{}", culprit, pid, rank->host, device.empty() ? "" : ", ", device));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::vector<std::string> hosts_of(const Job& job) {
  std::set<std::string> hosts;
  for (const Rank& rank : job.ranks()) hosts.insert(rank.host);
  for (const SilentHost& host : job.snapshot().silent_hosts) hosts.insert(host.name);
  for (const PortDown& port : job.snapshot().ports_down) hosts.insert(port.host);
  hosts.erase("");
  return {hosts.begin(), hosts.end()};
}

// People's first answer to any of these is to raise the timeout. For a stall, each rule has its own to give.
bool is_beyond_timeouts(const Fault& fault) {
  // A rank that never arrived, for no known reason, may only have been slow.
  if (fault.verdict == Verdict::missing) return fault.sides.back().role == Role::gone;
  if (fault.verdict == Verdict::rank_failed) return fault.sides.size() > 1;
  return !fault.is_warning && is_among(fault.verdict, {Verdict::mismatch, Verdict::deadlock});
}

void add_advice(const Job& job, const Fault& fault, Finding& finding) {
  const Advice advice = advise(job, fault);
  finding.cause = advice.rules[0]->cause();
  finding.rule = advice.rules[0]->id;
  finding.why = reasons_for(job, fault, advice);
  finding.advice = {advice.words + (is_beyond_timeouts(fault) ? " A longer timeout will not help." : "")};
  const bool is_whole_story =
      job.coverage().is_whole || (!finding.culprits.empty() && !finding.locations.empty() && has_dumps(job));
  if (!is_about_calls(fault.verdict) || is_whole_story) return;
  finding.advice.push_back(
      fmt::format("To see each rank's own line at the moment that they diverge, run the job again with "
                  "`lockstep run` before its command.{}",
                  has_dumps(job) ? ""
                                 : " If it left Flight Recorder dumps (TORCH_FR_BUFFER_SIZE=2000), give them "
                                   "to `lockstep explain` too."));
}

void drop_unnamed_ranks(Finding& finding) {
  const auto drop = [](Ranks& ranks) { std::erase_if(ranks, [](int rank) { return !is_named(rank); }); };
  drop(finding.culprits);
  for (Party& party : finding.parties) drop(party.ranks);
  for (Location& location : finding.locations) drop(location.ranks);
  for (Lane& lane : finding.lanes) drop(lane.ranks);
}

}  // namespace

Finding write_up(const Job& job, const Fault& fault) {
  const Sides sides = in_order_of_showing(fault);
  // A cycle is written up as the deadlock that it seems to be, but nothing proves that.
  Finding finding{.verdict = fault.sign == Sign::likely_cycle ? Verdict::stalled : fault.verdict,
                  .warning = fault.is_warning,
                  .summary = summary_of(job, fault, sides),
                  .culprits = fault.culprits(),
                  .context = context_of(job, fault),
                  .job = job.snapshot().job,
                  .hosts = hosts_of(job),
                  .evidence = quotes_for(job, fault, sides)};
  if (is_numbered(job, fault)) finding.sequence = fault.sequence;
  if (const auto step = step_of(sides)) finding.step = step->number;
  finding.notes = notes_on(job, fault);
  add_parties(job, fault, sides, finding);
  add_locations(job, fault, sides, finding);
  if (job.coverage().is_whole || has_dumps(job))
    finding.lanes = lanes_of(job, fault, first_of(sides, kMostLanes));
  drop_unnamed_ranks(finding);
  add_advice(job, fault, finding);
  judge_retry(job, fault, finding);
  finding.culprit_hosts = describe_hosts(job, finding.culprits);
  return finding;
}

// A rank tells of its device when it is asked for its stacks, which a job that goes on is not.
Finding finding_about(const Job& job, const Fault& fault) {
  return {.verdict = fault.verdict,
          .warning = fault.is_warning,
          .culprits = fault.culprits(),
          .job = job.snapshot().job,
          .culprit_hosts = describe_hosts(job, fault.culprits(), false),
          .hosts = hosts_of(job)};
}

Finding write_up_no_failure(const Job& job) {
  Finding finding{.summary = "the log shows no sign of a failure",
                  .notes = job.snapshot().caveats,
                  .retry_reason = "no failure was found",
                  .job = job.snapshot().job};
  const bool has_calls =
      std::ranges::any_of(job.ranks(), [](const Rank& rank) { return !rank.calls.empty(); });
  if (!has_dumps(job)) {
    finding.advice.emplace_back(
        "Give it the job's stderr, if that went to another file. A job that still hangs prints nothing until "
        "its timeout, and some mismatches only give wrong values; `lockstep run` catches both.");
  } else if (has_calls) {
    finding.summary = "the calls in these dumps agree, and none was left waiting";
    finding.notes.emplace_back(
        "dumps hold no roots, reduce ops or memory layouts; `lockstep run` checks those too");
    if (const Ranks unseen = job.unseen_ranks(); !unseen.empty())
      finding.notes.push_back(
          fmt::format("there is no dump from {}; a rank that is killed leaves none", name_ranks(unseen)));
  } else if (std::ranges::all_of(job.ranks(), &Rank::forgot_series)) {
    finding.summary = "these dumps hold only unfinished calls, and there are none";
    if (std::ssize(job.ranks()) < job.snapshot().job.world_size)
      finding.notes.emplace_back("some ranks have no dump; a rank that is killed leaves none");
  } else {
    finding.summary = "these dumps hold no calls, so they show nothing";
    finding.advice.emplace_back(
        "Set TORCH_FR_BUFFER_SIZE=2000 (TORCH_NCCL_TRACE_BUFFER_SIZE before torch 2.7) and run again.");
  }
  return finding;
}

std::string name_stall(const Job& job, const Fault& fault) {
  if (fault.sign == Sign::all_asleep) {
    const std::vector<Call>& calls = job.ranks()[0].calls;
    const std::string at = calls.empty() ? "" : at_place(job, calls.back().stack);
    return at.empty() ? "a pause" : "a pause after the call" + at;
  }
  const auto waiting = std::ranges::find_if(fault.sides, [](const RankSet& side) {
    return is_among(side.role, {Role::waiting, Role::called});
  });
  return name_call(job, waiting->call) + at_place(job, waiting->stack);
}

}  // namespace lockstep::diagnosis
