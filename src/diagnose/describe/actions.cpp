#include "diagnose/describe/actions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "diagnose/job/purpose.h"
#include "model/libraries.h"
#include "model/tensor_values.h"

namespace lockstep::diagnosis {
namespace {

using namespace std::chrono_literals;

std::string_view name_activity(Activity activity) {
  switch (activity) {
    case Activity::computing:
      return "computing";
    case Activity::sleeping:
      return "sleeping";
    case Activity::reading:
      return "reading or writing";
    case Activity::stopped:
      return "stopped by a signal";
    case Activity::debugged:
      return "stopped in a debugger";
    case Activity::dead:
      return "dead";
    case Activity::unknown:
      break;
  }
  return "alive";
}

std::string describe_data_workers(const Rank& rank) {
  std::map<Activity, int> counts;
  for (const Activity worker : rank.data_workers) ++counts[worker];
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [activity, count] : counts)
    parts.push_back(fmt::format("{} {}", count, name_activity(activity)));
  return fmt::format("data workers of rank {}: {}", rank.rank, listed(parts));
}

std::string describe_shape(const Signature& signature) {
  const std::size_t shown = std::min<std::size_t>(signature.dimensions, signature.shape.size());
  return fmt::format("[{}{}]", fmt::join(signature.shape.begin(), signature.shape.begin() + shown, ", "),
                     shown < signature.dimensions ? ", ..." : "");
}

// What sets the call apart from the other sides', where its description leaves that out.
std::string telling_detail(const Job& job, const Fault& fault, const RankSet& side) {
  const Call& own = *side.call;
  const Signature& signature = own.signature;
  const auto has_this_shape = [&](int rank) {
    const Call* call = find_call(*job.rank(rank), own.series, own.sequence);
    return call == nullptr || call->signature.shape == signature.shape;
  };
  if (is_among(fault.sign, {Sign::different_waits, Sign::unexplained_wait})) {
    const std::string& group = job.series(own.series).label;
    if (!job.is_numbered(own.series)) return group.empty() ? "" : fmt::format(" on group \"{}\"", group);
    return own.sequence == fault.sequence ? "" : fmt::format(" (call {})", number(own.sequence));
  }
  if (fault.sign == Sign::splits_differ) return "";
  if (fault.difference == Difference::count && signature.dimensions > 1 &&
      std::ranges::all_of(side.ranks, has_this_shape))
    return ", shape " + describe_shape(signature);
  if (fault.difference == Difference::memory_order)
    return fmt::format(
        ", shape {}, {}", describe_shape(signature),
        signature.memory_order == 0 ? "row by row in memory" : "transposed or permuted in memory");
  return fault.difference == Difference::reduce_op && signature.reduce_op == ReduceOp::sum
             ? ", with the default op, SUM"
             : "";
}

std::string describe_own_call(const Job& job, const Fault& fault, const RankSet& side) {
  if (side.call == nullptr) return "a call that is no longer recorded";
  if (side.peers_differ) {
    Signature anonymous = side.call->signature;
    anonymous.root = kNoRoot;
    return describe(anonymous);
  }
  std::string call = describe_call(job, *side.call) + telling_detail(job, fault, side);
  if (fault.sign != Sign::absence || side.call->sequence == fault.sequence) return call;
  return fmt::format("made it; rank {} timed out at call {}, {}", side.representative->rank,
                     number(side.call->sequence), call);
}

std::string describe_absence(const Job& job, const Fault& fault, const RankSet& side) {
  const Rank& rank = *side.representative;
  if (fault.sign != Sign::absence && side.role == Role::absent)
    return "had no call under way, and never came to one in which others waited";
  if (side.role == Role::absent && side.earlier_call == nullptr && side.stack != 0)
    return "never made this call, and was here";
  const auto group = fault.series ? rank.progress.find(job.group_of(*fault.series)) : rank.progress.end();
  const bool has_destroyed = rank.left_at || (group != rank.progress.end() && group->second.closed_at);
  const std::string end = side.role == Role::absent ? "made no call"
                          : has_destroyed           ? "destroyed the group"
                                                    : describe_exit_state(rank, false);
  if (side.calls > 0)
    return fmt::format("{} after call {}{}", end, number(side.calls),
                       side.earlier_call != nullptr ? ", which was made here" : "");
  if (side.role == Role::absent) return "never made this call";
  return job.coverage().is_whole ? end + " without any such call" : end;
}

std::string describe_sample(const Job& job, const RankSet& side) {
  const Frame& innermost = job.stack(side.stack).back();
  if (side.call != nullptr)
    return fmt::format("in {}{}", name_of(side.call->signature.op), at_place(job, side.stack));
  return job.place(side.stack) == place_of(innermost)
             ? "at " + place_of(innermost)
             : fmt::format("in {}(){}", innermost.function, at_place(job, side.stack));
}

std::string describe_exchange(const Job& job, const Fault& fault, const RankSet& side) {
  const int peer = fault.sides[&side == fault.sides.data() ? 1 : 0].ranks[0];
  const Ranks& members = job.series(side.call->series).members;
  const auto index = static_cast<std::size_t>(std::ranges::find(members, peer) - members.begin());
  const Transfer transfer = transfer_of(side.call->sends, side.call->receives, index);
  return fmt::format("sends {} to rank {}, and expects {} from it", counted(transfer.sends, "element"), peer,
                     with_commas(transfer.receives));
}

// The line that users see in py-spy, or in the traceback. Empty if it is the call's own.
std::string place_of_cpu(const Job& job, const RankSet& side) {
  const Thread* thread = main_thread(*side.representative);
  if (side.call == nullptr || side.call->on_device == OnDevice::unknown || thread == nullptr ||
      !side.representative->threads_complete || thread->still_for < 200ms ||
      job.place(thread->stack) == job.place(side.stack))
    return "";
  return job.place(thread->stack);
}

}  // namespace

