#include "os/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "os/descriptor.h"

namespace lockstep::os {
namespace {

// A file beside the destination that is removed unless it has been renamed.
struct Draft {
  explicit Draft(const std::string& destination, Readers readers = Readers::owner) {
    const std::string stem =
        destination.substr(0, destination.rfind('/') + 1) + ".lockstep-" + std::to_string(::getpid());
    for (int attempt = 0; !file; ++attempt) {
      path = stem + "-" + std::to_string(attempt);
      file = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                               readers == Readers::owner ? 0600 : 0666));
      if (!file && errno != EEXIST) fail("cannot write " + destination);
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { ::unlink(path.c_str()); }

  std::string path;
  Descriptor file;
};

bool is_special(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return false;
  if (S_ISDIR(status.st_mode)) fail("cannot write " + path, EISDIR);
  return !S_ISREG(status.st_mode);
}

std::string behind_links(const std::string& path) {
  const std::unique_ptr<char, void (*)(void*)> real(::realpath(path.c_str(), nullptr), &std::free);
  return real ? real.get() : path;
}

}  // namespace

bool write_file(const std::string& path, std::string_view content, IfPresent if_present, Readers readers) {
  if (if_present == IfPresent::replace && is_special(path)) {
    const Descriptor file(::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file || !write_all(file.get(), content)) fail("cannot write " + path);
    return true;
  }
  const std::string destination = if_present == IfPresent::replace ? behind_links(path) : path;
  const Draft draft(destination, readers);
  if (!write_all(draft.file.get(), content) || ::fsync(draft.file.get()) != 0) fail("cannot write " + path);
  if (if_present == IfPresent::keep) {
    if (::link(draft.path.c_str(), path.c_str()) == 0) return true;
    // Some file systems have no hard links.
    if (errno == EEXIST || ::access(path.c_str(), F_OK) == 0) return false;
  }
  if (std::rename(draft.path.c_str(), destination.c_str()) != 0) fail("cannot write " + path);
  return true;
}

void check_writable(const std::string& path) {
  if (::access(path.c_str(), W_OK) != 0 && errno != ENOENT) fail("cannot write " + path);
  if (!is_special(path)) const Draft draft(behind_links(path));
}

std::string name_as_built(const std::string& source, const std::string& program) {
  struct stat written {};
  struct stat built {};
  if (::stat(source.c_str(), &written) != 0 || ::stat(program.c_str(), &built) != 0) return source;
  return written.st_mtime > built.st_mtime ? source.substr(source.rfind('/') + 1) : behind_links(source);
}

}  // namespace lockstep::os
