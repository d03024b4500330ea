#include "errors/errors.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "errors/numbers.h"

namespace lockstep {
namespace {

using enum ErrorKind;
using enum ErrorCode;
using errors::number_after;
using Names = std::initializer_list<std::string_view>;

constexpr std::nullopt_t kNoKind = std::nullopt;

// How nccl2 begins each line that it logs.
constexpr std::string_view kNccl2 = "[TC]";

// The first row that a message holds decides its kind.
constexpr auto kKnownErrors = std::to_array<KnownError>({
    {"ECC error encountered", hardware, gpu_failed},
    {"uncorrectable NVLink error", hardware, gpu_failed},
    {"fallen off the bus", hardware, gpu_failed},
    {"GPU is lost", hardware, gpu_failed},
    // From nvidia-smi, which may list a GPU that the job does not use.
    {"Unable to determine the device handle for GPU", hardware, gpu_failed, "", true},
    {"reason :GPU Hang", hardware, gpu_hang},
    {"DUE TO NODE FAILURE", hardware, lost_host},
    {"Node failure on", hardware, lost_host},

    {"DUE TO TIME LIMIT", interruption, time_limit},
    {"DUE TO PREEMPTION", interruption, preemption},
    {"DUE TO JOB REQUEUE", interruption, requeue},
    {" CANCELLED AT ", interruption, cancellation},
    {"PBS: job killed: walltime", interruption, time_limit},
    {"TERM_RUNLIMIT: job killed", interruption, time_limit},
    {"TERM_PREEMPT: job killed", interruption, preemption},
    {"TERM_OWNER: job killed", interruption, removal},
    {"TERM_ADMIN: job killed", interruption, removal},
    {"death signal, shutting down workers", interruption, signal},
    {"is killed by signal: Hangup", interruption, signal},

    {"Unexpected bus error encountered in worker", own, worker_bus_error},
    {"Memory access fault by GPU", own, hip_memory_fault},
    {"double free or corruption", own, heap_damaged},
    {"free(): invalid ", own, heap_damaged},
    {"corrupted size vs. prev_size", own, heap_damaged},
    {": error: unrecognized arguments: ", own},
    {": error: the following arguments are required", own},
    {": error: argument -", own},
    {": error: ambiguous option: ", own},
    {": error: one of the arguments ", own},
    {"can't open file '", own, program_not_found, "': [Errno "},
    {": No module named ", own, program_not_found, "bin/python"},

    {"ddress already in use", setup, port_in_use},
    {"EADDRINUSE", setup, port_in_use},
    {"Unable to find address for", setup, no_interface},
    {"Unable to find interface for", setup, no_interface},
    {"no socket interface found", setup, no_interface},
    {"Duplicate GPU detected", setup, shared_gpu},
    {"Multiple Ranks are using the same GPU", setup, shared_gpu},
    {"Failed to initialize NCCL communicator: invalid usage", setup, nccl_invalid_usage},
    {"Failed to get NCCL unique ID", setup},
    {"seconds waiting for clients", setup, too_few_joined},
    {"Waiting in store based barrier", setup, too_few_joined},
    {"Timed out initializing process group", setup},
    {"The client socket has timed out after", setup},

    // With a capital, it is NCCL's handshake and no tensor.
    {"Message truncated : received", setup, nccl_handshake},
    {"has inconsistent 0 params", misread_bytes, misread_parameter_count},
    {"has inconsistent -", misread_bytes, misread_parameter_count},
    {"value cannot be converted to type int without overflow", misread_bytes, misread_parameter_count},
    {"more than 1EB", misread_bytes, misread_size},
    {"Storage size calculation overflowed", misread_bytes, misread_size},

    {"lockstep: the ranks differ", library_check, accelerator_ranks_differ},
    {"appears not to match sizes of the same param", library_check, ddp_shapes_differ},
    {"appears not to match strides of the same param", library_check, ddp_shapes_differ},
    {"DDP expects same model across all ranks", library_check, ddp_counts_differ},
    {"Detected mismatch between collectives on ranks", library_check, fingerprints_differ},
    {"Cannot apply desired operation due to shape mismatches", library_check, accelerate_shapes_differ},
    {"between rank0 and rank", library_check, zero_order_differs},
    {"op.preamble.length <= op.nbytes", library_check, backend_sizes_differ},
    {"collective mismatch error", library_check, backend_sizes_differ},
    {"essage truncated : receiv", library_check, backend_sizes_differ},
    {"order differs across ranks", library_check},
    {"Mismatched collective detected", library_check},
    // torchfrtrace.
    {"Input/output mismatch in the collective", library_check},
    {"Error type: COLLECTIVE_TYPE_MISMATCH", library_check},
    {"Error type: COLLECTIVE_DTYPE_MISMATCH", library_check},
    {"Error type: SIZE_OR_SYNTAX_MISMATCH", library_check},
    {"Error type: COLLECTIVE_STATE_MISMATCH", timeout},

    {"collective operation timeout", timeout},
    {"timed out in blocking wait", timeout},
    {"Operation timed out after", timeout, other, kNccl2},
    {"due to timeout", timeout, other, kNccl2},
    {"NCCL operation timed out", timeout},
    {"Work timed out during finalize", timeout},
    // nccl2 joins two phrases, as in "NCCL split failed timed out after 600000 ms".
    {" failed timed out after ", timeout, other, "NCCL"},
    {"NCCL communicator timed out after ", timeout},
    {"during reconfigure timed out after ", timeout},
    {"did not complete during reconfigure", timeout},
    {"NCCL Async Error: timeout", timeout},
    {"sync error on rank ", timeout, other, ": timeout"},
    {"watchdog got stuck for", timeout, watchdog_stuck},
    {"Heartbeat monitor timed out", timeout, watchdog_stuck},
    {"failed to pass monitoredBarrier", timeout},
    {"ms for recv operation to complete", timeout},
    {"ms for send operation to complete", timeout},
    {"wait timeout after", timeout},
    {"Socket Timeout", timeout},
    // Other backends, inference servers and NCCL's RAS.
    {"Work ran time out after", timeout},
    {"Getting socket times out", timeout},
    {"DeepEP error: timeout", timeout, foreign_timeout},
    {"DeepEP error: CPU recv timeout", timeout, foreign_timeout},
    {"DeepEP timeout check failed", timeout, foreign_timeout},
    {"RPC call to ", timeout, server_timeout, " timed out"},
    {"atchdog timeout (self.watchdog_timeout", timeout, server_timeout, "", true},
    {"No available shared memory broadcast block found", timeout, server_timeout, "", true},
    {"Missing communicator data from", timeout, foreign_timeout, "", true},
    {"Communicator ranks have different ", timeout, ras_counts_differ, "operation counts", true},

    {"peer GPU memory over nvlink", network, nvlink_access},
    {"Got completion from peer", network, infiniband_transfer},
    {"Got completion with error", network, infiniband_transfer},
    // libfabric, NCCL's plugin for it, and NVSHMEM.
    {"Unable to write to EQ: ", network},
    {"NET/OFI Unable to register memory", network},
    {"NET/OFI Request completed with error", network},
    {"connect EPS failed", network},
    {"ibv_modify_qp failed", network, other, "non-zero status"},
    {"Net : Call to ", network},
    {"Net : Connect to ", network},
    {"socketStartConnect: ", network},
    {"socketPollConnect: ", network},
    {" shared memory segment /dev/shm/nccl-", network, no_shared_memory},
    {"ncclSystemError", network, nccl_system_error},
    {"ncclRemoteError", network},
    {"ncclInternalError", network, nccl_system_error},
    {"unhandled system error, NCCL version", network},
    {"unhandled system error (run with", network},
    {"remote process exited or there was a network error", network},
    {"please report this issue to the NCCL developers", network},

    {"Connection closed by peer", peer_left},
    {"Connection closed by remote peer", peer_left},
    {"got error: Connection reset by peer", peer_left},
    {"Read error [", peer_left},
    {"failed : Broken pipe", peer_left},
    {"Did the remote server shutdown or crash", peer_left},
    {" considered dead", peer_left, other, "job process"},

    {"gloo/transport/", secondary},
    {"Gloo connectFullMesh failed", secondary, gloo_connect},
    {"Application timeout caused pair closure", secondary},
    {"monitoredBarrier", secondary},
    {"NCCL communicator was aborted", secondary},
    {"ncclUniqueId from", secondary},
    {"Some NCCL operations have failed or timed out", secondary},

    // After all that NCCL may give as their reason.
    {"ncclUnhandledCudaError", own},
    {"ncclInvalidUsage", own},
    {"ncclInvalidArgument", own},
    {"unhandled cuda error (run with", own},
    {"invalid usage (run with", own},
    {"invalid argument (run with", own},
    {" event query: ", own, other, "CUDA error during"},

    // nccl2's words around a reason, where that is none of the above.
    {"NCCL Async Error", secondary},
    {"sync error on rank ", secondary, other, kNccl2},
    {"Aborting process on rank ", secondary, other, kNccl2},
    {"NCCL operation failed", secondary},
    {"NCCL operation was cancelled", secondary},
    {"commRevoke failed", secondary},

    {"expected, but not set", kNoKind, launcher_variables_missing},
    {"unrecognized arguments: --local-rank", kNoKind, local_rank_argument},
    {"unrecognized arguments: --local_rank", kNoKind, local_rank_argument},
    {"Default process group has not been initialized", kNoKind, no_process_group},
    {"use_libuv was requested", kNoKind, no_libuv},
    {"have NCCL built in", kNoKind, no_nccl},
    {"driver version is insufficient", kNoKind, old_driver},
    {"driver on your system is too old", kNoKind, old_driver},
    {"system not yet initialized", kNoKind, no_fabric_manager},
    {"invalid device ordinal", kNoKind, no_such_gpu},
    {"store based barrier", kNoKind, too_few_joined},
    {"where only some ranks run", kNoKind, accelerator_call_on_some_ranks},
    {"transport/nvls", kNoKind, nvls_failed},
    {"/dev/shm/nccl-", kNoKind, no_shared_memory},
    {"shared memory segment nccl-", kNoKind, no_shared_memory},
    {"posix_fallocate failed", kNoKind, no_shared_memory},
    {"Call to ibv_reg_mr", kNoKind, no_locked_memory},
    {"Call to ibv_create_", kNoKind, no_locked_memory},
    {"peer access is not supported", kNoKind, no_peer_access},
    {"onnect to 172.17.", kNoKind, docker_bridge},
    {"connectFullMesh failed", kNoKind, gloo_connect},
    {"] connect [", kNoKind, gloo_connect},
    {"invalid usage, NCCL version 2.", kNoKind, nccl_invalid_usage},
    {"Cuda failure 2 'out of", kNoKind, nccl_out_of_memory},
    {"Cuda failure 'out of memory", kNoKind, nccl_out_of_memory},
    {"Failed to CUDA calloc", kNoKind, nccl_out_of_memory},
    {"DefaultCPUAllocator: ", kNoKind, host_out_of_memory},
    {"[Errno 12] Cannot allocate", kNoKind, host_out_of_memory},
    {"std::bad_alloc", kNoKind, host_out_of_memory},
    {"No space left on device", kNoKind, disk_full},
    {"Disk quota exceeded", kNoKind, disk_full},
    {"PytorchStreamWriter failed writing", kNoKind, disk_full},
    {"Too many open files", kNoKind, too_many_files},
    {"items of ancdata", kNoKind, too_many_files},
    {"mark a variable ready only once", kNoKind, gradient_ready_twice},
    {"marked as ready twice", kNoKind, gradient_ready_twice},
    {"loss scale already at minimum", kNoKind, fp16_overflow},
    {"device-side assert", kNoKind, cuda_device_assert},
    {"illegal memory access", kNoKind, cuda_kernel_error},
    {"CUDA error: unspecified", kNoKind, cuda_kernel_error},
    {"CUDA error: unknown", kNoKind, cuda_kernel_error},
    {"misaligned address", kNoKind, cuda_kernel_error},
    {"illegal instruction", kNoKind, cuda_kernel_error},
    {"ECC error", kNoKind, gpu_failed},
    {"has already been applied to", kNoKind, sharded_twice},
    {"to not already have FSDP applied", kNoKind, sharded_twice},
    {"'DistributedDataParallel' object has no attribute", kNoKind, ddp_lacks_attribute},
    {"Could not find the transformer layer class", kNoKind, no_layer_to_wrap},
    {"Expected to have finished reduction", kNoKind, unused_parameters},
    {"has parameters that were not used", kNoKind, unused_parameters},
    {"is killed by signal: Killed", kNoKind, worker_killed},
    {"CUDA out of memory", kNoKind, cuda_out_of_memory},
    {"HIP out of memory", kNoKind, cuda_out_of_memory},
    {"CUDA error: out of memory", kNoKind, cuda_out_of_memory},
    {"is killed by signal: Bus error", kNoKind, worker_bus_error},
    {"is killed by signal: Terminated", kNoKind, worker_terminated},
    {") exited unexpectedly", kNoKind, worker_died},
    {"is killed by signal: ", kNoKind, worker_died},
});

bool holds(std::string_view text, const KnownError& known) {
  return contains(text, known.text) && contains(text, known.along_with);
}

bool passes_through(std::span<const Frame> stack, Names functions) {
  return std::ranges::any_of(
      stack, [&](const Frame& frame) { return is_among<std::string_view>(frame.function, functions); });
}

void take_as(ErrorFacts& facts, ErrorKind kind, ErrorCode code) {
  facts.kind = kind;
  facts.code = code;
}

std::optional<std::uint64_t> signal_in(std::string_view type, std::string_view message) {
  if (type == "KeyboardInterrupt" || contains(message, "SIGINT")) return SIGINT;
  if (contains(message, "SIGHUP") || contains(message, "signal: Hangup")) return SIGHUP;
  if (type == "SIGTERMException" || contains(message, "SIGTERM")) return SIGTERM;
  const auto number = number_after(message, "got signal: ");
  return number ? number : number_after(message, "Received ");
}

void refine_by_type(std::string_view type, std::string_view message, ErrorFacts& facts) {
  const bool is_unknown = symptom_in(message) == nullptr;
  if (is_among(type, {"KeyboardInterrupt", "SIGTERMException", "SignalException"})) {
    take_as(facts, interruption, ErrorCode::signal);
  } else if (type == "lockstep::PeerError" || (type == "DistError" && message.starts_with("lockstep:"))) {
    take_as(facts, secondary, other);
  } else if (type.starts_with("Rendezvous")) {
    if (is_unknown) facts.kind = setup;
    if (type == "RendezvousTimeoutError") facts.code = too_few_joined;
    if (type == "RendezvousConnectionError") facts.code = rendezvous_lost;
  } else if (is_unknown && (type == "DistStoreError" || type == "DistNetworkError")) {
    const bool is_cut = contains(message, "Broken pipe") || contains(message, "reset by peer");
    facts.kind = type == "DistNetworkError" && is_cut ? peer_left : secondary;
  } else if (type == "OutOfMemoryError") {
    facts.code = std::min(facts.code, cuda_out_of_memory);
  } else if (type == "BdbQuit") {
    facts.code = debugger_quit;
  } else if (is_among(type, {"AttributeError", "ImportError", "ModuleNotFoundError", "NameError",
                             "SyntaxError", "TypeError"})) {
    // A None, on the other hand, often comes from one rank's data or role.
    if (!contains(message, "NoneType")) facts.code = std::min(facts.code, mistake_in_code);
  }
}

void refine_by_numbers(std::string_view type, std::string_view message, ErrorFacts& facts) {
  constexpr std::uint64_t kMostParameterTensors = 999'999;
  const bool is_about_a_size = contains(message, "to allocate") || contains(message, "negative dimension");
  if (facts.code == ErrorCode::signal) {
    facts.number = signal_in(type, message);
  } else if (number_after(message, "has inconsistent ") > kMostParameterTensors) {
    take_as(facts, misread_bytes, misread_parameter_count);
  } else if (facts.code == ddp_counts_differ) {
    facts.number = number_after(message.substr(message.find("DDP expects")), " has ");
  } else if (const auto size = errors::absurd_size_in(message);
             size && (is_about_a_size || facts.code == misread_size)) {
    take_as(facts, misread_bytes, misread_size);
    facts.number = size;
  } else if (facts.code == cuda_out_of_memory && errors::is_gpu_held_by_others(message)) {
    facts.code = gpu_held_by_others;
  }
}

void refine_by_stack(const Exception& error, std::span<const Frame> stack, ErrorFacts& facts) {
  if (stack.empty() || facts.kind == interruption) return;
  const std::string& message = error.message;
  const std::string& file = stack.back().file;
  if (passes_through(stack, {"num_nodes_waiting", "_keep_alive"})) {
    facts.kind = network;
  } else if (passes_through(stack, {"_exit_barrier"})) {
    facts.code = exit_barrier;
  } else if (facts.code == misread_parameter_count && !contains(message, "has inconsistent") &&
             !contains(file, "distributed")) {
    take_as(facts, own, other);
  } else if (contains(message, "Invalid mt19937 state") && passes_through(stack, {"synchronize_rng_state"})) {
    take_as(facts, misread_bytes, misread_generator_state);
  } else if (error.type == "TimeoutError" && file.ends_with("/shm_broadcast.py")) {
    take_as(facts, timeout, server_timeout);
  } else if (is_among(error.type, {"UnpicklingError", "EOFError"}) &&
             passes_through(stack, {"_tensor_to_object"})) {
    take_as(facts, misread_bytes, misread_object);
  } else if (contains(message, "to allocate") &&
             passes_through(stack.last(1), {"all_gather_object", "gather_object", "broadcast_object_list"})) {
    take_as(facts, misread_bytes, misread_size);
  } else if (contains(message, "NoneType") && file.ends_with("/accelerate/utils/operations.py") &&
             passes_through(stack, {"gather", "_gpu_gather"})) {
    facts.code = gathered_none;
  } else if (passes_through(stack, {"init_process_group", "_rendezvous", "next_rendezvous"})) {
    facts.is_from_start = facts.kind != hardware;
  }
  facts.is_from_data_worker = facts.is_from_data_worker || passes_through(stack, {"_try_get_data"});
}

}  // namespace

std::span<const KnownError> known_errors() {
  return kKnownErrors;
}

const KnownError* symptom_in(std::string_view text) {
  const auto* found = std::ranges::find_if(
      kKnownErrors, [&](const KnownError& known) { return known.kind && holds(text, known); });
  return found == kKnownErrors.end() ? nullptr : found;
}

ErrorFacts facts_of(std::string_view type, std::string_view message) {
  ErrorFacts facts{.is_from_device = contains(message, "CUDA error"),
                   .is_from_nccl2 = contains(message, kNccl2),
                   .is_nccl_warning = type.empty() && contains(message, "NCCL WARN"),
                   .is_from_data_worker = contains(message, "DataLoader worker"),
                   .tells_of_timeout = contains(message, "imed out") || contains(message, "imeout") ||
                                       contains(message, "monitoredBarrier")};
  if (const KnownError* symptom = symptom_in(message)) facts.kind = symptom->kind.value_or(own);
  for (const KnownError& known : kKnownErrors) {
    if (known.code < facts.code && holds(message, known)) facts.code = known.code;
  }
  // No rank gathers no parameters: that is a table that nothing was written to.
  if (contains(message, "is all-gathering 0 parameters")) take_as(facts, misread_bytes, nothing_gathered);
  if (facts.code == ddp_lacks_attribute && contains(message, "attribute 'module'")) facts.code = other;
  refine_by_type(type, message, facts);
  refine_by_numbers(type, message, facts);
  facts.is_from_start =
      facts.kind == setup || (!is_among(facts.kind, {timeout, interruption, hardware}) &&
                              is_among(facts.code, {launcher_variables_missing, no_libuv, no_nccl, old_driver,
                                                    no_fabric_manager, no_peer_access, gloo_connect}));
  return facts;
}

void identify(Exception& exception, std::span<const Stack> stacks) {
  exception.facts = facts_of(exception.type, exception.message);
  refine_by_stack(exception, stacks[exception.stack], exception.facts);
  if (exception.facts.kind == network && exception.facts.code == rendezvous_lost)
    exception.facts.is_from_start = false;
  for (Exception& earlier : exception.earlier) identify(earlier, stacks);
}

std::optional<JobEvent> job_event_in(const Exception& exception) {
  const ErrorFacts& facts = exception.facts;
  if (facts.code > ErrorCode::signal) return std::nullopt;
  constexpr std::size_t kLongestName = 80;
  constexpr std::string_view kLost = "Node failure on ";
  const std::string& message = exception.message;
  JobEvent event{.code = facts.code, .signal = static_cast<int>(facts.number.value_or(0) % 256)};
  if (const std::size_t at = message.find(kLost); at != std::string::npos)
    event.host = message.substr(at + kLost.size(), kLongestName);
  if (facts.code != ErrorCode::signal && event.host.empty())
    event.scheduler = contains(message, "PBS") ? "PBS" : contains(message, "TERM_") ? "LSF" : "SLURM";
  return event;
}

}  // namespace lockstep
