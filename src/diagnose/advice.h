// What to change, from a table of known causes.
#pragma once

#include "diagnose/fault.h"

namespace lockstep::diagnosis {

struct Advice {
  std::string cause;  ///< The anchor of its section in docs/troubleshooting.md.
  std::vector<std::string> sentences;
};

/// Never empty: a fault of no known cause gets the advice for its verdict.
Advice advise(const Job& job, const Fault& fault);

}  // namespace lockstep::diagnosis
