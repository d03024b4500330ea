// Turns addresses in a C++ program into its files and lines.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/code.h"

namespace lockstep::source {

class MachineCode {
 public:
  /// Replaces each frame that has kMachineCodePrefix by the user's frames at that address, inlined ones too.
  /// It asks binutils' addr2line. Without that, or without debug information, the frame is dropped.
  void look_up(std::vector<Stack>& stacks);

 private:
  // By program and offset. addr2line reads all of a program's debug information each time that it runs.
  std::map<std::string, std::map<int, Stack>> known_;
};

}  // namespace lockstep::source
