#include "model/unchecked.h"

#include <array>

#include "model/libraries.h"

namespace lockstep {

std::string describe(Unchecked reason, int rank, const std::string& group, const Stack& stack) {
  struct Words {
    const char* calls;
    const char* why;
  };
  constexpr std::array<Words, kUncheckedReasons> kWords = {{
      {"calls", "used a backend that Lockstep does not know"},
      {"calls", "made a kind of call that Lockstep does not know"},
      {"calls", "made a call that Lockstep failed to record"},
      {"calls", "captured one in a graph whose replays Lockstep cannot see"},
      {"calls", "reconfigured it with processes that Lockstep cannot identify"},
      {"calls", "went on using it after a call had failed"},
      {"some sends and receives", "received from any source"},
      {"sends and receives with new tags", "used more than 512 pairs of peer and tag"},
      {"calls", "has more groups open than Lockstep has room for"},
      {"calls", "called its backend directly, some time before this call"},
  }};
  const Words& words = kWords[static_cast<std::size_t>(reason) % kWords.size()];
  std::string text = std::string(words.calls) + " on group \"" + group + "\" are not checked, because rank " +
                     std::to_string(rank) + " " + words.why;
  if (const auto frames = user_frames(stack); !frames.empty()) {
    const std::string& file = frames[0]->file;
    text += " (" + file.substr(file.rfind('/') + 1) + ":" + std::to_string(frames[0]->line) + ")";
  }
  return text;
}

}  // namespace lockstep
