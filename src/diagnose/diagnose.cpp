#include "diagnose/diagnose.h"

#include "diagnose/fault.h"

namespace lockstep {
namespace {

using namespace diagnosis;

// Whatever went wrong first is the cause, and the rest follows from it.
Detection detect(const Job& job, const Patience& patience) {
  Detection mismatch = find_mismatch(job, patience);
  Detection failure = find_failure(job, patience);
  if (mismatch.fault && failure.fault && failure.fault->time < mismatch.fault->time) {
    failure.fault->response.calls_disagree = true;
    return failure;
  }
  if (mismatch.fault) return mismatch;
  if (failure.fault) return failure;
  if (Detection echoes = find_cause_of_echoes(job, patience); echoes.fault) return echoes;
  return find_hang(job, patience);
}

}  // namespace

std::optional<Diagnosis> diagnose(const Snapshot& snapshot, const Patience& patience) {
  const Job job(snapshot);
  Detection detection = detect(job, patience);
  if (!detection.fault || detection.settling) return std::nullopt;
  Fault& fault = *detection.fault;
  if (is_out_of_step(fault.verdict) && fault.verdict != Verdict::stalled) trace_origin(job, fault);
  Diagnosis result = fault.response;
  result.finding = write_up(job, std::move(fault));
  return result;
}

}  // namespace lockstep
