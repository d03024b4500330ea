#include "diagnose/errors.h"

#include <algorithm>
#include <csignal>

namespace lockstep::diagnosis {
namespace {

// Handlers seldom communicate more than this, and a script that lives in one for good is not failing.
constexpr std::ptrdiff_t kMostCallsInHandler = 3;

// Within this time nccl2's watchdog has seen any call end that did so at once.
constexpr Duration kLongestCall = std::chrono::seconds(2);

bool is_stop_signal(int signal) {
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT ||
         signal == SIGUSR1 || signal == SIGUSR2;
}

std::vector<const Exception*> chain_of(const Exception& last) {
  std::vector<const Exception*> chain = {&last};
  for (const Exception& earlier : last.earlier) chain.push_back(&earlier);
  return chain;
}

bool is_own(const Exception* exception) {
  const ErrorKind kind = classify(*exception);
  return !is_echo(kind) && kind != ErrorKind::interruption;
}

bool began_handling_just_before(const Rank& rank, const Call& call) {
  const auto under_it = [&](const Call& other) {
    return other.handling == call.handling && other.position <= call.position && other.sequence != 0;
  };
  return call.handling != 0 && std::ranges::count_if(rank.calls, under_it) <= kMostCallsInHandler;
}

// After a kernel's error, every CUDA call raises it again, as in a `finally` block.
const Exception* where_it_began(const std::vector<const Exception*>& chain) {
  const auto is_of_device = [](const Exception* one) { return one->message.starts_with("CUDA error"); };
  return is_of_device(chain[0]) ? *std::find_if(chain.rbegin(), chain.rend(), is_of_device) : chain[0];
}

Ending ending_by_exception(const Job& job, const Rank& rank, const Exception& last) {
  const auto chain = chain_of(last);
  const auto stop =
      std::ranges::find_if(chain, [](auto* one) { return classify(*one) == ErrorKind::interruption; });
  if (stop != chain.end()) return {Ending::Kind::interrupted, *stop};
  const auto echo =
      std::find_if(chain.rbegin(), chain.rend(), [](auto* one) { return is_echo(classify(*one)); });
  if (echo == chain.rend()) return {Ending::Kind::failed, where_it_began(chain)};
  // A `finally: barrier()` turns a rank's own error into what looks like an echo.
  const Call* call = first_unanswered_call(job, rank);
  if (call == nullptr && !rank.calls.empty()) call = &rank.calls.back();
  if (echo != chain.rbegin() && call != nullptr && began_handling_just_before(rank, *call)) {
    return {Ending::Kind::failed, *(echo - 1)};
  }
  return {Ending::Kind::echo, *echo};
}

// NCCL's watchdog aborts the process whose call has timed out.
bool aborted_by_watchdog(const Job& job, const Rank& rank) {
  const Call* call =
      rank.fate.signal == SIGABRT || rank.fate.signal == 0 ? first_unanswered_call(job, rank) : nullptr;
  if (call == nullptr) return false;
  const Stream& stream = job.stream(job.group_of(call->stream));
  return stream.queued && stream.timeout && rank.fate.time - call->time >= *stream.timeout * 9 / 10;
}

// An abort lets the rank run on with results that were never written. But a failed device fails the backend
// too, and that is the cause.
bool follows_backend_failure(const Rank& rank) {
  const Fate& fate = rank.fate;
  if (!rank.backend_failure || rank.backend_failure->time > fate.time) return false;
  if (fate.kind != Fate::Kind::raised || !fate.exception) return true;
  return std::ranges::none_of(chain_of(*fate.exception), [](const Exception* one) {
    const ErrorKind kind = classify(*one);
    return kind == ErrorKind::hardware || kind == ErrorKind::interruption ||
           contains(one->message, "CUDA error");
  });
}

}  // namespace

Ending ending_of(const Job& job, const Rank& rank) {
  const Fate& fate = rank.fate;
  if (fate.kind != Fate::Kind::running && follows_backend_failure(rank) && rank.backend_failure->device_error)
    return {Ending::Kind::failed, &*rank.backend_failure->device_error};
  switch (fate.kind) {
    case Fate::Kind::raised:
      if (follows_backend_failure(rank))
        return {Ending::Kind::echo, fate.exception ? &*fate.exception : nullptr};
      return fate.exception ? ending_by_exception(job, rank, *fate.exception) : Ending{Ending::Kind::failed};
    case Fate::Kind::killed:
      if (is_stop_signal(fate.signal)) return {Ending::Kind::interrupted};
      if (fate.signal != SIGKILL && follows_backend_failure(rank)) return {Ending::Kind::echo};
      return {!fate.out_of_memory && aborted_by_watchdog(job, rank) ? Ending::Kind::echo
                                                                    : Ending::Kind::failed};
    case Fate::Kind::finished:
      if (fate.status == 0) return {Ending::Kind::clean};
      if (is_stop_signal(fate.status - 128)) return {Ending::Kind::interrupted};
      if (follows_backend_failure(rank)) return {Ending::Kind::echo};
      // It may have caught the backend's error, and given up later.
      return {std::ranges::count(rank.calls, CallState::failed, &Call::state) > 0 ? Ending::Kind::echo
                                                                                  : Ending::Kind::failed};
    case Fate::Kind::running:
      break;
  }
  return {};
}

const Exception* error_that_led_to(const Rank& rank, const Call& call) {
  if (!began_handling_just_before(rank, call)) return nullptr;
  std::vector<const Exception*> candidates;
  for (const Thread& thread : rank.threads) {
    if (thread.handling && candidates.empty()) candidates = chain_of(*thread.handling);
  }
  if (candidates.empty() && rank.fate.exception) candidates = chain_of(*rank.fate.exception);
  // The watchdog may have met the same error, and ended the process before it could be asked.
  if (candidates.empty() && rank.backend_failure && rank.backend_failure->device_error)
    return &*rank.backend_failure->device_error;
  const auto found = std::ranges::find_if(candidates, is_own);
  return found == candidates.end() ? nullptr : *found;
}

const Call* first_unanswered_call(const Job& job, const Rank& rank) {
  const Call* first = nullptr;
  std::map<StreamId, bool> answered;
  for (auto call = rank.calls.rbegin(); call != rank.calls.rend(); ++call) {
    if (call->stream == kNoStream || !is_reliable_at(rank, call->stream, call->sequence)) continue;
    bool& done = answered[call->stream];
    // A receive that nobody waits for may stay open for good.
    const bool may_stay_open = is_point_to_point(call->signature.op) && !call->awaited;
    if (call->state != CallState::failed && (done || may_stay_open)) continue;
    if (call->state != CallState::failed) {
      const bool is_open =
          call->on_device == OnDevice::not_reached || call->on_device == OnDevice::unfinished;
      // Its last reading may be of a moment when any call was simply under way.
      const bool is_stuck =
          is_open && (rank.backend_failure || rank.device_reading->time - call->time > kLongestCall);
      if (!is_stuck && !job.lacks_a_member(call->stream, call->sequence)) {
        // An abort lets the CPU go on to calls that the device never sees.
        done = !rank.backend_failure || call->time < rank.backend_failure->time;
        continue;
      }
    }
    first = &*call;
  }
  return first;
}

}  // namespace lockstep::diagnosis
