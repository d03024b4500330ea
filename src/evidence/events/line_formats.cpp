#include "evidence/events/line_formats.h"

#include <vector>

namespace lockstep::evidence {
namespace {

using enum Meaning;

std::vector<LineFormat> make_table() {
  const std::string rank = R"((\d{1,6})\b)";
  const std::string ranks = R"(\[([\d,\s]+)\])";
  // Torch 1.9 and 1.10 print no number, and sizes came with 2.1. A field counts only with the comma after
  // it, as the line may be cut anywhere.
  const std::string work =
      R"(Work[NH]CCL\((?:SeqNum=(\d+),~)?(?:OpType=(\w+),~)?(?:NumelIn=(\d+),~NumelOut=(\d+),~)?)"
      R"((?:(?:\w+=\[[^\]]*\],~)?Timeout\(ms\)=(\d+)\))?)";
  // "[PG 0 Rank" in 2.3, "[PG 0 (default_pg) Rank" in 2.4, and "[PG ID 0 PG GUID 0(default_pg) Rank" since.
  const std::string group = R"(\[(?:PG~(?:ID~)?(\d+)(?:~PG~GUID~([\w:.-]+))?~(?:\(([^)]*)\))?)?~Rank~\d+\])";
  const std::string counters =
      R"(.*?[Ll]ast~enqueued~(?:NCCL~)?work:~(-?\d+),(?:.*?last~completed~(?:NCCL~)?work:~(-?\d+))?)";
  const std::string deaths =
      "(Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|"
      "Floating[- ]point exception)";
  return {
      // NCCL's watchdog.
      {timed_out_work, "WorkNCCL(", R"(operation~timeout:~)" + work},
      {timed_out_work, "WorkNCCL(", work + R"(~timed~out~in~blocking~wait)"},
      {timed_out_work, "WorkHCCL(", R"(operation~timeout:~)" + work},
      {timed_out_unnamed, "Work ran time out after", R"(Work~ran~time~out~after~\d+~milli)"},
      {failed_work, "last enqueued", group + R"(.*?at~(?:NCCL~)?work(?:~sequence~id)?:~(\d+))" + counters},
      {dump_signal, "dump signal", group + R"(.*?dump~signal.*?from~(?:rank~)" + rank + "|this)" + counters},
      {failed_work, "thread terminated with exception", group + R"(~Process~group~watchdog.*?SeqNum=(\d+),)"},
      {trace_of_timeout, "WorkNCCL::checkTimeout(", "checkTimeout"},
      {trace_of_timeout, "Exception raised from checkTimeout", "checkTimeout"},
      {stack_of_work, "Stack trace of the failed collective:", "collective:"},
      {frame_of_work, "-packages/", R"(^~#\d+ (.+) from (.+):(\d+)$)", stack_of_work},

      // nccl2, which names no call.
      {timed_out_unnamed, "Operation timed out after", R"(\[TC\]\S*~Operation~timed~out)"},
      {timed_out_unnamed, "due to timeout", R"(\[TC\]\S*~Aborting~process)"},
      {dump_began, "dumping trace on collective failure", "FlightRecorderHook:"},
      {async_error, "sync error on rank ", R"(\[TC\])"},
      {may_recover, "(reconfigurable mode)", R"(\[TC\])"},
      {nccls_reason, "NCCL Last Error:", R"(^~NCCL~Last~Error:~(\S.*))"},

      // The watchdog's desync report.
      {lagging_ranks, "but didn't join", ranks + R"(~finished~collective~#(\d+))"},
      {lagging_ranks, "are the lagging ranks", ranks + R"(~are~the~lagging~ranks.*never~joined)"},
      {calls_of_ranks, "ed ranks:", R"(#(\d+)~(?:started|finished)~ranks:)"},
      {ranks_at_call, "] started ", ranks + R"(~(started|finished)~([A-Z_]+)$)", calls_of_ranks},

      // Checks across ranks.
      {absent_at_barrier, "failed to pass monitoredBarrier", R"(Ranks?~(\d[\d,\s]*)failed~to~pass)"},
      {came_to_barrier, "successfully reached monitoredBarrier", "Rank~" + rank + "~successfully"},
      // Sends and receives have keys such as '2:3', and then rank 0 is not who is awaited.
      {no_communicator, "ncclUniqueId from",
       R"(\[)" + rank + R"(\]~is~setting~up~NCCL.*key~'[^':]*'.*got~error:.*(?i:time~out|timed~out))"},
      {fingerprint, "Detected mismatch between collectives",
       "Rank~" + rank +
           R"(~is~running~(?:inconsistent~)?collective:~CollectiveFingerPrint\((?:SequenceNumber=(\d+),?~)?)"
           R"(OpType=([A-Z_]+)(?:,~TensorShape=\[([\d,\s]*)\],~TensorDtypes=\[?(\w+))?)"},
      {checked_operation, "accelerate.utils.operations.", R"(Operation:.*operations\.(\w+))"},
      {checked_shape, "- Process ", "- Process " + rank + R"(:~([\[({].*))"},

      // NCCL's RAS.
      {ras_report, "Job summary", "^~Job summary$"},
      {ras_size, "per process", R"(^~\d+\s+\d+\s+\d+\s+\d+\s+(\d{1,6})$)", ras_report},
      {ras_item, ") MISMATCH", R"(#\d+-\d+ \((\w{1,32})\) MISMATCH)"},
      {ras_counts, "Communicator ranks have different ",
       R"(Communicator ranks have different (\w{1,32}) operation counts)"},
      {ras_ranks_at, " ranks have launched up to", R"((\d{1,6}) ranks have launched up to operation (\d+))"},
      {ras_ranks_at, " ranks have not launched any", R"((\d{1,6}) ranks have not launched any)"},
      {ras_rank_at, " has launched up to", "Rank " + rank + R"( has launched up to operation (\d+))"},
      {ras_rank_at, " has not launched any", "Rank " + rank + " has not launched any"},
      {ras_member, " managed by process ", "Rank " + rank + " -- GPU"},
      // torchfrtrace.
      {unjoined_call, "Not all ranks joining collective", R"(collective[,:] (?:sequence number: )?(\d+))"},
      {other_finding, "ollective sequence number: ", "ollective sequence number"},
      {field_of_finding, "missing ranks: ", R"(^(group info|collective|missing ranks|expected ranks): (.+))",
       unjoined_call},
      {frame_of_finding, "collective stack trace:", R"(^~(\S+) at (\S+):(\d+)$)", unjoined_call},
      // Errors outside tracebacks.
      {nccl_warning, "NCCL WARN ", "NCCL WARN"},
      {port_down, "port error", R"(NET/IB\w*~:~(?:(\w{1,32}:\d{1,3})~)?Got~[a-z -]{0,24}event~:~port error)"},
      {waiting_to_form, "Waiting in store based barrier", R"(world_size=)" + rank},
      {last_nccl_error, "Last error:", "Last error:$"},
      {error_was_fatal, "HYDRA_FULL_ERROR=1 for a complete", "HYDRA"},
      {native_error, "what():  ", R"(what\(\):~(.+))"},
      {native_error, "terminated with exception: ", R"(terminated~with~exception:~(.+))"},

      // What NCCL's backend says as Python shuts down.
      {finished, "was not called before program exit", "program~exit"},
      {finished, "process group has NOT been destroyed", "been~destroyed"},

      // torchrun.
      {stopping_worker, "closing signal", R"(Sending~process~(\d+)~closing)"},
      {first_failure, "failed (exitcode",
       R"(\(exitcode:~(-?\d+)\)~local_rank:~)" + rank + R"(~\(pid:~(\d+)\))"},
      {some_rank_ended, "errors.ChildFailedError", R"(errors\.ChildFailedError:$)"},
      {table_section, "Root Cause", R"((Root Cause)(?: \(first observed failure\))?:$)"},
      {table_section, "Failures:", R"(\b(Failures):$)"},
      {table_host, "host      :", R"(\bhost\s+: (\S+)$)"},
      {table_rank, "(local_rank: ", R"(\brank~:~)" + rank + R"(~\(local_rank:~)" + rank},
      {table_status, "exitcode", R"(\bexitcode~:~(-?\d+)~\(pid:~(\d+)\))"},
      {start, "Setting OMP_NUM_THREADS environment variable", "(Setting)"},
      {restart, "will restart worker group", "will restart"},
      {lost_store, "failed to send a keep-alive heartbeat", "heartbeat"},
      {lost_store, "Did the remote server shutdown", "Did the"},
      {lost_store, "TCPStore server has shut down too early", "too early"},
      {start, "Starting elastic_operator", "Starting"},
      {workers_per_host, "nproc_per_node", R"(--nproc_per_node['",=\s]+)" + rank},
      {workers_per_host, "nproc-per-node", R"(--nproc-per-node['",=\s]+)" + rank},

