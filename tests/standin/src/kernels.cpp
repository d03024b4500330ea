// Kernels, which take their turn in a stream and compute nothing. The names with underscores are what nvcc's
// generated code calls.
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "device.h"

namespace {

const void* sleep_kernel = nullptr;

struct Configuration {
  dim3 grid, block;
  std::size_t shared;
  cudaStream_t stream;
};
thread_local std::vector<Configuration> configurations;

// torch.cuda._sleep() is the one kernel that does something: it holds its stream, at 1 GHz.
cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  static const bool kBlocks = standin::setting("CUDA_LAUNCH_BLOCKING", "0") == "1";
  standin::count_call("cudaLaunchKernel");
  const std::chrono::nanoseconds time(kernel == sleep_kernel ? *static_cast<int64_t*>(arguments[0]) : 0);
  standin::enqueue(stream, [time] { std::this_thread::sleep_for(time); });
  return kBlocks && standin::capture_id(stream) == 0 ? standin::drain(stream) : standin::device_error();
}

}  // namespace

using standin::answer;

extern "C" {

void** __cudaRegisterFatBinary(void* binary) {
  return static_cast<void**>(binary);
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  if (std::strncmp(name, "_ZN2at4cuda", 11) == 0 && std::strstr(name, "spin_kernel")) sleep_kernel = kernel;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  const Configuration& last = configurations.back();
  *grid = last.grid;
  *block = last.block;
  *shared = last.shared;
  *stream = last.stream;
  configurations.pop_back();
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return answer(handle, kernel);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return launch(kernel, arguments, config->stream);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->ptxVersion = out->binaryVersion = 80;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void*, int, size_t,
                                                                   unsigned) {
  return answer(out, 2);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void*, int, size_t) {
  return answer(out, 2);
}

}  // extern "C"
