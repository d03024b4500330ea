#include "diagnose/errors.h"

#include <algorithm>
#include <array>
#include <csignal>

namespace lockstep::diagnosis {
namespace {

struct Symptom {
  std::string_view text;
  ErrorKind kind;
};

constexpr auto kSymptoms = std::to_array<Symptom>({
    {"ddress already in use", ErrorKind::setup},
    {"EADDRINUSE", ErrorKind::setup},
    {"Unable to find address for", ErrorKind::setup},
    {"Unable to find interface for", ErrorKind::setup},
    {"appears not to match sizes of the same param", ErrorKind::library_check},
    {"appears not to match strides of the same param", ErrorKind::library_check},
    {"DDP expects same model across all ranks", ErrorKind::library_check},
    {"Detected mismatch between collectives on ranks", ErrorKind::library_check},
    {"Cannot apply desired operation due to shape mismatches", ErrorKind::library_check},
    {"between rank0 and rank", ErrorKind::library_check},
    {"value cannot be converted to type int without overflow", ErrorKind::garbage},
    {"more than 1EB", ErrorKind::garbage},
    {"Storage size calculation overflowed", ErrorKind::garbage},
    {"gloo/transport/", ErrorKind::echo},
    {"Gloo connectFullMesh failed", ErrorKind::echo},
    {"Connection closed by peer", ErrorKind::echo},
    {"Application timeout caused pair closure", ErrorKind::echo},
    {"monitoredBarrier", ErrorKind::echo},
    {"NCCL communicator was aborted", ErrorKind::echo},
    {"ncclRemoteError", ErrorKind::echo},
    {"collective operation timeout", ErrorKind::echo},
    {"timed out in blocking wait", ErrorKind::echo},
    {"retrieving ncclUniqueId", ErrorKind::echo},
});

// Handlers seldom communicate more than this, and a script that lives in one for good is not failing.
constexpr std::ptrdiff_t kMostCallsInHandler = 3;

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
  return kind != ErrorKind::echo && kind != ErrorKind::interruption;
}

bool began_handling_just_before(const Rank& rank, const Call& call) {
  const auto under_it = [&](const Call& other) {
    return other.handling == call.handling && other.position <= call.position && other.sequence != 0;
  };
  return call.handling != 0 && std::ranges::count_if(rank.calls, under_it) <= kMostCallsInHandler;
}

Ending ending_by_exception(const Job& job, const Rank& rank, const Exception& last) {
  const auto chain = chain_of(last);
  const auto find = [&](ErrorKind kind) {
    return std::find_if(chain.rbegin(), chain.rend(), [&](auto* one) { return classify(*one) == kind; });
  };
  if (find(ErrorKind::interruption) != chain.rend()) return {Ending::Kind::interrupted, &last};
  const auto echo = find(ErrorKind::echo);
  if (echo == chain.rend()) return {Ending::Kind::failed, &last};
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

}  // namespace

ErrorKind classify(const Exception& exception) {
  const std::string& type = exception.type;
  if (type == "KeyboardInterrupt" || type == "SIGTERMException" || type == "SignalException") {
    return ErrorKind::interruption;
  }
  if (type == "DistError" && exception.message.starts_with("lockstep:")) return ErrorKind::echo;
  for (const Symptom& symptom : kSymptoms) {
    if (contains(exception.message, symptom.text)) return symptom.kind;
  }
  return type == "DistStoreError" || type == "DistNetworkError" ? ErrorKind::echo : ErrorKind::own;
}

Ending ending_of(const Job& job, const Rank& rank) {
  const Fate& fate = rank.fate;
  switch (fate.kind) {
    case Fate::Kind::raised:
      return fate.exception ? ending_by_exception(job, rank, *fate.exception) : Ending{Ending::Kind::failed};
    case Fate::Kind::killed:
      if (is_stop_signal(fate.signal)) return {Ending::Kind::interrupted};
      return {!fate.out_of_memory && aborted_by_watchdog(job, rank) ? Ending::Kind::echo
                                                                    : Ending::Kind::failed};
    case Fate::Kind::finished:
      if (fate.status == 0) return {Ending::Kind::clean};
      if (is_stop_signal(fate.status - 128)) return {Ending::Kind::interrupted};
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
      const auto is_late = [&](int member) {
        const Arrival arrival = job.arrival(member, call->stream, call->sequence);
        const bool is_awaited_here =
            job.snapshot().single_host && call->sequence <= 1 && job.rank(member) == nullptr;
        return arrival == Arrival::not_yet || arrival == Arrival::never || is_awaited_here;
      };
      done = std::ranges::none_of(job.stream(call->stream).members, is_late);
      if (done) continue;
    }
    first = &*call;
  }
  return first;
}

}  // namespace lockstep::diagnosis
