// Who wrote a line of a log, and when, from the prefixes that launchers and loggers put on it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "evidence/lines/log_lines.h"
#include "model/words.h"

namespace lockstep::evidence {

/// Whichever of these the prefixes or the file's path give.
struct LineSource {
  std::optional<int> rank;  ///< Global.
  std::optional<int> local_rank;
  std::optional<int> task;  ///< srun's or MPI's, which may hold several ranks.
  bool is_mpi_task = false;
  std::optional<int> pid;
  std::string host;
  std::string folder;  ///< Of one launcher's per-rank files.
  std::string member;  ///< nccl2's name for it in a subgroup, if nothing else tells it from other processes.

  auto operator<=>(const LineSource&) const = default;

  /// If not, lines of several processes may be mixed under this source.
  bool is_one_process() const { return rank || local_rank || pid || !member.empty(); }
};

/// One process's line. A line of the file may hold several, as ranks write to it at once.
struct Record {
  LineSource line_source;
  std::string_view text;  ///< After the prefixes.
  std::uint64_t line = 0;
  std::optional<Duration> time;       ///< From the start of the year, which most logs leave out.
  bool is_mere_warning = false;       ///< By the level in its prefix.
  bool is_uncaught = false;           ///< It has the tag that torch gives to an uncaught exception's lines.
  bool tags_first_line_only = false;  ///< The rest of its message has no prefix.
  std::string_view logger_id;         ///< torchrun's process or thread.
  std::string_view group;             ///< c10d's name for the group of which nccl2 speaks.
  std::string_view nccls_host;        ///< It need not be the launcher's name for the host.
};

/// What a path says of all lines in the file: torchrun's `attempt_0/3/stderr.log`, or `rank3.log`.
LineSource line_source_of_file(std::string_view path);

std::vector<Record> records_of(const LogLine& line, const LineSource& of_file);

}  // namespace lockstep::evidence
