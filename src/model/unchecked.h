// Why some of a rank's calls are no longer compared with its peers'.
#pragma once

#include <cstdint>
#include <string>

#include "model/code.h"

namespace lockstep {

enum class Unchecked : std::uint8_t {
  unknown_backend,
  unknown_op,
  own_failure,
  unseen_capture,
  unknown_members,
  after_failed_call,
  any_source,
  too_many_channels,
  too_many_groups,
  unseen_calls,
};

inline constexpr std::size_t kUncheckedReasons = 10;

/// One sentence, for the first call on `group` that went unchecked. `stack` made that call.
std::string describe(Unchecked reason, int rank, const std::string& group, const Stack& stack);

}  // namespace lockstep
