// A Finding fit for a public bug report.
#pragma once

#include <string_view>

#include "model/finding.h"

namespace lockstep {

/// `finding` without home folders, their users' names, host names, IP addresses and secrets. Each host and
/// address gets one placeholder throughout. `own_home` is $HOME, which may be anywhere, or empty.
Finding redacted(Finding finding, std::string_view own_home);

}  // namespace lockstep
