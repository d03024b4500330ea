// The table of what PyTorch, its libraries and the launchers print. Errors' words are in errors/errors.cpp.
#pragma once

#include <span>

#include "evidence/events/pattern.h"

namespace lockstep::evidence {

/// Each comment lists the groups that a pattern with this meaning captures.
enum class Meaning : std::uint8_t {
  timed_out_work,     ///< number, op, elements in, elements out, timeout in ms
  failed_work,        ///< group's id, name, description; number, last enqueued, last completed
  dump_signal,        ///< group's id, name, description; who raised it, last enqueued, last completed
  timed_out_unnamed,  ///< none; the record has the group
  trace_of_timeout,   ///< none; it counts only where the timeout's own line is lost
  dump_began,         ///< none
  async_error,        ///< none
  may_recover,        ///< none
  stack_of_work,      ///< none
  frame_of_work,      ///< function, file, line
  lagging_ranks,      ///< ranks, their last call
  calls_of_ranks,     ///< number; the lines that follow say who is there
  ranks_at_call,      ///< ranks, "started" or "finished", op
  absent_at_barrier,  ///< ranks
  came_to_barrier,    ///< rank
  no_communicator,    ///< rank
  fingerprint,        ///< rank, number, op, shape, dtype
  checked_operation,  ///< Accelerate's function
  checked_shape,      ///< rank, shapes
  ras_report,         ///< none; its lines follow
  ras_size,           ///< the job's GPUs
  ras_item,           ///< the communicator's hash
  ras_counts,         ///< op
  ras_ranks_at,       ///< how many ranks, their count
  ras_rank_at,        ///< rank, its count
  ras_member,         ///< rank; it has the count above
  unjoined_call,      ///< number; torchfrtrace's fields follow
  other_finding,      ///< none
  field_of_finding,   ///< key, value
  frame_of_finding,   ///< function, file, line
  nccl_warning,       ///< none
  port_down,          ///< device and port
  waiting_to_form,    ///< world size
  last_nccl_error,    ///< none; the next line has it
  nccls_reason,       ///< the reason for the latest error
  error_was_fatal,    ///< none; the latest one, however long its message
  native_error,       ///< message
  stopping_worker,    ///< pid
  first_failure,      ///< status, local rank, pid
  table_section,      ///< its heading
  table_host,         ///< host
  table_rank,         ///< rank, local rank
  table_status,       ///< status, pid
  spawned_raised,     ///< local rank
  spawned_ended,      ///< local rank, signal's name, status
  rank_ended,         ///< status
  mpi_process_name,   ///< rank; its status follows
  mpi_rank_killed,    ///< rank, host, signal
  lost_host,          ///< host
  some_rank_ended,    ///< status, signal
  some_rank_died,     ///< none
  wrapped_ended,      ///< task, how it ended in words, status
  crashed,            ///< how, in words
  crashed_thread,     ///< "Current " if it is the one that crashed; its frames follow
  frame_of_crash,     ///< file, line, function
  worker_started,     ///< pid, local rank
  worker_finished,    ///< pid
  finished,           ///< none
  out_of_memory,      ///< none
  restart,            ///< none
  lost_store,         ///< none
  start,              ///< not empty if there are several workers
  world_size,         ///< it
  workers_per_host,   ///< it
  hidden_repeats,     ///< none
};

struct LineFormat {
  Meaning meaning;
  /// Every line of this format holds it. Of a large log, only the parts around keywords are read.
  std::string_view keyword;
  Pattern pattern;
  /// For a line with no telling word: it is looked for only in the lines after this other format.
  std::optional<Meaning> follows;
};

std::span<const LineFormat> line_formats();

/// The number that a message gives its writer within the group: "[Rank 3]".
std::optional<int> group_rank_in(std::string_view text);

}  // namespace lockstep::evidence
