// Streams, and the events and graphs that order their work.
#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

using Clock = std::chrono::steady_clock;
using standin::Task;

struct CUgraph_st {
  unsigned long long id = 0;
  std::vector<Task> tasks;
  std::vector<cudaStream_t> streams;
};

struct CUgraphExec_st {
  std::vector<Task> tasks;
};

struct CUstream_st {
  int device = 0;
  int priority = 0;
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Task> tasks;
  std::atomic<uint64_t> enqueued = 0, finished = 0;
  std::atomic<cudaGraph_t> capture = nullptr;
};

// Each record makes a new mark, so that a wait keeps the one that it saw.
struct Mark {
  std::atomic<bool> reached = false;
  Clock::time_point time;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  std::atomic<std::shared_ptr<Mark>> mark;
};

namespace {

constexpr uint64_t kLaunchQueueDepth = 1024;

struct Streams {
  std::mutex mutex;
  std::vector<cudaStream_t> all;
  std::array<cudaStream_t, standin::kMostDevices> defaults{};
};
Streams& streams = *new Streams;

template <typename Done>
void sleep_until(Done done) {
  using std::chrono::microseconds;
  for (microseconds pause(20); !done(); pause = std::min(pause * 2, microseconds(2000)))
    std::this_thread::sleep_for(pause);
}

// By default CUDA spins, so a rank that waits for its GPU looks busy.
template <typename Done>
cudaError_t host_wait(Done done) {
  static const bool kSpins = standin::setting("STANDIN_WAIT", "spin") == "spin";
  const auto is_over = [&] { return done() || standin::device_error() != cudaSuccess; };
  if (!kSpins) sleep_until(is_over);
  while (!is_over()) sched_yield();
  return standin::device_error();
}

// Call with streams.mutex held.
cudaStream_t new_stream(int priority) {
  auto* stream = new CUstream_st;
  stream->device = standin::current_device();
  stream->priority = priority;
  streams.all.push_back(stream);
  return stream;
}

void serve(cudaStream_t stream) {
  pthread_setname_np(pthread_self(), "standin-stream");
  for (; standin::device_error() == cudaSuccess; ++stream->finished) {
    std::unique_lock lock(stream->mutex);
    stream->filled.wait(lock, [&] { return !stream->tasks.empty(); });
    const Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace

cudaStream_t standin::resolve(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  const std::lock_guard lock(streams.mutex);
  cudaStream_t& found = streams.defaults.at(current_device());
  if (found == nullptr) found = new_stream(0);
  return found;
}

void standin::enqueue(cudaStream_t stream, Task task) {
  stream = resolve(stream);
  if (cudaGraph_t graph = stream->capture) {
    const std::lock_guard lock(streams.mutex);
    return graph->tasks.push_back(std::move(task));
  }
  if (host_wait([&] { return stream->enqueued < stream->finished + kLaunchQueueDepth; }) != cudaSuccess)
    return;
  const std::lock_guard lock(stream->mutex);
  if (stream->enqueued++ == 0) std::thread(serve, stream).detach();
  stream->tasks.push_back(std::move(task));
  stream->filled.notify_one();
}

cudaError_t standin::drain(cudaStream_t stream) {
  stream = resolve(stream);
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  return host_wait([stream, last = stream->enqueued.load()] { return stream->finished >= last; });
}

cudaError_t standin::drain_device() {
  std::unique_lock lock(streams.mutex);
  const std::vector<cudaStream_t> all = streams.all;
  lock.unlock();
  for (cudaStream_t stream : all) {
    if (stream->device == current_device()) drain(stream);
  }
  return device_error();
}

unsigned long long standin::capture_id(cudaStream_t stream) {
  cudaGraph_t graph = resolve(stream)->capture;
  return graph != nullptr ? graph->id : 0;
}

using standin::answer;
using standin::enqueue;
using standin::resolve;

extern "C" {

// Streams. All are non-blocking, as torch's are.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  const std::lock_guard lock(streams.mutex);
  return answer(stream, new_stream(priority));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* out) {
  return answer(out, resolve(stream)->priority);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  standin::count_call(__func__);
  return standin::drain(stream);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  standin::count_call(__func__);
  if (standin::device_error() != cudaSuccess) return standin::device_error();
  stream = resolve(stream);
  return stream->finished == stream->enqueued ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  standin::count_call(__func__);
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}
cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
  enqueue(stream, [=] { function(stream, cudaSuccess, data); });
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return answer(event, new CUevent_st);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  standin::count_call(__func__);
  auto mark = std::make_shared<Mark>();
  mark->capture = resolve(stream)->capture;
  event->mark = mark;
  enqueue(stream, [mark] {
    mark->time = Clock::now();
    mark->reached = true;
  });
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  standin::count_call(__func__);
  if (standin::device_error() != cudaSuccess) return standin::device_error();
  const auto mark = event->mark.load();
  if (mark && mark->capture) return cudaErrorCapturedEvent;
  return !mark || mark->reached ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  standin::count_call(__func__);
  const auto mark = event->mark.load();
  if (mark && mark->capture) return cudaErrorCapturedEvent;
  return host_wait([&] { return !mark || mark->reached; });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto first = start->mark.load(), last = end->mark.load();
  if (!first || !last) return cudaErrorInvalidResourceHandle;
  if (!first->reached || !last->reached) return cudaErrorNotReady;
  return answer(milliseconds, std::chrono::duration<float, std::milli>(last->time - first->time).count());
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  standin::count_call(__func__);
  const auto mark = event->mark.load();
  stream = resolve(stream);
  if (mark && mark->capture) {
    const std::lock_guard lock(streams.mutex);
    if (mark->capture->streams.empty()) return cudaSuccess;  // That capture is over.
    if (!stream->capture.exchange(mark->capture)) mark->capture->streams.push_back(stream);
  } else if (mark) {
    enqueue(stream, [mark] { sleep_until([&] { return mark->reached.load(); }); });
  }
  return cudaSuccess;
}

// Graphs. A replay runs the tasks one by one in the order of their capture, so branches do not overlap.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static std::atomic<unsigned long long> captures = 0;
  stream = resolve(stream);
  stream->capture = new CUgraph_st{++captures, {}, {stream}};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!(*graph = resolve(stream)->capture)) return cudaErrorIllegalState;
  const std::lock_guard lock(streams.mutex);
  for (auto* joined : std::exchange((*graph)->streams, {})) joined->capture = nullptr;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status,
                resolve(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  cudaGraph_t capture = resolve(stream)->capture;
  answer(id, capture ? capture->id : 0);
  answer(graph, capture);
  answer(nodes, nullptr);
  answer(edges, nullptr);
  answer(count, 0);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return answer(count, nodes ? 0 : graph->tasks.size());
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return answer(out, new CUgraphExec_st{graph->tasks});
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(out, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  standin::count_call(__func__);
  enqueue(stream, [graph] {
    for (const Task& task : graph->tasks) task();
  });
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return cudaSuccess;
}
cudaError_t cudaUserObjectCreate(cudaUserObject_t* out, void* data, cudaHostFn_t, unsigned, unsigned) {
  return answer(out, static_cast<cudaUserObject_t>(data));
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}

}  // extern "C"
