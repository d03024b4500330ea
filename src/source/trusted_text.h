// Reads a source file only if it is still what the job loaded.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace lockstep::source {

/// Nothing unless `path` is absolute and names a regular UTF-8 file of sane size that is no notebook
/// cell and has not changed since `job_started`.
std::optional<std::string> read_trusted_text(const std::string& path,
                                             std::chrono::system_clock::time_point job_started);

}  // namespace lockstep::source
