// The little that the tap asks of the CUDA driver. It is looked up in the libraries that torch has loaded, so
// the tap builds without CUDA's headers. Nothing here waits for the device, or disturbs a graph's capture.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::tap {

struct Device {
  static constexpr std::int8_t kCuda = 1;  ///< As c10::DeviceType.

  std::int8_t type = 0;
  std::int8_t index = -1;
};

class CudaStream {
 public:
  /// torch's current stream for this thread, on the current device if the index is -1. Nothing if the device
  /// is not NVIDIA's, is not in use, or has failed.
  static std::optional<CudaStream> current(Device device);

  /// Tells apart the captures of CUDA graphs; 0 if the stream is not capturing.
  std::uint64_t capture() const { return capture_; }

  /// Lets all devices write to this memory, for good. Returns its address for them, or 0.
  std::uint64_t share(void* memory, std::size_t size) const;

  /// The device stores `value` once it has done all that the stream now holds. Like a kernel's launch, this
  /// blocks while the stream's queue is full, so hold no lock.
  bool write(std::uint64_t address, std::uint32_t value) const;

  /// The driver's words for why the device has failed; empty if it has not. May block.
  std::string_view device_error() const;

 private:
  CudaStream() = default;

  void* context_ = nullptr;
  void* stream_ = nullptr;
  std::uint64_t capture_ = 0;
};

}  // namespace lockstep::tap
