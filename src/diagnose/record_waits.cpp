// Finds why the ranks of a dead job waited, where none had failed by itself.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "diagnose/ended.h"
#include "diagnose/record.h"
#include "diagnose/sides.h"

namespace lockstep::diagnosis {
namespace {

using CallName = std::pair<StreamId, std::uint64_t>;

bool are_of_one_batch(const Call& a, const Call& b) {
  return a.awaited && b.awaited && a.awaited->position == b.awaited->position;
}

// A dump shows only that a whole batch of sends and receives is unfinished. Where a ring has wrapped, one
// that had finished also seems to lack its peer, so among several such peers none can be told to be absent.
std::pair<const Call*, bool> what_holds_up_batch(const Job& job, const Rank& rank, const Call& first) {
  const Call* likeliest = &first;
  std::set<int> lacking;
  const auto likelihood = [&](const Call& call) {
    return std::pair(job.lacks_a_member(call.stream, call.sequence), call.signature.op == Op::recv);
  };
  for (const Call& call : rank.calls) {
    if (!are_of_one_batch(call, first)) continue;
    if (likelihood(call).first) lacking.insert(call.signature.root);
    if (likelihood(call) > likelihood(*likeliest)) likeliest = &call;
  }
  return {likeliest, lacking.size() < 2 || !rank.forgot_streams};
}

class LastWaits {
 public:
  explicit LastWaits(const Job& job) : job_(job) {
    for (const Rank& rank : job.ranks()) {
      if (const Call* first = first_unanswered_call(job, rank)) {
        const auto [call, is_clear] = what_holds_up_batch(job, rank, *first);
        calls_[rank.rank] = call;
        if (is_clear) waiters_[{call->stream, call->sequence}].push_back(rank.rank);
      }
    }
    for (const auto& entry : waiters_) {
      const auto [stream, sequence] = entry.first;
      for (const int member : job.stream(stream).members) {
        const Arrival arrival = job.arrival(member, stream, sequence);
        if (arrival == Arrival::not_yet || arrival == Arrival::never ||
            has_queued_behind_another(member, entry.first))
          absent_[entry.first].push_back(member);
      }
    }
  }

  std::optional<Fault> missing() const;
  std::optional<Fault> deadlock() const;
  /// The ranks in their calls: those in the earliest first, then the larger sides.
  std::vector<Side> sides() const;

 private:
  Side side_of(int rank) const { return side_of_call(job_, *job_.rank(rank), calls_.at(rank)); }
  Fault missing_from(CallName name, const Ranks& absent) const;

  // On NCCL a call does not start until those that were enqueued before it have ended.
  bool has_queued_behind_another(int member, CallName name) const {
    const auto first = calls_.find(member);
    if (first == calls_.end() || first->second->stream == name.first || !job_.stream(name.first).queued)
      return false;
    const Call* call = find_call(*job_.rank(member), name.first, name.second);
    if (call != nullptr) return call->state == CallState::failed && !are_of_one_batch(*call, *first->second);
    // Had it begun this call too, its watchdog would have said so.
    return !job_.rank(member)->progress.contains(name.first) && !job_.stream(name.first).name.empty() &&
           !job_.stream(first->second->stream).name.empty();
  }

