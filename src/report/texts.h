// All the texts of a Finding, for what must reach each of them.
#pragma once

#include <functional>

#include "model/finding.h"

namespace lockstep::report {

enum class TextKind : bool { words, code };
using Visitor = std::function<void(std::string&, TextKind)>;

/// All but `hosts`. A new text in Finding must be added here.
void visit_texts(Finding& finding, const Visitor& visit);

/// Without tensor values. Each renderer starts with this, so it holds for every source of a report.
Finding fit_to_show(Finding finding);

}  // namespace lockstep::report