      // mp.spawn, Lightning and DeepSpeed.
      {spawned_raised, "terminated with the following error", "Process~" + rank + "~terminated"},
      {spawned_ended, " terminated with ",
       "process~" + rank + R"(~terminated~with~(?:signal~(SIG\w+)|exit~code~(\d+)))"},
      {rank_ended, "Child process with PID", R"(Child~process~with~PID~\d+~terminated~with~code~(-?\d+))"},
      {some_rank_ended, "exits with return code", R"(exits~with~return~code~=~(-?\d+))"},
      {worker_started, "spawned with command", R"(process~(\d+)~spawned.*--local_rank=)" + rank},
      {worker_finished, " exits successfully", R"(Process~(\d+)~exits)"},
      {start, "WORLD INFO DICT", "WORLD"},
      {world_size, "dist_world_size=", "dist_world_size=" + rank},
      {world_size, "All distributed processes registered", "Starting with " + rank},

      // Ray and vLLM. vLLM ends its workers with SIGTERM when all is well.
      {some_rank_died, "A worker died or was killed", "A~worker~died"},
      {some_rank_died, "The actor died unexpectedly", R"(^ray\.exceptions\.\w+:~The~actor~died)"},
      {some_rank_died, "died unexpectedly, shutting down", R"(Worker~proc~\S+~died)"},
      {some_rank_ended, " died, exit code: ", R"(died,~exit~code:~(-[4-9]|-11|[1-9]\d*)(?:\D|$))"},
      {out_of_memory, "node running low on memory", "killed~due~to"},
      {out_of_memory, "killed due to memory pressure", "killed~due~to"},