  const Job& job_;
  std::map<int, const Call*> calls_;
  std::map<CallName, Ranks> waiters_, absent_;
};

bool has_finished(const Rank& rank) {
  return rank.fate.kind == Fate::Kind::finished && rank.fate.status == 0;
}

std::string name_recorded_call(const Job& job, const Call& call) {
  const bool is_numbered = job.stream(call.stream).numbering == Stream::Numbering::known;
  return fmt::format("{}{}", name_of(call.signature.op),
                     is_numbered ? fmt::format(" (call {})", call.sequence) : "");
}

Fault LastWaits::missing_from(CallName name, const Ranks& absent) const {
  const auto [stream, sequence] = name;
  Fault fault{.verdict = Verdict::missing, .stream = stream, .sequence = sequence};
  const auto knowledge = [&](int rank) {
    return std::pair(calls_.at(rank)->stack != 0, calls_.at(rank)->signature.op != Op::unknown);
  };
  Side waiting = side_of(*std::ranges::max_element(waiters_.at(name), {}, knowledge));
  waiting.ranks = waiters_.at(name);
  for (const int member : job_.stream(stream).members) {
    if (job_.arrival(member, stream, sequence) == Arrival::made) waiting.ranks.push_back(member);
  }
  waiting.ranks = sorted(std::move(waiting.ranks));

  const Rank& first = *job_.rank(absent.front());
  Side gone{.ranks = absent,
            .speaker = &first,
            .action = has_finished(first) ? "finished" : "never made this call"};
  const auto progress = first.progress.find(stream);
  const std::uint64_t calls = progress == first.progress.end() ? 0 : progress->second.calls;
  if (calls > 0) {
    gone.action = fmt::format("{} after call {}", has_finished(first) ? "finished" : "made no call",
                              with_commas(static_cast<std::int64_t>(calls)));
    if (const Call* last = find_call(first, stream, calls); last != nullptr && last->stack != 0) {
      gone.stack = last->stack;
      gone.action += ", which was made here";
    }
  }
  fault.summary = fmt::format("{} waited in {} for {}, which {}", name_ranks(waiting.ranks),
                              name_recorded_call(job_, *waiting.call), name_ranks(absent),
                              has_finished(first) ? "had finished" : "never got there");
  // The CPU runs ahead, so the call that timed out may lie far beyond the first that went unanswered.
  if (calls > 0 && calls + 1 < sequence && first.calls.empty()) {
    fault.sequence = calls + 1;
    fault.summary = fmt::format("{} never made call {}, and {} waited", name_ranks(absent), fault.sequence,
                                name_ranks(waiting.ranks));
    waiting.action = fmt::format("made it; rank {} timed out at call {}, {}", waiting.speaker->rank,
                                 with_commas(static_cast<std::int64_t>(sequence)), waiting.action);
  }
  if (!first.calls.empty() && first.fate.kind == Fate::Kind::running) {
    fault.notes.push_back(fmt::format("nothing here shows whether {} had finished, had failed or {} stuck",
                                      name_ranks(absent), by_number(absent, "was", "were")));
  }
  fault.sides = {std::move(waiting), std::move(gone)};
  return fault;
}

std::optional<Fault> LastWaits::missing() const {
  // A rank that waits elsewhere is absent through no fault of its own.
  for (const auto& [name, members] : absent_) {
    Ranks absent;
    std::ranges::copy_if(members, std::back_inserter(absent),
                         [&](int member) { return !calls_.contains(member); });
    if (!absent.empty()) return missing_from(name, sorted(std::move(absent)));
  }
  Ranks finished;
  for (const Rank& rank : job_.ranks()) {
    if (has_finished(rank) && rank.progress.empty()) finished.push_back(rank.rank);
  }
  if (finished.empty() || waiters_.empty()) return std::nullopt;
  return missing_from(waiters_.begin()->first, finished);
}

std::optional<Fault> LastWaits::deadlock() const {
  const auto awaited_by = [&](int rank) -> std::optional<int> {
    const auto absent = absent_.find({calls_.at(rank)->stream, calls_.at(rank)->sequence});
    return absent == absent_.end() ? std::nullopt : std::optional(absent->second.front());
  };
  std::set<int> tried;
  for (const auto& entry : calls_) {
    Ranks path;
    std::optional<int> next = entry.first;
    for (; next && tried.insert(*next).second; next = awaited_by(*next)) path.push_back(*next);
    path.erase(path.begin(), next ? std::ranges::find(path, *next) : path.end());
    if (path.empty()) continue;

    constexpr std::size_t kMostLinksShown = 6;
    Fault fault{.verdict = Verdict::deadlock};
    std::vector<Side> sides;
    for (const int rank : path) {
      const Call& call = *calls_.at(rank);
      sides.push_back(side_of(rank));
      const std::string& group = job_.stream(job_.group_of(call.stream)).label;
      if (fault.context.size() < kMostLinksShown) {
        fault.context.push_back(fmt::format(
            "rank {} waited in {}{} for rank {}", rank, name_of(call.signature.op),
            group.empty() ? "" : fmt::format(" on group \"{}\"", group), awaited_by(rank).value_or(rank)));
      }
    }
    fault.sides = folded(std::move(sides));
    fault.summary = fmt::format("{} waited for each other, and none could go on", name_ranks(sorted(path)));
    return fault;
  }
  return std::nullopt;
}

std::vector<Side> LastWaits::sides() const {
  std::map<std::tuple<CallName, Op, std::string>, Side> by_place;
  for (const auto& [rank, call] : calls_) {
    const bool is_numbered = job_.stream(call->stream).numbering != Stream::Numbering::unknown;
    const auto [entry, is_new] = by_place.try_emplace(
        {{is_point_to_point(call->signature.op) ? kNoStream : call->stream, call->sequence},
         is_numbered ? Op::unknown : call->signature.op,
         is_numbered ? "" : job_.place(call->stack)});
    Ranks ranks = std::move(entry->second.ranks);
    ranks.push_back(rank);
    // A status line alone gives a call no kind.
    if (is_new || entry->second.call->signature.op == Op::unknown ||
        (entry->second.stack == 0 && call->stack != 0))
      entry->second = side_of(rank);
    entry->second.ranks = std::move(ranks);
  }
  std::vector<Side> sides;
  std::map<StreamId, std::size_t> waiting_on;
  for (auto& entry : by_place) {
    waiting_on[entry.second.call->stream] += entry.second.ranks.size();
    sides.push_back(std::move(entry.second));
  }
  std::ranges::stable_sort(sides, {}, [&](const Side& side) {
    const Call& call = *side.call;
    const bool is_numbered = job_.stream(call.stream).numbering == Stream::Numbering::known;
    return std::tuple(!is_numbered, SIZE_MAX - waiting_on[call.stream], call.stream, call.sequence,
                      SIZE_MAX - side.ranks.size());
  });
  return sides;
}

// Whether ranks that should be in one call were in two.
bool are_apart(const Job& job, const Side& first, const Side& second) {
  constexpr std::uint64_t kFurthestInOneGroup = 64;
  const Call& a = *first.call;
  const Call& b = *second.call;
  if (a.stream != b.stream || is_point_to_point(a.signature.op) || is_point_to_point(b.signature.op))
    return false;
  const Stream& stream = job.stream(a.stream);
  if (stream.numbering == Stream::Numbering::known) {
    const bool is_whole_job = stream.has_all_members && unseen_ranks(job).empty();
    return !stream.name.empty() || is_whole_job || b.sequence - a.sequence <= kFurthestInOneGroup;
  }
  return (a.stack == 0) == (b.stack == 0);
}

Fault unexplained_wait(const Job& job, std::vector<Side> sides, bool has_timed_out) {
  const Call& call = *sides[0].call;
  Fault fault{.verdict = Verdict::stalled, .stream = call.stream, .sequence = call.sequence};
  const auto say_where = [&](const Side& side) {
    const std::string place = job.place(side.stack);
    return name_recorded_call(job, *side.call) + (place.empty() ? "" : " at " + place);
  };
  fault.summary = fmt::format("{} {} in {}", name_ranks(sides[0].ranks),
                              has_timed_out ? "timed out" : "waited", say_where(sides[0]));
  if (sides.size() > 1 && are_apart(job, sides[0], sides[1])) {
    fault.summary += fmt::format(", but {} in {}", name_ranks(sides[1].ranks), say_where(sides[1]));
    // A root may go on without its receivers. From any other call, nobody gets out until all are in.
    const Op op = call.signature.op;
    const bool has_root = op == Op::broadcast || op == Op::scatter || op == Op::reduce || op == Op::gather;
    const bool is_one_unseen = has_root && !unseen_ranks(job).empty();
    fault.verdict = is_one_unseen ? Verdict::missing : Verdict::suspected_desync;
    if (is_one_unseen) fault.summary += ", so some rank never made the earlier call";
    if (!is_one_unseen && job.stream(call.stream).numbering == Stream::Numbering::known)
      fault.notes.emplace_back("a link that fails in the middle of a call can leave ranks apart too");
  } else {
    fault.sides = sides;
    fault.summary += have_all_come(job, fault) ? ", though every member had made that call alike"
                                               : ", and nothing shows why";
  }
  for (Side& side : sides) {
    const bool is_numbered = job.stream(side.call->stream).numbering == Stream::Numbering::known;
    if (is_numbered && side.call->sequence != call.sequence)
      side.action += fmt::format(" (call {})", with_commas(static_cast<std::int64_t>(side.call->sequence)));
    const std::string& group = job.stream(side.call->stream).label;
    if (!is_numbered && !group.empty()) side.action += fmt::format(" on group \"{}\"", group);
  }
  fault.sides = std::move(sides);
  return fault;
}

// All that is known is these ranks' errors.
Fault fault_of_errors(const Job& job, const std::vector<Ended>& reported, Verdict verdict,
                      std::string_view lead) {
  Fault fault{.verdict = verdict};
  Ranks others;
  Side& side = fault.sides.emplace_back(side_of_first(job, reported, others));
  side.culprit = false;
  fault.summary = fmt::format("{}: {}", lead, headline_of(side, name_ranks(side.ranks)));
  return fault;
}

bool gives_reason(const Ended& told) {
  return contains(told.ending.exception->message, "DUE TO") ||
         contains(told.ending.exception->message, "job killed");
}

Fault interruption(const Job& job, std::vector<Ended> told) {
  std::stable_partition(told.begin(), told.end(), gives_reason);
  const Exception& word = *told.front().ending.exception;
  Fault fault = fault_of_errors(job, told, Verdict::infrastructure, "the job was stopped from outside");
  if (word.type.empty()) {
    fault.summary = "the job was stopped by a signal from outside, with no failure before";
    fault.sides[0].ranks = {told.front().rank->rank};  // These are a launcher's lines, and no ranks.
  }
  if (contains(word.message, "CANCELLED")) fault.summary = "the job was cancelled, with no failure before";
  if (contains(word.message, "TIME LIMIT"))
    fault.summary = "SLURM ended the job at its time limit, with no failure before";
  if (contains(word.message, "job killed: walltime") || contains(word.message, "TERM_RUNLIMIT"))
    fault.summary = "the scheduler ended the job at its time limit, with no failure before";
  if (contains(word.message, "TERM_PREEMPT"))
    fault.summary = "LSF pre-empted the job, with no failure before";
  if (contains(word.message, "REQUEUE")) fault.summary = "SLURM requeued the job, with no failure before";
  if (contains(word.message, "PREEMPTION"))
    fault.summary = "SLURM pre-empted the job, with no failure before";
  if (word.type == "KeyboardInterrupt" || contains(word.message, "got signal: 2") ||
      contains(word.message, "SIGINT") || contains(word.message, "Received 2 ")) {
    fault.verdict = Verdict::stalled;
    fault.summary = "the job was interrupted with Ctrl-C, and nothing shows whether it hung";
  }
  return fault;
}

}  // namespace

std::optional<Fault> find_wait_on_record(const Job& job) {
  std::map<ErrorKind, std::vector<Ended>> reported;
  std::optional<ErrorKind> first;
  std::vector<Ended> stopped;
  for (const Ended& one : ended_ranks(job)) {
    if (one.ending.exception == nullptr) {
      if (one.ending.kind == Ending::Kind::interrupted) stopped.push_back(one);
      continue;
    }
    const ErrorKind kind = kind_of(job, *one.ending.exception);
    reported[kind].push_back(one);
    // A link's failure is the cause only before any timeout, and a lost peer says nothing of the order.
    if (!first && kind != ErrorKind::peer_left && kind != ErrorKind::echo) first = kind;
  }
  const LastWaits waits(job);
  if (first == ErrorKind::network) {
    Fault fault =
        fault_of_errors(job, reported[*first], Verdict::infrastructure, "a connection between ranks failed");
    fault.notes.emplace_back(
        "a rank that dies breaks its connections too; this record shows none that did. So does one that "
        "finishes first: if the work was done, end the script with barrier() and destroy_process_group()");
    return fault;
  }
  if (first == ErrorKind::timeout && is_at_exit_barrier(job, *reported[*first].front().ending.exception)) {
    Fault fault = fault_of_errors(job, reported[*first], Verdict::stalled, "");
    fault.summary = "one host's ranks had finished, and its torchrun gave up waiting for the other hosts";
    return fault;
  }
  if (auto fault = waits.missing()) return fault;
  if (auto fault = waits.deadlock()) return fault;

  const bool has_timed_out = reported.contains(ErrorKind::timeout);
  const bool lost_peer = reported.contains(ErrorKind::peer_left) && !has_timed_out;
  // A launcher cancels the rest of a job when part of it has failed.
  if (first == ErrorKind::interruption &&
      !(lost_peer && std::ranges::none_of(reported[*first], gives_reason)))
    return interruption(job, reported[*first]);
  if (lost_peer) {
    Fault fault = fault_of_errors(job, reported[ErrorKind::peer_left], Verdict::rank_failed, "");
    fault.summary = fmt::format("{} lost a peer that had died or left, and the log does not show which",
                                name_ranks(fault.sides[0].ranks));
    return fault;
  }
  if (std::vector<Side> sides = waits.sides(); !sides.empty())
    return unexplained_wait(job, std::move(sides), has_timed_out);
  for (const ErrorKind kind : {ErrorKind::timeout, ErrorKind::echo}) {
    if (!reported.contains(kind)) continue;
    Fault fault = fault_of_errors(job, reported[kind], Verdict::stalled, "");
    Side& side = fault.sides[0];
    const std::string& words = side.exception->message;
    const bool is_watchdog = contains(words, "watchdog got stuck") || contains(words, "Heartbeat monitor");
    side.action = is_watchdog ? "stopped responding, NCCL's watchdog included" : "gave up on a call";
    fault.summary = fmt::format("{} {}, and the log {}", name_ranks(side.ranks), side.action,
                                is_watchdog ? "does not show why" : "shows neither which nor why");
    return fault;
  }
  if (stopped.empty()) return std::nullopt;
  return fault_of_errors(job, stopped, Verdict::rank_failed,
                         "the job was stopped, and the log does not show why");
}

}  // namespace lockstep::diagnosis
