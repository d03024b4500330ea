// Findings for the renderers' tests: one by hand, and any number by chance.
#pragma once

#include <rapidcheck.h>

#include <string>

#include "model/finding.h"

namespace lockstep {

/// Two parties of two excerpts each, two notes and two pieces of advice.
Finding typical_finding();

/// Valid UTF-8, rich in what terminals, JSON and HTML treat specially.
rc::Gen<std::string> awkward_text();

/// Sets every field. Call it inside rc::check.
Finding random_finding(const rc::Gen<std::string>& text);

}  // namespace lockstep