      // MPI.
      {mpi_rank_killed, "noticed that process rank",
       "process~rank~" + rank + R"(~with~PID~\w+~on~node~(\S+)~exited(?:~on~signal~(\d+))?)"},
      {mpi_process_name, "Process name: [", R"(Process name: \[.*,)" + rank + R"(\]$)"},
      {mpi_process_name, "MPI_ABORT was invoked",
       "on~rank~" + rank + "~in~communicator~(?:MPI_COMM_WORLD|.*DUP~FROM~0$)"},
      {some_rank_ended, "with errorcode ", R"(with errorcode (-?\d+)\.$)"},
      {lost_host, "Remote daemon: ", R"(Remote daemon: \S+ on node (\S+)$)"},
      {some_rank_ended, "Exit code:    ", R"(Exit code:\s+(\d+)$)"},
      {some_rank_ended, "KILLED BY SIGNAL", R"(()KILLED BY SIGNAL: (\d+))"},
      {some_rank_ended, "WITH THE EXIT STRING", R"(()\(signal (\d+)\))"},
      {some_rank_ended, "EXIT CODE: ", R"(=\s+EXIT CODE: (\d+))"},
      {crashed, "Signal: ", "^Signal: " + deaths},
      {crashed, "*** End of error message ***", "End"},
      {crashed, "Caught signal ", R"(Caught signal \d+ \()" + deaths},
      {crashed, "Fatal Python error: ", "Fatal Python error: " + deaths},
      {crashed, "! Segfault encountered !", "^!+ (Segfault) encountered"},
      {crashed, " received at time=", R"(\*\*\* (SIG(?:SEGV|BUS|ABRT|ILL|FPE)) received)"},
      {crashed_thread, "(most recent call first):", R"(^(Current )?[Tt]hread 0x)"},
      {frame_of_crash, "\", line ", R"re(^~File "([^"]+)", line (\d+) in (\S+)$)re", crashed_thread},

      // Schedulers, shells and other wrappers.
      {out_of_memory, "oom-kill event", "Detected"},
      {out_of_memory, "oom_kill event", "Detected"},
      {out_of_memory, ": Out Of Memory", R"(tasks? [\d,-]+: Out Of Memory)"},
      {out_of_memory, "Out of memory: Kill", "process"},
      {out_of_memory, "OOMKilled", "OOMKilled"},
      {out_of_memory, "Exceeded job memory limit", "Exceeded"},
      {out_of_memory, "TERM_MEMLIMIT: job killed", "job~killed"},
      {out_of_memory, "PBS: job killed: ", R"(job~killed:~v?mem\w*)"},
      {wrapped_ended, "srun: error: ",
       "(?:task " + rank + R"(|tasks [\d,-]+): (?:)" + deaths + R"(|Exited with exit code (\d+)))"},
      {wrapped_ended, "srun: error: ", "(?:task " + rank + R"(|tasks [\d,-]+): (Terminated))"},
      {wrapped_ended, ".sh: line ", R"(line \d+:\s+\d+ ())" + deaths},
      {wrapped_ended, "slurm_script: line ", R"(line \d+:\s+\d+ ())" + deaths},
      {wrapped_ended, " (core dumped)", "^()" + deaths},
      {hidden_repeats, "x across cluster]", "repeated"},
      {world_size, " nranks ", R"(NCCL INFO .* nranks )" + rank + ".* Init "},
  };
}

}  // namespace

std::span<const LineFormat> line_formats() {
  static const std::vector<LineFormat> kTable = make_table();
  return kTable;
}

std::optional<int> group_rank_in(std::string_view text) {
  static const Pattern kPattern =
      R"(Rank~(\d{1,6})(?:\]|~is~running|~has~\d+~params,|~successfully)|\[(\d{1,6})\]~is~setting~up|)"
      R"((?:aborted~on~rank|(?:for|on)~rank:)~(\d{1,6})\b|^Rank (\d{1,6})$)";
  const auto found = kPattern.find(text);
  for (std::size_t group = 1; found && group <= 4; ++group) {
    if (const auto number = found->number(group)) return number;
  }
  return std::nullopt;
}

}  // namespace lockstep::evidence
