#include "evidence/dump_starts.h"

namespace lockstep::evidence {

void DumpStarts::add(Event begun) {
  constexpr std::size_t kMostSpeakers = 200'000;
  const Speaker speaker = begun.speaker;
  if (by_speaker_.size() < kMostSpeakers) by_speaker_.try_emplace(speaker, std::move(begun));
}

void DumpStarts::backdate(Event& error) {
  auto begun = by_speaker_.find(error.speaker);
  if (begun == by_speaker_.end()) {
    // The dump's line lacks nccl2's tag.
    Speaker untagged = error.speaker;
    untagged.rank.reset();
    untagged.member.clear();
    begun = by_speaker_.find(untagged);
  }
  if (begun == by_speaker_.end()) return;
  if (begun->second.time) error.time = begun->second.time;
  by_speaker_.erase(begun);
}

std::optional<Event> DumpStarts::unexplained() const {
  return by_speaker_.empty() ? std::nullopt : std::optional(by_speaker_.begin()->second);
}

}  // namespace lockstep::evidence
