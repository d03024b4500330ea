// What the parts of the stand-in CUDA offer to each other and to the stand-in NCCL. Device memory is host
// memory, and a stream is a queue with a thread. Shared state is never freed, as threads outlive main().
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace standin {

using Task = std::function<void()>;

inline constexpr int kMostDevices = 16;
inline constexpr std::size_t kDeviceBytes = std::size_t{16} << 30U;

std::string setting(const char* name, const char* otherwise);

/// Notes a call of this CUDA function, for standin_calls().
void count_call(const char* function);

int current_device();
/// A device has a context once it has been chosen or has given memory.
void open_context(int device);
bool has_context(int device);

/// From now on no stream moves, and every call that could report it does.
void fail_device(cudaError_t error);
cudaError_t device_error();

/// The stream itself, where `stream` may be one of the names for the current device's default stream.
cudaStream_t resolve(cudaStream_t stream);
/// Runs `task` after all that the stream already holds, or adds it to the graph that it is capturing.
void enqueue(cudaStream_t stream, Task task);
/// Waits for all that the stream holds.
cudaError_t drain(cudaStream_t stream);
cudaError_t drain_device();
/// 0 unless the stream is capturing a graph.
unsigned long long capture_id(cudaStream_t stream);

template <typename Out, typename Value>
cudaError_t answer(Out* out, Value value) {
  if (out != nullptr) *out = value;
  return cudaSuccess;
}

}  // namespace standin
