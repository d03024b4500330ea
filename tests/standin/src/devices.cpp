// The devices: how many, what they claim to be, and whether they have failed.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace {

thread_local int chosen_device = 0;
std::array<std::atomic<bool>, standin::kMostDevices> contexts;
std::atomic<cudaError_t> sticky_error = cudaSuccess;

struct Counts {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> by_function;
};
Counts& counts = *new Counts;

}  // namespace

std::string standin::setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

void standin::count_call(const char* function) {
  const std::lock_guard lock(counts.mutex);
  ++counts.by_function[function];
}

int standin::current_device() {
  return chosen_device;
}
void standin::open_context(int device) {
  contexts.at(device) = true;
}
bool standin::has_context(int device) {
  return contexts.at(device);
}
void standin::fail_device(cudaError_t error) {
  sticky_error = error;
}
cudaError_t standin::device_error() {
  return sticky_error;
}

using standin::answer;

extern "C" {

/// How often this process has called a CUDA function that waits, or that adds to a stream.
long standin_calls(const char* function) {
  const std::lock_guard lock(counts.mutex);
  return counts.by_function[function];
}

cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, std::min(standin::kMostDevices, std::stoi(standin::setting("STANDIN_GPUS", "8"))));
}
cudaError_t cudaGetDevice(int* device) {
  return answer(device, chosen_device);
}
cudaError_t cudaSetDevice(int device) {
  int count = 0;
  cudaGetDeviceCount(&count);
  if (device < 0 || device >= count) return cudaErrorInvalidDevice;
  standin::open_context(chosen_device = device);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {};
  std::strcpy(out->name, "Stand-in GPU");
  out->uuid.bytes[0] = static_cast<char>(out->pciBusID = device + 1);
  out->major = 8;
  out->totalGlobalMem = standin::kDeviceBytes;
  out->multiProcessorCount = 8;
  out->warpSize = 32;
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
  out->maxThreadsDim[2] = 64;
  out->maxThreadsPerMultiProcessor = 2048;
  out->maxBlocksPerMultiProcessor = 32;
  out->maxGridSize[0] = INT32_MAX;
  out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  out->regsPerBlock = out->regsPerMultiprocessor = 65536;
  out->sharedMemPerBlock = 48 << 10;
  out->sharedMemPerBlockOptin = out->sharedMemPerMultiprocessor = 160 << 10;
  out->unifiedAddressing = 1;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
    case cudaDevAttrMultiProcessorCount:
      return answer(value, 8);
    case cudaDevAttrMaxGridDimX:
      return answer(value, INT32_MAX);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return answer(value, 48 << 10);
    default:
      return answer(value, 0);
  }
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return answer(can, 0);
}
cudaError_t cudaGetLastError() {
  return sticky_error;
}
cudaError_t cudaPeekAtLastError() {
  return sticky_error;
}
cudaError_t cudaDeviceSynchronize() {
  standin::count_call(__func__);
  return standin::drain_device();
}

}  // extern "C"
