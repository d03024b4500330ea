// A c10d backend for CPU tensors that moves data through Gloo and waits as NCCL does.
#include <pybind11/chrono.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "stream.h"

namespace nccl_like {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;
using Start = std::function<WorkPtr(c10d::Backend&)>;

// A group's collectives share one queue, and each peer has another for sends and receives.
constexpr int kCollectives = -1;
constexpr std::int64_t kAnySize = -1;

// In releases where every call says whether it is async, NCCL returns no Work for one that is not.
template <typename Options, typename Barrier = c10d::BarrierOptions>
bool returns_work(const Options& options) {
  if constexpr (requires { Barrier().asyncOp + options.asyncOp; }) return options.asyncOp;
  return true;
}

std::int64_t bytes_of(const Tensors& tensors) {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.numel() * tensor.element_size();
  return bytes;
}

Tensors flattened(const Lists& lists) {
  Tensors tensors;
  for (const Tensors& list : lists) tensors.insert(tensors.end(), list.begin(), list.end());
  return tensors;
}

// Gloo would abort on a size that it did not expect, where NCCL hangs.
void insist_on_equal_sizes(c10d::Backend& gloo, std::int64_t bytes) {
  Tensors largest = {at::tensor({bytes, -bytes})};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MAX;
  gloo.allreduce(largest, options)->wait();
  const auto* values = largest.front().data_ptr<std::int64_t>();
  if (values[0] != -values[1]) throw std::runtime_error("the ranks' sizes differ");
}

// Collects the buffers of one call. What it hands out shares memory with the caller's tensors, but not
// their autograd state or Python objects, so that another thread can use it.
class Buffers {
 public:
  at::Tensor operator()(const at::Tensor& tensor) {
    all.push_back(buffer_of(tensor));
    return tensor.is_sparse() ? tensor : tensor.variable_data();
  }

  template <typename Item>
  std::vector<Item> operator()(const std::vector<Item>& items) {
    std::vector<Item> aliases;
    for (const Item& item : items) aliases.push_back((*this)(item));
    return aliases;
  }

  std::vector<const void*> all;
};

// Calls that start together: one, or those between startCoalescing and endCoalescing.
struct Batch {
  Buffers buffers;
  std::vector<Start> starts;
  std::vector<std::int64_t> sizes;  // Of its collectives.
  Tensors outputs;
};

class Backend final : public c10d::Backend {
 public:
  Backend(BackendPtr gloo, std::chrono::milliseconds timeout)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), timeout_(timeout) {}

