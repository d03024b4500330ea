#include "tap/cuda_stream.h"

#include <dlfcn.h>

#include <array>
#include <atomic>

namespace lockstep::tap {
namespace {

// From cuda.h. Every function returns 0 on success.
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kRegisterPortableAndMapped = 0x3;
constexpr int kNotReady = 600;
constexpr int kFirstCaptureError = 900;

struct Driver {
  template <typename... Arguments>
  struct Function {
    Function(Driver& driver, const char* library, const char* name) {
      void* loaded = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
      call = reinterpret_cast<int (*)(Arguments...)>(loaded != nullptr ? ::dlsym(loaded, name) : nullptr);
      if (call == nullptr) driver.is_whole = false;
    }
    bool operator()(Arguments... arguments) const { return call(arguments...) == 0; }

    int (*call)(Arguments...);
  };
  static constexpr const char* kCuda = "libcuda.so.1";

  bool is_whole = true;
  Function<std::int32_t, void**> torchs_stream{*this, "libtorch_cuda.so",
                                               "aoti_torch_get_current_cuda_stream"};
  Function<int*, int> get_device{*this, kCuda, "cuDeviceGet"};
  Function<int, unsigned*, int*> get_state{*this, kCuda, "cuDevicePrimaryCtxGetState"};
  Function<void**, int> retain{*this, kCuda, "cuDevicePrimaryCtxRetain"};
  Function<int> release{*this, kCuda, "cuDevicePrimaryCtxRelease_v2"};
  Function<void**> get_context{*this, kCuda, "cuCtxGetCurrent"};
  Function<void*> push{*this, kCuda, "cuCtxPushCurrent_v2"};
  Function<void**> pop{*this, kCuda, "cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{*this, kCuda, "cuThreadExchangeStreamCaptureMode"};
  Function<void*, int*, std::uint64_t*> get_capture{*this, kCuda, "cuStreamGetCaptureInfo"};
  Function<void*> query{*this, kCuda, "cuStreamQuery"};
  Function<int, const char**> get_words{*this, kCuda, "cuGetErrorString"};
  Function<void*, std::size_t, unsigned> register_memory{*this, kCuda, "cuMemHostRegister_v2"};
  Function<std::uint64_t*, void*, unsigned> get_address{*this, kCuda, "cuMemHostGetDevicePointer_v2"};
  Function<void*, std::uint64_t, std::uint32_t, unsigned> write{*this, kCuda, "cuStreamWriteValue32_v2"};
};

// First used when torch has a tensor on the device, and so has loaded the driver.
const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

// Never makes a context: that would take memory on a GPU which the rank does not use.
void* context_of(std::int8_t index) {
  static std::array<std::atomic<void*>, 128> known;
  void* context = nullptr;
  if (index < 0) return driver().get_context(&context) ? context : nullptr;
  std::atomic<void*>& kept = known[static_cast<std::size_t>(index)];
  if (void* found = kept.load(std::memory_order_relaxed)) return found;
  int device = 0;
  unsigned flags = 0;
  int is_active = 0;
  if (!driver().get_device(&device, index) || !driver().get_state(device, &flags, &is_active) ||
      is_active == 0 || !driver().retain(&context, device)) {
    return nullptr;
  }
  driver().release(device);
  kept.store(context, std::memory_order_relaxed);
  return context;
}

// The default stream is that of the thread's context, which need not be the tensor's.
template <typename Work>
bool in_context(void* context, Work work) {
  void* current = nullptr;
  if (!driver().get_context(&current)) return false;
  if (current == context) return work();
  if (!driver().push(context)) return false;
  const bool succeeded = work();
  driver().pop(&current);
  return succeeded;
}

}  // namespace

std::optional<CudaStream> CudaStream::current(Device device) {
  if (device.type != Device::kCuda || !driver().is_whole) return std::nullopt;
  CudaStream found;
  found.context_ = context_of(device.index);
  int status = 0;
  if (found.context_ == nullptr || !driver().torchs_stream(device.index, &found.stream_) ||
      !in_context(found.context_,
                  [&] { return driver().get_capture(found.stream_, &status, &found.capture_); })) {
    return std::nullopt;
  }
  if (status == 0) found.capture_ = 0;
  return found;
}

std::uint64_t CudaStream::share(void* memory, std::size_t size) const {
  // Otherwise this would spoil a capture that another thread has open.
  int mode = kCaptureModeRelaxed;
  if (!driver().exchange_capture_mode(&mode)) return 0;
  std::uint64_t address = 0;
  const bool is_shared = in_context(context_, [&] {
    return driver().register_memory(memory, size, kRegisterPortableAndMapped) &&
           driver().get_address(&address, memory, 0);
  });
  driver().exchange_capture_mode(&mode);
  return is_shared ? address : 0;
}

bool CudaStream::write(std::uint64_t address, std::uint32_t value) const {
  return in_context(context_, [&] { return driver().write(stream_, address, value, 0); });
}

std::string_view CudaStream::device_error() const {
  int answer = 0;
  // The default stream, as this one may be capturing by now, or be gone.
  in_context(context_, [&] { return (answer = driver().query.call(nullptr)) == 0; });
  const char* words = nullptr;
  const bool has_failed = answer != 0 && answer != kNotReady && answer < kFirstCaptureError;
  return has_failed && driver().get_words(answer, &words) ? words : "";
}

}  // namespace lockstep::tap
