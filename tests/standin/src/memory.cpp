// Device memory, pinned memory, and copies.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace {

struct Block {
  std::size_t size;
  cudaMemoryType type;
  int device;
};

struct Blocks {
  std::mutex mutex;
  std::map<const char*, Block> by_address;
};
Blocks& blocks = *new Blocks;

thread_local bool drops_copies = false;

cudaError_t allocate(void** pointer, std::size_t size, cudaMemoryType type) {
  if (size > standin::kDeviceBytes || posix_memalign(pointer, 512, size + 1) != 0)
    return cudaErrorMemoryAllocation;
  standin::open_context(standin::current_device());
  const std::lock_guard lock(blocks.mutex);
  blocks.by_address[static_cast<char*>(*pointer)] = {size, type, standin::current_device()};
  return cudaSuccess;
}

Block block_of(const void* pointer) {
  const auto* byte = static_cast<const char*>(pointer);
  const std::lock_guard lock(blocks.mutex);
  if (const auto next = blocks.by_address.upper_bound(byte); next != blocks.by_address.begin()) {
    const auto& [start, block] = *std::prev(next);
    if (byte < start + block.size) return block;
  }
  return {0, cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
}

}  // namespace

using standin::answer;
using standin::enqueue;

extern "C" {

/// While set, this thread's copies and fills are dropped. See arithmetic.cpp.
void standin_rehearse(bool on) {
  drops_copies = on;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}
cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return cudaMallocHost(pointer, size);
}
cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  standin::count_call(__func__);
  standin::drain_device();
  const std::lock_guard lock(blocks.mutex);
  blocks.by_address.erase(static_cast<char*>(pointer));
  std::free(pointer);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return answer(free, *total = standin::kDeviceBytes);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  const Block block = block_of(pointer);
  *out = {};
  out->type = block.type;
  out->device = block.device;
  out->devicePointer = out->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}
// As in CUDA, pageable memory is read before this returns, and a copy into it blocks.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  standin::count_call(__func__);
  if (drops_copies) return cudaSuccess;
  if (block_of(from).type == cudaMemoryTypeUnregistered)
    enqueue(stream, [=, staged = std::string(static_cast<const char*>(from), size)] {
      staged.copy(static_cast<char*>(to), size);
    });
  else
    enqueue(stream, [=] { std::memmove(to, from, size); });
  return block_of(to).type == cudaMemoryTypeUnregistered ? standin::drain(stream) : cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return standin::drain(nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  if (!drops_copies) enqueue(stream, [=] { std::memset(to, value, size); });
  return cudaSuccess;
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"