  const std::string getBackendName() const override { return "nccl_like"; }
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void setSequenceNumberForGroup() override {}

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("broadcast", &c10d::Backend::broadcast, bytes_of(tensors), tensors, options, tensors);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("all_reduce", &c10d::Backend::allreduce, bytes_of(tensors), tensors, options, tensors);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective("all_reduce", &c10d::Backend::allreduce_coalesced, bytes_of(tensors), tensors, options,
                      tensors);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective("reduce", &c10d::Backend::reduce, bytes_of(tensors), tensors, options, tensors);
  }
  WorkPtr allgather(Lists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return collective("all_gather", &c10d::Backend::allgather, bytes_of(in), flattened(out), options, out,
                      in);
  }
  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions& options) override {
    return collective("all_gather", &c10d::Backend::_allgather_base, bytes_of({in}), {out}, options, out, in);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::AllgatherOptions& options) override {
    return collective("all_gather", &c10d::Backend::allgather_into_tensor_coalesced, bytes_of(in), out,
                      options, out, in);
  }
  WorkPtr gather(Lists& out, Tensors& in, const c10d::GatherOptions& options) override {
    return collective("gather", &c10d::Backend::gather, bytes_of(in), flattened(out), options, out, in);
  }
  WorkPtr scatter(Tensors& out, Lists& in, const c10d::ScatterOptions& options) override {
    return collective("scatter", &c10d::Backend::scatter, bytes_of(out), out, options, out, in);
  }
  WorkPtr reduce_scatter(Tensors& out, Lists& in, const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", &c10d::Backend::reduce_scatter, bytes_of(flattened(in)), out, options,
                      out, in);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", &c10d::Backend::_reduce_scatter_base, bytes_of({in}), {out}, options,
                      out, in);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", &c10d::Backend::reduce_scatter_tensor_coalesced, bytes_of(in), out,
                      options, out, in);
  }
  WorkPtr alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return collective("all_to_all", &c10d::Backend::alltoall, kAnySize, out, options, out, in);
  }

  WorkPtr alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                        std::vector<int64_t>& in_splits, const c10d::AllToAllOptions& options) override {
    // Gloo would say so too late for the script to catch.
    TORCH_CHECK_VALUE(out.is_contiguous() && in.is_contiguous(), "Tensors must be contiguous");
    Batch batch{.sizes = {kAnySize}, .outputs = {out}};
    batch.starts = {[=, out = batch.buffers(out), in = batch.buffers(in)](c10d::Backend& gloo) mutable {
      return gloo.alltoall_base(out, in, out_splits, in_splits, options);
    }};
    return finish_call(submit("all_to_all", kCollectives, std::move(batch)), options);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    // Comparing sizes is a barrier already.
    return finish_call(submit("barrier", kCollectives, {.sizes = {0}}, /*blocks=*/true), options);
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer("send", &c10d::Backend::send, tensors, peer);
  }
  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer("recv", &c10d::Backend::recv, tensors, peer);
  }

  void startCoalescing() override { coalescing_.emplace(); }

  WorkPtr endCoalescing() override {
    Batch batch = std::exchange(coalescing_, std::nullopt).value();
    return submit("coalesced", kCollectives, std::move(batch));
  }

  // NOLINTBEGIN(modernize-use-override): older releases have none of these to override.
  bool supportsCoalescing() const { return true; }
  void setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  void shutdown() { block_on(Device::get().pending(id())); }

  void abort() {
    aborted_ = true;
    Device::get().abort(id());
  }
  // NOLINTEND(modernize-use-override)

 private:
  // Pending calls keep Gloo alive but not this object, whose address a later group may get.
  const void* id() const { return gloo_.get(); }

  template <typename Method, typename Options, typename... Arguments>
  WorkPtr collective(const char* name, Method method, std::int64_t size, Tensors outputs,
                     const Options& options, Arguments&... arguments) {
    Batch batch{.sizes = {size}, .outputs = std::move(outputs)};
    batch.starts = {[method, options, ... aliases = batch.buffers(arguments)](c10d::Backend& gloo) mutable {
      return (gloo.*method)(aliases..., options);
    }};
    return finish_call(submit(name, kCollectives, std::move(batch)), options);
  }

  template <typename Method>
  WorkPtr transfer(const char* name, Method method, Tensors& tensors, int peer) {
    TORCH_CHECK_VALUE(tensors.at(0).is_contiguous(), "Tensors must be contiguous");
    Batch batch{.outputs = tensors};
    batch.starts = {[method, peer, aliases = batch.buffers(tensors)](c10d::Backend& gloo) mutable {
      return (gloo.*method)(aliases, peer, /*tag=*/0);
    }};
    return submit(name, peer, std::move(batch));
  }

  template <typename Options>
  static WorkPtr finish_call(const WorkPtr& work, const Options& options) {
    if (!work || returns_work(options)) return work;
    work->wait();
    return nullptr;
  }

  // Null while coalescing, as with NCCL: the batch has one Work, from endCoalescing.
  WorkPtr submit(const char* name, int queue, Batch batch, bool blocks = false) {
    TORCH_CHECK_WITH(DistBackendError, !aborted_, "nccl_like: the communicator was aborted");
    if (coalescing_) {
      const auto extend = [](auto& list, const auto& more) {
        list.insert(list.end(), more.begin(), more.end());
      };
      extend(coalescing_->buffers.all, batch.buffers.all);
      extend(coalescing_->starts, batch.starts);
      extend(coalescing_->sizes, batch.sizes);
      extend(coalescing_->outputs, batch.outputs);
      return nullptr;
    }
    if (!batch.sizes.empty()) ++sequence_;
    const auto call = std::make_shared<Call>();
    call->name = name;
    call->timeout = timeout_;
    call->buffers = std::move(batch.buffers.all);
    call->run = [gloo = gloo_, starts = std::move(batch.starts), sizes = std::move(batch.sizes),
                 inference = c10::InferenceMode::is_enabled()] {
      const c10::InferenceMode mode(inference);
      for (const std::int64_t size : sizes) insist_on_equal_sizes(*gloo, size);
      std::vector<WorkPtr> works;
      for (const Start& start : starts) works.push_back(start(*gloo));
      for (const WorkPtr& work : works) work->wait();
    };
    Device::get().enqueue(id(), queue, call);
    return c10::make_intrusive<Work>(call, std::move(batch.outputs), blocks);
  }

  BackendPtr gloo_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> aborted_ = false;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::optional<Batch> coalescing_;
};

}  // namespace
}  // namespace nccl_like

PYBIND11_MODULE(_nccl_like, module) {
  using namespace nccl_like;
  at::addGlobalCallback(
      at::RecordFunctionCallback(before_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  module.def("synchronize", &synchronize);
  // In C++, so that a rank that blocks in it has no frame of ours on its stack.
  module.def("synchronize_before", [](const py::object& type, const char* name) {
    const auto method = [original = py::object(type.attr(name))](const py::object& self) {
      synchronize();
      return original(self);
    };
    type.attr(name) = py::cpp_function(method, py::name(name), py::is_method(type));
  });
  module.def("wrap", [](BackendPtr gloo, std::chrono::milliseconds timeout) -> BackendPtr {
    return c10::make_intrusive<Backend>(std::move(gloo), timeout);
  });
}
