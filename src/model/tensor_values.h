// A tensor's values may be the user's data, and no report shows them.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

/// Blanks what torch and NumPy print: `tensor([1, 2])` becomes `tensor(...)`, and `[0.5, 1.5]` becomes
/// `[...]`. The text may end in the middle of the values, or be one of their later lines.
std::string without_tensor_values(std::string_view text);

}  // namespace lockstep
