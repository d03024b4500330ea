// `lockstep status` as text and JSON.
#pragma once

#include "model/status.h"

namespace lockstep {

std::string render_status_text(const std::vector<JobStatus>& jobs);

/// One line.
std::string render_status_json(const std::vector<JobStatus>& jobs);

}  // namespace lockstep
