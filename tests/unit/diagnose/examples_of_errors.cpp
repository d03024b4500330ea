// For each rule about an error or a death: a job that fires it, and one that nearly does.
#include <algorithm>
#include <csignal>

#include "diagnose/fixture.h"
#include "errors/errors.h"

namespace lockstep::fixtures {
namespace {

using enum ExitState::Kind;

// Rank 1 is about to fail, and the others wait for it.
Fixture one_failing(const std::string& line = "work()") {
  return {line + "\ndist.barrier()", {"2:barrier", "1:compute", "2:barrier"}};
}

Fixture failing_with(const std::string& message, const std::string& type = "RuntimeError",
                     const std::string& path = "1") {
  return one_failing().raising(1, type, message, path);
}

// In capitals, it is no longer the error that is known.
RuleExample by_words(const std::string& rule, const std::string& message) {
  std::string shouted = message;
  std::ranges::transform(shouted, shouted.begin(), [](char letter) {
    return std::islower(letter) != 0 ? std::toupper(letter) : std::tolower(letter);
  });
  return {rule, failing_with(message), failing_with(shouted)};
}

// All that a log holds is one rank's error.
Fixture log_with(const std::string& message, const std::string& type = "", const std::string& path = "1") {
  return Fixture("work()", {"1:sleep", "1:sleep"}).on_record().raising(0, type, message, path);
}

Fixture only_rank_in_log(const std::string& type) {
  return log_with("x", type).with([](Snapshot& snapshot) {
    snapshot.ranks.pop_back();
    snapshot.job.world_size = 0;
  });
}

Fixture told(const std::string& message) {
  return Fixture("work()", {"1:sleep", "1:sleep"}).on_record().with([&](Snapshot& snapshot) {
    Exception words{.message = message};
    identify(words, snapshot.stacks);
    snapshot.events.push_back(job_event_in(words).value_or(JobEvent{}));
  });
}

Fixture in_cpp(const Fixture& job) {
  return job.with([](Snapshot& snapshot) { snapshot.job.versions["libtorch"] = "2.16"; });
}

Fixture killed_with(int signal) {
  return one_failing().ending(1, killed, signal);
}

std::vector<RuleExample> examples_by_words() {
  const std::vector<std::pair<std::string, std::string>> all = {
      {"the-launch-is-wrong/program", "python: can't open file 'trian.py': [Errno 2] No such file"},
      {"the-launch-is-wrong/variables", "environment variable RANK expected, but not set"},
      {"the-launch-is-wrong/local-rank", "train.py: error: unrecognized arguments: --local-rank=1"},
      {"the-launch-is-wrong/no-group", "Default process group has not been initialized"},
      {"a-rank-never-joins/too-few", "Timed out after 601 seconds waiting for clients. 1/2 clients joined."},
      {"the-port-is-in-use/error", "errno: 98 - Address already in use"},
      {"the-software-does-not-fit/handshake", "Message truncated : received 176 bytes instead of 168"},
      {"the-software-does-not-fit/libuv", "use_libuv was requested but PyTorch was built without it"},
      {"the-software-does-not-fit/no-nccl", "Distributed package doesn't have NCCL built in"},
      {"the-software-does-not-fit/driver", "CUDA driver version is insufficient for CUDA runtime version"},
      {"the-software-does-not-fit/fabric-manager", "Error 802: system not yet initialized"},
      {"ranks-have-the-wrong-gpus/no-such-gpu", "CUDA error: invalid device ordinal"},
      {"ranks-have-the-wrong-gpus/shared",
       "invalid usage, NCCL version 2.27.3\nDuplicate GPU detected : rank 1 and rank 0"},
      {"ranks-have-the-wrong-gpus/invalid-usage", "invalid usage, NCCL version 2.14.3"},
      {"the-ranks-cannot-reach-each-other/interface", "Unable to find address for: ib9"},
      {"the-ranks-cannot-reach-each-other/docker-bridge", "Connect to 172.17.0.2<4711> failed"},
      {"the-ranks-cannot-reach-each-other/peer-access",
       "peer access is not supported between these two devices"},
      {"the-ranks-cannot-reach-each-other/nvls", "transport/nvls.cc:244 Cuda failure 1"},
      {"a-faulty-gpu/error", "CUDA error: uncorrectable ECC error encountered"},
      {"a-faulty-gpu/hang", "HW Exception by GPU node-2 reason :GPU Hang"},
      {"a-gpu-kernel-failed/assert", "CUDA error: device-side assert triggered"},
      {"a-gpu-kernel-failed/cuda", "CUDA error: an illegal memory access was encountered"},
      {"a-gpu-kernel-failed/hip", "Memory access fault by GPU node-3"},
      {"a-limit-of-the-host-was-reached/shared-memory", "posix_fallocate failed : No such device"},
      {"a-limit-of-the-host-was-reached/locked-memory", "Call to ibv_reg_mr failed"},
      {"a-limit-of-the-host-was-reached/disk", "[Errno 28] No space left on device"},
      {"a-limit-of-the-host-was-reached/files", "received 0 items of ancdata"},
      {"a-rank-ran-out-of-memory/nccl", "Failed to CUDA calloc 6291456 bytes"},
      {"a-rank-ran-out-of-memory/refused", "DefaultCPUAllocator: can't allocate memory"},
      {"a-rank-ran-out-of-memory/worker-killed", "DataLoader worker (pid 7) is killed by signal: Killed."},
      {"a-rank-ran-out-of-memory/worker-died", "DataLoader worker (pid(s) 7) exited unexpectedly"},
      {"a-rank-ran-out-of-memory/gpu", "CUDA out of memory. Tried to allocate 2.00 GiB"},
      {"a-rank-ran-out-of-memory/gpu-held-by-others",
       "CUDA out of memory. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free. Of the "
       "allocated memory 9.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch"},
      {"a-rank-was-killed-by-a-signal/worker-bus-error",
       "DataLoader worker (pid 7) is killed by signal: Bus error."},
      {"a-rank-was-killed-by-a-signal/worker-terminated",
       "DataLoader worker (pid 7) is killed by signal: Terminated."},
      {"a-rank-was-killed-by-a-signal/heap", "double free or corruption (out)"},
      {"a-gradient-was-ready-twice/error", "Expected to mark a variable ready only once."},
      {"every-rank-raised-the-same-error/fp16", "Current loss scale already at minimum"},
      {"a-model-prepared-twice/error", "fully_shard has already been applied to the following module"},
      {"fsdp-finds-no-layer-to-wrap/error", "Could not find the transformer layer class Block in the model."},
      {"parameters-unused-on-some-ranks/error", "Expected to have finished reduction in the prior iteration"},
      {"different-models-on-different-ranks/error",
       "params[0] appears not to match sizes of the same param in process 0."},
      {"different-models-on-different-ranks/accelerator", "lockstep: the ranks differ in their models"},
      {"a-collective-inside-main_process_first/accelerator", "gather() was called where only some ranks run"},
      {"gathering-tensors-of-different-shapes/error",
       "Cannot apply desired operation due to shape mismatches."},
      {"the-ranks-are-out-of-step/sizes", "op.preamble.length <= op.nbytes. 256 vs 192"},
      {"an-extra-or-skipped-call/fingerprints", "Detected mismatch between collectives on ranks."},
      {"ranks-route-to-different-experts/error",
       "Detected a disagreement on list length between rank0 and rank1"},
      {"the-ranks-cannot-reach-each-other/nothing-gathered", "rank 1 is all-gathering 0 parameters"},
      {"the-ranks-are-out-of-step/misread", "Tried to allocate more than 1EB memory."}};
  std::vector<RuleExample> examples;
  examples.reserve(all.size());
  for (const auto& [rule, message] : all) examples.push_back(by_words(rule, message));
  return examples;
}

}  // namespace

std::vector<RuleExample> examples_of_errors() {
  const Fixture plain = failing_with("'label'", "KeyError");
  const Fixture all_alike = Fixture("work()", {"1:compute", "1:compute"})
                                .raising(0, "KeyError", "'a'")
                                .raising(1, "KeyError", "'a'");
  const Fixture in_finally = Fixture("try:\n    work()\nfinally:\n    dist.barrier()\ndist.all_reduce(x)",
                                     {"5:all_reduce", "4:barrier!handling"})
                                 .raising(1, "KeyError", "'a'", "2");
  const Fixture no_count = failing_with("Rank 1 has 2 params, while rank 0 has inconsistent 0 params.");
  const std::string shapes = "Cannot apply desired operation due to shape mismatches.";
  const std::string none = "Unsupported types (<class 'NoneType'>) passed to `_gpu_gather_one`.";
  const std::string too_large = "Tried to allocate more than 1EB memory.";
  const Fixture lost_peer = log_with("Connection closed by peer");
  const Fixture timed_out = log_with("wait timeout after 600000ms");
  const Fixture term = told("Received 15 death signal, shutting down workers");
  const Fixture time_limit = told("*** JOB 7 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***");
  const Fixture alone = Fixture("dist.barrier()", {"1:barrier", "1:barrier"})
                            .raising(0, "RuntimeError", "Connection closed by peer");
  const Fixture half_seen = alone.with([](Snapshot& snapshot) {
    snapshot.ranks.pop_back();
    snapshot.single_host = false;
  });
  std::vector<RuleExample> examples = {
      {"the-job-was-stopped-from-outside/time-limit", time_limit,
       told("*** JOB 7 CANCELLED AT 2026-01-01 ***")},
      {"the-job-was-stopped-from-outside/pre-emption",
       told("*** JOB 7 CANCELLED AT 2026-01-01 DUE TO PREEMPTION ***"), time_limit},
      {"the-job-was-stopped-from-outside/hangup", told("Received 1 death signal, shutting down workers"),
       term},
      {"the-job-was-stopped-from-outside/ctrl-c", told("Received 2 death signal, shutting down workers"),
       term},
      {"the-job-was-stopped-from-outside/signal", term, time_limit},
      {"a-host-was-lost/told", told("*** JOB 7 CANCELLED AT 2026-01-01 DUE TO NODE FAILURE ***"), time_limit},
      {"a-host-was-lost/silent", half_seen.with([](Snapshot& snapshot) {
         snapshot.silent_hosts = {{"node2", {1}}};
       }),
       half_seen},
      {"the-cause-is-elsewhere/cut-traceback", log_with("x", "KeyError").with([](Snapshot& snapshot) {
         snapshot.ranks[0].exit_state.exception.value().facts.code = ErrorCode::message_cut_off;
       }),
       log_with("the log ends before its message", "KeyError")},
      {"the-cause-is-elsewhere/unseen-rank", half_seen, alone},
      {"the-ranks-cannot-reach-each-other/unknown", alone, half_seen},
      {"the-cause-is-elsewhere/rendezvous",
       log_with("The connection to the C10d store has failed.", "RendezvousConnectionError", "keep_alive"),
       log_with("The connection to the C10d store has failed.", "RendezvousConnectionError")},
      {"the-launch-is-wrong/unknown", log_with("The client socket has timed out after 60s"), timed_out},
      {"the-ranks-cannot-reach-each-other/gloo-address", log_with("Gloo connectFullMesh failed"), lost_peer},
      {"the-ranks-cannot-reach-each-other/infiniband",
       log_with("NET/IB : Got completion from peer 10.0.0.2 with error 12"), log_with("ncclRemoteError")},
      {"the-ranks-cannot-reach-each-other/system-error", log_with("ncclSystemError: System call failed"),
       log_with("ncclRemoteError")},
      {"a-faulty-gpu/nvlink", log_with("Invalid access of peer GPU memory over nvlink"),
       log_with("ncclRemoteError")},
      {"gathering-none/own-loop", failing_with(none, "TypeError", "1>accelerate_gather"),
       failing_with(none, "TypeError")},
      {"gathering-none/trainer", failing_with(none, "TypeError", "1>samples>accelerate_gather"),
       failing_with(none, "TypeError", "1>accelerate_gather")},
      {"a-rank-is-stopped-or-in-a-debugger/quit", failing_with("", "BdbQuit"), plain},
      {"gathering-tensors-of-different-shapes/error-in-trainer",
       failing_with(shapes, "RuntimeError", "1>evaluation"), failing_with(shapes)},
      {"generation-ends-at-different-lengths/misread", failing_with(too_large, "RuntimeError", "1>trl"),
       failing_with(too_large)},
      {"the-ranks-cannot-reach-each-other/misread-count", no_count, no_count.on_record()},
      {"a-collective-hidden-in-a-helper/misread-count", no_count.on_record(), no_count},
      {"the-cause-is-elsewhere/ras", log_with("Communicator ranks have different AllReduce operation counts"),
       timed_out},
      {"the-cause-is-elsewhere/server", log_with("RPC call to execute_model timed out."), timed_out},
      {"the-cause-is-elsewhere/watchdog", log_with("ProcessGroupNCCL's watchdog got stuck for 480 seconds"),
       timed_out},
      {"one-rank-is-busy-for-too-long/exit-barrier",
       log_with("wait timeout after 300000ms", "DistStoreError", "exit_barrier"), timed_out},
      {"an-error-hidden-by-clean-up/call", in_finally, plain},
      {"a-rank-ran-out-of-memory/kernel", killed_with(SIGKILL).with([](Snapshot& snapshot) {
         snapshot.ranks[1].exit_state.out_of_memory = true;
       }),
       killed_with(SIGKILL)},
      {"a-rank-ran-out-of-memory/sigkill", killed_with(SIGKILL), killed_with(SIGSEGV)},
      {"a-rank-was-killed-by-a-signal/bus-error", killed_with(SIGBUS), killed_with(SIGSEGV)},
      {"a-rank-was-killed-by-a-signal/crash", killed_with(SIGSEGV), killed_with(SIGXCPU)},
      {"a-rank-was-killed-by-a-signal/crash-at-line",
       killed_with(SIGSEGV).with([](Snapshot& snapshot) { snapshot.ranks[1].exit_state.stack = 1; }),
       killed_with(SIGSEGV)},
      {"a-rank-was-killed-by-a-signal/accelerator", in_cpp(killed_with(SIGSEGV)), killed_with(SIGSEGV)},
      {"a-rank-was-killed-by-a-signal/other", killed_with(SIGXCPU), plain},
      {"one-rank-raised-an-error/raised", plain, all_alike},
      {"one-rank-raised-an-error/exited", one_failing().ending(1, finished, 3),
       one_failing().ending(1, finished, 0)},
      {"one-rank-raised-an-error/unknown", one_failing().ending(1, raised, 0), all_alike},
      {"every-rank-raised-the-same-error/unknown", all_alike, plain},
      {"every-rank-raised-the-same-error/one-shown", only_rank_in_log("KeyError"),
       only_rank_in_log("NameError")},
      {"the-cause-is-elsewhere/lost-peer", lost_peer, timed_out},
      {"the-cause-is-elsewhere/stopped", killed_with(SIGABRT).on_record(), killed_with(SIGABRT)},
      {"the-cause-is-elsewhere/exit-status", one_failing().ending(1, finished, 1).on_record(),
       one_failing().ending(1, finished, 1)},
  };
  std::ranges::move(examples_by_words(), std::back_inserter(examples));
  return examples;
}

}  // namespace lockstep::fixtures
