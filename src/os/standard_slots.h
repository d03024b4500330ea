// A job may run with descriptor 0, 1 or 2 closed. Whatever is opened next then gets that number, and with it
// all that anyone prints.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <vector>

namespace lockstep::os {

/// While it lives, nothing can be opened as 0, 1 or 2. Those that were closed still fail to read or write,
/// and a program that is started finds them closed.
class StandardSlots {
 public:
  StandardSlots() {
    int filler = -1;
    while ((filler = ::open("/dev/null", O_PATH | O_CLOEXEC)) >= 0 && filler <= STDERR_FILENO)
      fillers_.push_back(filler);
    if (filler >= 0) ::close(filler);
  }
  StandardSlots(const StandardSlots&) = delete;
  StandardSlots& operator=(const StandardSlots&) = delete;
  ~StandardSlots() {
    for (const int filler : fillers_) ::close(filler);
  }

 private:
  std::vector<int> fillers_;
};

/// False also if the number has gone to a file of the program's own: stderr is never closed on exec.
inline bool has_stderr() {
  return ::fcntl(STDERR_FILENO, F_GETFD) == 0;
}

}  // namespace lockstep::os
