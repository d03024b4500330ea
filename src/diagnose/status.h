#pragma once

#include "diagnose/diagnose.h"
#include "model/status.h"

namespace lockstep {

JobStatus summarise(const Snapshot& snapshot, const Patience& patience);

}  // namespace lockstep
