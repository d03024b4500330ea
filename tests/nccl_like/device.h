// Stands in for a GPU: queues that run calls in order, one compute stream that waits for some of them,
// and NCCL's watchdog. Knows nothing of torch.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace nccl_like {

using Clock = std::chrono::steady_clock;

struct Call {
  std::string name;
  std::chrono::milliseconds timeout{};
  std::function<void()> run;         ///< Blocks until the data is there, or throws.
  std::vector<const void*> buffers;  ///< The storages that it reads or writes.

  // The rest belongs to the Device, and its mutex.
  const void* group = nullptr;
  int queue = 0;
  Clock::time_point deadline;
  std::vector<std::shared_ptr<Call>> after;
  std::string failure;
  bool awaited = false;  ///< The compute stream waits for it.
  bool done = false;
};

using CallPtr = std::shared_ptr<Call>;

class Device {
 public:
  /// Never destroyed, as its threads may be stuck for good. A forked child gets a new one.
  static Device& get() {
    static Device* device = [] {
      pthread_atfork(nullptr, nullptr, [] { device = new Device; });
      return new Device;
    }();
    return *device;
  }

  /// The call starts once those before it in the group's `queue` and all awaited ones have ended.
  void enqueue(const void* group, int queue, const CallPtr& call) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(watched_, true)) std::thread([this] { watch(); }).detach();
    call->group = group;
    call->deadline = Clock::now() + call->timeout;
    call->queue = queue;
    // Each queue keeps its order, so its newest awaited call stands for the rest.
    std::map<QueueId, CallPtr> newest;
    for (const CallPtr& earlier : pending_) {
      if (earlier->awaited) newest[{earlier->group, earlier->queue}] = earlier;
    }
    for (const auto& [id, earlier] : newest) call->after.push_back(earlier);
    pending_.push_back(call);
    std::shared_ptr<Queue>& calls = queues_[{group, queue}];
    if (calls == nullptr) calls = std::make_shared<Queue>();
    calls->push_back(call);
    if (calls->size() == 1) std::thread([this, calls] { serve(*calls); }).detach();
  }

  /// Makes the compute stream wait for the call, and returns at once.
  void await(const CallPtr& call) {
    const std::lock_guard lock(mutex_);
    call->awaited = true;
  }

  bool is_done(const CallPtr& call) {
    const std::lock_guard lock(mutex_);
    return call->done;
  }

  std::vector<CallPtr> awaited() {
    return pending_where([](const CallPtr& call) { return call->awaited; });
  }

  std::vector<CallPtr> pending(const void* group) {
    return pending_where([group](const CallPtr& call) { return call->group == group; });
  }

  /// False if `deadline` came first.
  bool block_on(const std::vector<CallPtr>& calls, Clock::time_point deadline = Clock::time_point::max()) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [&] { return all_done(calls); });
  }

  /// Ends the group's calls with their buffers unwritten.
  void abort(const void* group) {
    const std::vector<CallPtr> calls = pending(group);
    const std::lock_guard lock(mutex_);
    for (const CallPtr& call : calls) finish(call);
    std::erase_if(queues_, [group](const auto& entry) { return entry.first.first == group; });
  }

 private:
  using Queue = std::deque<CallPtr>;
  using QueueId = std::pair<const void*, int>;

  std::vector<CallPtr> pending_where(const std::function<bool(const CallPtr&)>& wanted) {
    const std::lock_guard lock(mutex_);
    std::vector<CallPtr> calls;
    std::ranges::copy_if(pending_, std::back_inserter(calls), wanted);
    return calls;
  }

  static bool all_done(const std::vector<CallPtr>& calls) {
    return std::ranges::all_of(calls, [](const CallPtr& call) { return call->done; });
  }

  void finish(const CallPtr& call) {
    call->done = true;
    call->after.clear();
    pending_.remove(call);
    changed_.notify_all();
  }

  void serve(Queue& calls) {
    std::unique_lock lock(mutex_);
    for (; !calls.empty(); calls.pop_front()) {
      const CallPtr call = calls.front();
      changed_.wait(lock, [&] { return all_done(call->after); });
      const bool aborted = call->done;
      lock.unlock();
      try {
        if (!aborted) call->run();
      } catch (const std::exception& error) {
        // NCCL does not notice a dead peer. The call stays pending, and its queue with it.
        lock.lock();
        call->failure = error.what();
        changed_.wait(lock, [] { return false; });
      }
      call->run = nullptr;  // Frees its tensors, which may take the GIL, so not under the lock.
      lock.lock();
      finish(call);
    }
  }

  [[noreturn]] void watch() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      const std::lock_guard lock(mutex_);
      for (const CallPtr& call : pending_) {
        if (Clock::now() < call->deadline) continue;
        std::fprintf(stderr, "nccl_like: Watchdog caught collective operation timeout: %s ran for %lld ms\n",
                     call->name.c_str(), static_cast<long long>(call->timeout.count()));
        if (!call->failure.empty())
          std::fprintf(stderr, "nccl_like: hidden until now: %s\n", call->failure.c_str());
        std::abort();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<QueueId, std::shared_ptr<Queue>> queues_;
  std::list<CallPtr> pending_;
  bool watched_ = false;
};

}  // namespace nccl_like
