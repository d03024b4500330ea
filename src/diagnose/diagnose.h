// Snapshot to Finding. A pure function: no clock, file or process is touched here.
#pragma once

#include <optional>

#include "diagnose/job/settle_times.h"
#include "model/diagnosis.h"
#include "model/snapshot.h"

namespace lockstep {

/// Nothing if all is well, or if it is too early to say. Where the evidence is final there is always an
/// answer, if only `healthy`.
std::optional<Diagnosis> diagnose(const Snapshot& snapshot, const SettleTimes& settle_times = {});

struct Warning {
  Symptom symptom;
  Finding finding;
};

/// The faults of a job whose calls all pair. It needs full training records, the latest calls and the source.
std::vector<Warning> diagnose_training(const Snapshot& snapshot);

/// From summaries of those records alone.
struct Suspicions {
  std::vector<Symptom> symptoms;  ///< diagnose_training finds no others.
  std::vector<Verdict> over;      ///< These had held, and no longer do.
};
Suspicions suspect_training(const Snapshot& snapshot);

/// Nothing unless the job is one in which that would be a stall.
std::optional<Duration> time_all_have_slept(const Snapshot& snapshot, bool has_idle_limit);

/// The live ranks that wait for something that will never happen, or for such a rank.
Ranks trapped_ranks(const Snapshot& snapshot);

}  // namespace lockstep
