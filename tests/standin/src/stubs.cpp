// Entry points whose arguments do not matter. No header declares them here, so they can ignore those.
#include <cstdio>

namespace {

int refuse(const char* name, int error) {
  std::fprintf(stderr, "standin: %s is not implemented\n", name);
  return error;
}

}  // namespace

#define SUCCEEDS(name)    \
  extern "C" int name() { \
    return 0;             \
  }
// The real libnccl stays loaded, and would crash on a stand-in communicator. 5 is ncclInvalidUsage.
#define NO_NCCL(name)        \
  extern "C" int name() {    \
    return refuse(#name, 5); \
  }
// libcaffe2_nvrtc links to these. 801 is CUDA_ERROR_NOT_SUPPORTED.
#define NO_DRIVER(name)        \
  extern "C" int name() {      \
    return refuse(#name, 801); \
  }

// clang-format off
NO_NCCL(ncclAllGatherConfig) NO_NCCL(ncclAllReduceConfig) NO_NCCL(ncclAlltoAllConfig) NO_NCCL(ncclBroadcastConfig)
NO_NCCL(ncclGatherConfig) NO_NCCL(ncclReduceConfig) NO_NCCL(ncclReduceScatterConfig) NO_NCCL(ncclCommInitAll)
NO_NCCL(ncclCommGetUniqueId) NO_NCCL(ncclCommGrow) NO_NCCL(ncclCommMemStats)
NO_NCCL(ncclCommSuspend) NO_NCCL(ncclCommResume) NO_NCCL(ncclCommWindowRegister) NO_NCCL(ncclCommWindowDeregister)
NO_NCCL(ncclDevCommCreate) NO_NCCL(ncclPutSignal) NO_NCCL(ncclSignal) NO_NCCL(ncclWaitSignal)
NO_NCCL(ncclRedOpCreatePreMulSum) NO_NCCL(ncclRedOpDestroy)

NO_DRIVER(cuCtxSetCurrent) NO_DRIVER(cuDeviceGetAttribute)
NO_DRIVER(cuFuncGetAttribute) NO_DRIVER(cuFuncSetAttribute) NO_DRIVER(cuFuncSetCacheConfig)
NO_DRIVER(cuLaunchCooperativeKernel) NO_DRIVER(cuLaunchKernelEx) NO_DRIVER(cuLinkAddData_v2) NO_DRIVER(cuLinkComplete)
NO_DRIVER(cuLinkCreate_v2) NO_DRIVER(cuModuleLoad) NO_DRIVER(cuModuleLoadDataEx) NO_DRIVER(cuModuleUnload)
NO_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor) NO_DRIVER(cuPointerGetAttribute)
NO_DRIVER(cuTensorMapEncodeTiled)

// Kernels that torch compiles at run time.
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuLaunchKernel)

// Matrix products, which compute nothing. cuBLASLt is switched off by `run`.
extern "C" int cublasCreate_v2(void** handle) { *handle = new char; return 0; }
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetMathMode) SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget) SUCCEEDS(cublasGemmEx) SUCCEEDS(cublasGemmStridedBatchedEx) SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasSgemmEx) SUCCEEDS(cublasSgemmStridedBatched) SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasSdot_v2) SUCCEEDS(cublasDgemm_v2) SUCCEEDS(cublasDgemmStridedBatched) SUCCEEDS(cublasDgemv_v2)
SUCCEEDS(cublasDdot_v2)
    // clang-format on
