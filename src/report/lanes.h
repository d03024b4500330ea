// The chart of each lane's last calls, for the page.
#pragma once

#include <string>

#include "model/finding.h"

namespace lockstep::report {

/// Both are empty if the finding has no steps.
struct Chart {
  std::string html;
  std::string style;  ///< The rules that tie each step to its panel.
};

Chart chart_lanes(const Finding& finding);

}  // namespace lockstep::report
