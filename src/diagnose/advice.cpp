#include "diagnose/advice.h"

namespace lockstep::diagnosis {

Advice advise(const Job& /*job*/, const Fault& fault) {
  switch (fault.verdict) {
    case Verdict::mismatch:
    case Verdict::missing:
      return {"",
              {"Every rank of a group must make the same calls in the same order. A longer timeout will not "
               "help."}};
    case Verdict::deadlock:
      return {"",
              {"Make the ranks reach these calls in one order, or start them all before waiting for any."}};
    case Verdict::stalled:
      return {"", {"If the late rank's work is meant to take this long, raise the limit with --timeout."}};
    default:
      return {"", {"Fix this error first; what the other ranks print follows from it."}};
  }
}

}  // namespace lockstep::diagnosis
