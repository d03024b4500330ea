// The few functions of the CUDA driver that torch and Lockstep's tap call. Its handles are the runtime's, and
// a context is its device's number plus 1.
#include <atomic>
#include <cstdint>
#include <vector>

#include "device.h"

namespace {

thread_local std::vector<int> devices_pushed_aside;

}  // namespace

using standin::answer;

extern "C" {

int cuDeviceGet(int* device, int ordinal) {
  return answer(device, ordinal);
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, standin::has_context(device));
}
int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  standin::open_context(device);
  return answer(context, device + 1);
}
int cuDevicePrimaryCtxRelease_v2(int) {
  return 0;
}
int cuCtxGetCurrent(std::intptr_t* context) {
  return answer(context, standin::current_device() + 1);
}
int cuCtxPushCurrent_v2(std::intptr_t context) {
  devices_pushed_aside.push_back(standin::current_device());
  return cudaSetDevice(static_cast<int>(context - 1));
}
int cuCtxPopCurrent_v2(std::intptr_t* context) {
  cuCtxGetCurrent(context);
  const int device = devices_pushed_aside.back();
  devices_pushed_aside.pop_back();
  return cudaSetDevice(device);
}

int cuThreadExchangeStreamCaptureMode(int*) {
  return 0;
}
int cuStreamGetCaptureInfo(cudaStream_t stream, int* status, unsigned long long* id) {
  *id = standin::capture_id(stream);
  *status = *id != 0 ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return standin::device_error();
}
int cuGetErrorString(int error, const char** words) {
  if (error == cudaErrorAssert) return answer(words, "device-side assert triggered");
  return answer(words,
                error == cudaErrorECCUncorrectable ? "uncorrectable ECC error encountered" : "unknown error");
}
int cuStreamQuery(cudaStream_t stream) {
  return cudaStreamQuery(stream);
}

int cuMemHostRegister_v2(void*, std::size_t, unsigned) {
  standin::count_call("cuMemHostRegister");
  return standin::device_error();
}
int cuMemHostGetDevicePointer_v2(void** on_device, void* on_host, unsigned) {
  return answer(on_device, on_host);
}
int cuStreamWriteValue32_v2(cudaStream_t stream, std::atomic<std::uint32_t>* word, std::uint32_t value,
                            unsigned flags) {
  if (flags != 0) return cudaErrorInvalidValue;  // cuda.h: the one flag is not supported in the v2 API.
  standin::count_call("cuStreamWriteValue32");
  standin::enqueue(stream, [=] { word->store(value); });
  return standin::device_error();
}

}  // extern "C"