std::string number(std::uint64_t count) {
  return with_commas(static_cast<std::int64_t>(count));
}

std::string name_signal(int signal) {
  static const std::map<int, std::string_view> kNames = {
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"},
      {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"},
      {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"}};
  if (signal == 0) return "a signal";
  const auto found = kNames.find(signal);
  return found == kNames.end() ? fmt::format("signal {}", signal) : std::string(found->second);
}

std::string name_hosts(const std::vector<const SilentHost*>& hosts) {
  constexpr std::size_t kMostNamed = 3;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min(hosts.size(), kMostNamed); ++i) names.push_back(hosts[i]->name);
  if (hosts.size() > kMostNamed) names.push_back(fmt::format("{} more", hosts.size() - kMostNamed));
  return listed(names);
}

std::string at_place(const Job& job, StackId stack) {
  const std::string place = job.place(stack);
  return place.empty() ? "" : " at " + place;
}

std::string name_call(const Job& job, const Call* call) {
  if (call == nullptr) return "a call";
  if (call->sequence == 0 && call->group_number == 0U) return "init_process_group";
  std::string op(name_of(call->signature.op));
  if (call->sequence == 0) return op;
  const std::string& label = job.series(job.group_of(call->series)).label;
  return label.empty() || label == "default" ? op : fmt::format("{} on group \"{}\"", op, label);
}

std::string describe_call(const Job& job, const Call& call) {
  if (makes_group(call.signature.op)) {
    if (call.group_number == 0U) return "init_process_group";
    const std::string op(name_of(call.signature.op));
    return call.group_members.empty() ? op : op + " of " + name_ranks(sorted(call.group_members));
  }
  std::string purpose(call.replayed ? "replayed by a CUDA graph"
                                    : purpose_of(job.stack(call.stack), call).words);
  if (const Frame* captured = call.replayed ? captured_frame(job.stack(call.stack)) : nullptr)
    purpose += " that captured it at " + place_of(*captured);
  return purpose.empty() ? describe(call.signature)
                         : fmt::format("{}, {}", describe(call.signature), purpose);
}

std::string describe_exception(const Exception& exception) {
  constexpr std::size_t kLongest = 200;
  // Now, so that the words after a long tensor are not cut off with it.
  const std::string blanked = without_tensor_values(exception.message);
  std::string_view message = blanked;
  message.remove_prefix(std::min(message.find_first_not_of(" \n"), message.size()));
  message = message.substr(0, message.find('\n'));
  if (message.empty()) return exception.type;
  // Gloo begins with the path of its own source.
  if (message.starts_with('[') && contains(message.substr(0, message.find("] ")), "/gloo/") &&
      contains(message, "] "))
    message.remove_prefix(message.find("] ") + 2);
  const std::string type = exception.type.empty() ? "" : exception.type + ": ";
  if (message.size() <= kLongest) return fmt::format("{}{}", type, message);
  std::size_t cut = kLongest;
  while (cut > 0 && (static_cast<unsigned char>(message[cut]) & 0xc0U) == 0x80U) --cut;
  return fmt::format("{}{}...", type, message.substr(0, cut));
}

std::string describe_raising(const Exception& exception) {
  return exception.type.empty() ? fmt::format("reported \"{}\"", describe_exception(exception))
                                : "raised " + describe_exception(exception);
}

std::string describe_exit_state(const Rank& rank, bool several) {
  const ExitState& exit_state = rank.exit_state;
  switch (exit_state.kind) {
    case ExitState::Kind::raised:
      if (exit_state.exception) return describe_raising(*exit_state.exception);
      if (!rank.backend_failure) return "raised an exception";
      return rank.backend_failure->kind == BackendFailure::Kind::timeout ? "timed out in a call"
                                                                         : "got an error from the backend";
    case ExitState::Kind::killed:
      return fmt::format(
          "{} killed {}", several ? "were" : "was",
          exit_state.out_of_memory ? "for lack of memory" : "by " + name_signal(exit_state.signal));
    case ExitState::Kind::finished:
      if (exit_state.status != 0) return fmt::format("exited with status {}", exit_state.status);
      return "finished";
    case ExitState::Kind::running:
      break;
  }
  return "destroyed the group";
}

std::string describe_activity(Activity activity, bool several) {
  return fmt::format("{} {}", several ? "are" : "is", name_activity(activity));
}

std::string describe_failure(const RankSet& side, bool several) {
  if (side.exception == nullptr) return describe_exit_state(*side.representative, several);
  const int shown = side.representative->rank;
  return describe_raising(*side.exception) +
         (side.messages_differ
              ? fmt::format(" (as {} put it)", is_named(shown) ? name_ranks({shown}) : "one of them")
              : "");
}

std::string describe_live(const Job& job, const RankSet& side) {
  const Rank& rank = *side.representative;
  std::string action(name_activity(activity_of(rank)));
  if (rank.tearing_down) action = "destroying its groups";
  if (side.earlier_call != nullptr)
    return action + "; its stack cannot be read, and its last call was made here";
  if (side.stack == 0) return action;
  if (const std::string inside = library_call_of(job.stack(side.stack)); !inside.empty())
    action += ", in " + inside;
  return rank.threads_complete ? action : action + " (when it last answered)";
}

std::string action_of(const Job& job, const Fault& fault, const RankSet& side) {
  switch (side.role) {
    case Role::called:
      break;
    case Role::waiting:
      return "waiting in " + describe_own_call(job, fault, side);
    case Role::left_waiting:
      return "left waiting in " + describe_own_call(job, fault, side);
    case Role::got_error:
      return "got the error in " + describe_own_call(job, fault, side);
    case Role::stale:
      return "listed as unfinished calls that the peers had completed and gone past";
    case Role::failed:
      if (fault.sign == Sign::timeout &&
          (side.exception == nullptr || side.exception->facts.code == ErrorCode::other))
        return "gave up on a call";
      return describe_failure(side, false) + (side.earlier_call != nullptr &&
                                                      side.earlier_call->stack == side.stack &&
                                                      side.earlier_call->handling == 0
                                                  ? ", some time after a call made here"
                                                  : "");
    case Role::gone:
    case Role::absent:
      return describe_absence(job, fault, side);
    case Role::live:
      return side.representative->exit_state.may_go_on
                 ? "in Python's shutdown, where only a destructor could still make the call"
                 : describe_live(job, side);
    case Role::sampled:
      return describe_sample(job, side);
    case Role::late_on_device:
      return fmt::format("GPU still at earlier work, with {} queued behind it",
                         name_of(side.earlier_call->signature.op));
    case Role::never_joined:
      return "not seen in init_process_group";
    case Role::silent:
      return fmt::format("on {}, with no word for {}", name_hosts(fault.silent_hosts),
                         name_duration(fault.silent_hosts[0]->silent_for));
  }
  return describe_own_call(job, fault, side);
}

std::optional<std::pair<int, std::string>> caller_from_other_line(const Job& job, const RankSet& side) {
  const std::string shown = job.place(side.stack);
  if (side.call == nullptr || shown.empty() || side.role == Role::stale) return std::nullopt;
  for (const int rank : side.ranks) {
    const Call* call = find_call(*job.rank(rank), side.call->series, side.call->sequence);
    std::string place = call == nullptr || call->stack == side.stack ? "" : job.place(call->stack);
    if (!place.empty() && place != shown) return std::pair(rank, std::move(place));
  }
  return std::nullopt;
}

std::vector<std::string> details_of(const Job& job, const Fault& fault, const RankSet& side) {
  std::vector<std::string> details;
  if (side.representative == nullptr) return details;
  const Rank& rank = *side.representative;
  if (const auto other = side.role == Role::called ? caller_from_other_line(job, side) : std::nullopt)
    details.push_back(fmt::format("shown for {}; {} called from {}", name_ranks({rank.rank}),
                                  name_ranks({other->first}), other->second));
  if (!side.shown_for.empty() && (fault.sign == Sign::absence || side.stack != 0))
    details.push_back("shown for " + name_ranks(side.shown_for));
  if (fault.sign == Sign::splits_differ) details.push_back(describe_exchange(job, fault, side));
  if (side.role == Role::live && !rank.data_workers.empty()) details.push_back(describe_data_workers(rank));
  if (const std::string place = side.role == Role::waiting ? place_of_cpu(job, side) : ""; !place.empty())
    details.push_back("the GPU is inside this call; the CPU has gone on to " + place);
  const Call* earlier = side.earlier_call;
  if (side.role == Role::failed && side.exception != nullptr && earlier != nullptr &&
      earlier->handling != 0) {
    details.push_back(fmt::format("while handling it, called {}{}, which cannot pair with the others' call",
                                  name_of(earlier->signature.op), at_place(job, earlier->stack)));
  }
  if (side.role == Role::late_on_device && earlier != rank.calls.data() &&
      !job.place((earlier - 1)->stack).empty())
    details.push_back("that work was launched before this line, and after the call" +
                      at_place(job, (earlier - 1)->stack));
  if (side.role == Role::stale) {
    details.push_back(fmt::format("on rank {}, the first is call {} of group \"{}\": {}", rank.rank,
                                  number(side.call->sequence), job.series(side.call->series).label,
                                  describe_call(job, *side.call)));
  }
  return details;
}

}  // namespace lockstep::diagnosis
