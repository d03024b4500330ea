// What training code calls a process's rank, and the tests on it.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::source {

enum class Meaning : std::uint8_t {
  unrelated,
  other_rank,  ///< A rank, but not this process's: `lora_rank`, `matrix_rank`, `src_rank`.
  rank,        ///< This process's number: `local_rank`, `get_rank`, `process_index`.
  rank_test,   ///< Singles out some processes: `is_main_process`, `rank_zero_first`.
  /// Does so as a decorator, but in a condition is a setting that all ranks share: `rank_zero_only`.
  restriction,
};

/// Of a variable, function, key or environment variable. `owner` is its object or class, if any.
Meaning meaning_of_name(std::string_view name, std::string_view owner);

}  // namespace lockstep::source
