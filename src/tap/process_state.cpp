#include "tap/process_state.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>
#include <mutex>

#include "tap/world.h"

namespace lockstep::tap {
namespace {

struct State {
  std::mutex mutex;
  std::shared_ptr<World> world;
  std::bitset<board::kThreads> seats_taken;
};

// Never destroyed: backend threads may call while the process exits, and after a fork the mutex may be
// held by a thread that no longer exists.
State* state = new State;

struct SeatHolder {
  const State* owner = nullptr;
  ThreadSeat seat{board::kThreads, 0};

  ~SeatHolder() {
    if (owner != state || seat.index >= board::kThreads) return;
    const std::lock_guard lock(state->mutex);
    state->seats_taken.reset(seat.index);
  }
};

[[maybe_unused]] const int kForkHandler = ::pthread_atfork(nullptr, nullptr, [] { state = new State; });

}  // namespace

std::shared_ptr<World> current_world() {
  const std::lock_guard lock(state->mutex);
  return state->world;
}

void set_current_world(std::shared_ptr<World> world) {
  const std::lock_guard lock(state->mutex);
  state->world.swap(world);
}

ThreadSeat this_thread_seat() {
  thread_local SeatHolder holder;
  if (holder.owner != state) {
    const std::lock_guard lock(state->mutex);
    holder.owner = state;
    holder.seat = {0, static_cast<int>(::syscall(SYS_gettid))};
    while (holder.seat.index < board::kThreads && state->seats_taken[holder.seat.index]) ++holder.seat.index;
    if (holder.seat.index < board::kThreads) state->seats_taken.set(holder.seat.index);
  }
  return holder.seat;
}

}  // namespace lockstep::tap
