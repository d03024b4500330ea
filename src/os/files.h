#pragma once

#include <string>
#include <string_view>

namespace lockstep::os {

enum class IfPresent : bool { replace, keep };
enum class Readers : bool { by_umask, owner };

/// Makes the file appear whole or not at all. Returns false if it exists and is to be kept; throws if it
/// cannot be written. A device or pipe, such as /dev/stdout, is written to as it is.
bool write_file(const std::string& path, std::string_view content, IfPresent if_present,
                Readers readers = Readers::by_umask);

/// Throws if write_file would fail for lack of a folder or of rights. Changes nothing.
void check_writable(const std::string& path);

/// The absolute path of a source file of `program`. If the file has changed since that was built, only its
/// name, so that nobody quotes its lines.
std::string name_as_built(const std::string& source, const std::string& program);

}  // namespace lockstep::os
