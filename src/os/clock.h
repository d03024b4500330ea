#pragma once

#include <chrono>

#include "model/words.h"

namespace lockstep::os {

/// The host's monotonic clock, which all of its processes share.
inline Duration now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

}  // namespace lockstep::os
