// The little of Unicode that it takes to show any bytes safely, whatever the locale.
#pragma once

#include <cstddef>
#include <string_view>

namespace lockstep::report {

struct Character {
  char32_t code = 0;  ///< The byte itself, if not `valid`.
  std::size_t bytes = 1;
  bool valid = false;
};

/// `text` must not be empty.
Character first_character(std::string_view text);

/// A terminal or browser would act on it instead of showing it.
bool is_control(char32_t code);

/// 0 for combining marks, 2 for East Asian letters and emoji, otherwise 1.
std::size_t columns_of(char32_t code);

}  // namespace lockstep::report
