// Finds tokens, passwords and e-mail addresses by their shape, or by the name that stands before them.
#pragma once

#include <string>

namespace lockstep::report {

/// They become <secret> and <email>, also where the text is cut short in the middle of one.
std::string without_secrets(std::string text);

/// For a line of source, in which only strings and comments can hold one: `token = args.token` stays.
std::string code_without_secrets(const std::string& line);

}  // namespace lockstep::report
