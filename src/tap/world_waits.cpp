// World: which call each thread waits for.
#include <utility>

#include "os/clock.h"
#include "tap/group.h"
#include "tap/process_state.h"

namespace lockstep::tap {

World::WorkNote& World::note_for(Handle work) {
  return works_[(work >> 4U) * 0x9e3779b97f4a7c15U >> 54U];
}

World::Wait World::begin_wait(Handle work, bool bounded) {
  const std::lock_guard lock(mutex_);
  WorkNote& note = note_for(work);
  if (note.work != work) return {};
  const Duration now = os::now();
  if (note.queued) {
    const std::uint8_t queue = host_->current_queue(note.device);
    writer_.set_awaited(note.position, queue);
    for (const board::Position position : note.rest_of_batch) writer_.set_awaited(position, queue);
    if (note.position == unseen_wait_.position || !note.rest_of_batch.empty()) unseen_wait_ = {};
  }
  mark_wait(note.series, note.sequence, now, bounded);
  // Only the first wait takes any time.
  if (std::exchange(note.was_waited_for, true)) return {};
  if (!note.queued) times_of(note.position).wait_began.store(now.count(), std::memory_order_relaxed);
  return {note.position, note.device, note.queued, note.is_timed_on_device, note.awaits_marks};
}

bool World::end_wait(const Wait& wait, Handle work, bool failed) {
  mark_wait(0, 0, {});
  if (wait.position != 0 && !wait.is_queued)
    times_of(wait.position).wait_ended.store(os::now().count(), std::memory_order_release);
  if (!failed) return false;
  const std::lock_guard lock(mutex_);
  const WorkNote& note = note_for(work);
  if (note.work != work) return false;
  if (note.barrier && area().release.load() == note.series) return true;
  writer_.set_state(note.position, CallState::failed);
  for (board::Slot& slot : area().slots) {
    if (slot.key.load() == note.series) slot.distrust_from(note.sequence + 1);
  }
  return false;
}

void World::mark_wait(board::SeriesKey series, std::uint64_t sequence, Duration since, bool bounded) {
  const ThreadSlot slot = this_thread_slot();
  if (slot.index >= board::kThreads) return;
  board::write_wait(area().threads[slot.index], {series, sequence, since.count(), slot.id, bounded ? 1 : 0});
}

}  // namespace lockstep::tap
