// The CPU's side of the device: where it blocks, and the Work that does not.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string_view>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.h"

namespace nccl_like {

using Tensors = std::vector<at::Tensor>;

/// Null for all sparse tensors, which therefore count as one buffer.
inline const void* buffer_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// Without the GIL, as a CUDA synchronisation is.
inline bool block_on(const std::vector<CallPtr>& calls,
                     Clock::time_point deadline = Clock::time_point::max()) {
  std::optional<pybind11::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  return Device::get().block_on(calls, deadline);
}

inline void synchronize() {
  block_on(Device::get().awaited());
}

inline bool touches(const c10::IValue& argument, const Call& call) {
  if (argument.isList()) {
    return std::ranges::any_of(argument.toListRef(),
                               [&](const c10::IValue& item) { return touches(item, call); });
  }
  return argument.isTensor() && argument.toTensor().defined() &&
         std::ranges::find(call.buffers, buffer_of(argument.toTensor())) != call.buffers.end();
}

/// A GPU would queue the op behind the awaited calls. The CPU cannot, so it runs ahead only until it
/// needs one of their buffers or reads a scalar, and blocks there.
inline std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op) {
  const std::string_view name = op.name();
  const bool on_backend_thread = PyGILState_GetThisThreadState() == nullptr;
  if (on_backend_thread || !name.starts_with("aten::")) return nullptr;
  const std::vector<CallPtr> awaited = Device::get().awaited();
  const auto is_needed = [&](const CallPtr& call) {
    return name == "aten::item" ||
           std::ranges::any_of(op.inputs(), [&](const c10::IValue& input) { return touches(input, *call); });
  };
  if (std::ranges::any_of(awaited, is_needed)) block_on(awaited);
  return nullptr;
}

class Work final : public c10d::Work {
 public:
  Work(CallPtr call, Tensors outputs, bool blocks)
      : call_(std::move(call)), outputs_(std::move(outputs)), blocks_(blocks) {}

  bool isCompleted() override { return Device::get().is_done(call_); }
  Tensors result() override { return outputs_; }
  void synchronize() override { Device::get().await(call_); }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout != kNoTimeout) {
      TORCH_CHECK_WITH(DistBackendError, block_on({call_}, Clock::now() + timeout),
                       "nccl_like: ", call_->name, " timed out");
    } else if (blocks_) {
      nccl_like::synchronize();
    }
    return true;
  }

  // NCCL's future is complete at once, and makes the stream of whoever uses it wait.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    synchronize();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  CallPtr call_;
  Tensors outputs_;
  bool blocks_;
};

}  // namespace nccl_like
