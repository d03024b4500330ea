// Text measured in terminal columns. Every function here takes text that is already printable.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::report {

std::size_t width_of(std::string_view text);

/// `text`, ending in "..." if it had to be shortened to fit.
std::string cut(std::string_view text, std::size_t columns);

/// Breaks at spaces only, so that a long path or option can still be copied. Gives at least one line.
std::vector<std::string_view> wrap(std::string_view text, std::size_t columns);

}  // namespace lockstep::report
