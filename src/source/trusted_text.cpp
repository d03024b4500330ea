#include "source/trusted_text.h"

#include <sys/stat.h>

#include <fstream>
#include <string_view>
#include <utility>

namespace lockstep::source {
namespace {

constexpr off_t kLargestFile = 4 << 20;

// A kernel names each cell after a temporary file, which holds other text than the cell, if any.
bool is_notebook_cell(std::string_view path) {
  for (const std::string_view mark : {"/ipykernel_", "/.ipykernel/", "/xpython_", "<ipython-input"}) {
    if (path.find(mark) != std::string_view::npos) return true;
  }
  return path.ends_with(".ipynb");
}

// The ctime counts too, since `cp -p` and rsync put an old mtime on new text.
bool changed_since(const struct stat& status, std::chrono::system_clock::time_point start) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(start.time_since_epoch());
  const std::pair limit{seconds.count(),
                        std::chrono::nanoseconds(start.time_since_epoch() - seconds).count()};
  const auto is_later = [&](timespec time) { return decltype(limit){time.tv_sec, time.tv_nsec} > limit; };
  return is_later(status.st_mtim) || is_later(status.st_ctim);
}

bool is_utf8_text(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at++]);
    if (lead == 0 || (lead >= 0x80 && lead < 0xc2) || lead > 0xf4) return false;
    for (const unsigned needs_another : {0xc0U, 0xe0U, 0xf0U}) {
      if (lead < needs_another) break;
      if (at == text.size() || (static_cast<unsigned char>(text[at++]) & 0xc0U) != 0x80) return false;
    }
  }
  return true;
}

}  // namespace

std::optional<std::string> read_trusted_text(const std::string& path,
                                             std::chrono::system_clock::time_point job_started) {
  if (!path.starts_with('/') || is_notebook_cell(path)) return std::nullopt;
  // Look before opening: a FIFO would block.
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > kLargestFile)
    return std::nullopt;

  std::string text(static_cast<std::size_t>(status.st_size), '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), status.st_size)) return std::nullopt;

  // Look at the times last, so that a write during the read is seen; and at a link's own, too.
  if (stat(path.c_str(), &status) != 0 || changed_since(status, job_started)) return std::nullopt;
  if (lstat(path.c_str(), &status) != 0 || changed_since(status, job_started)) return std::nullopt;
  if (!is_utf8_text(text)) return std::nullopt;
  return text;
}

}  // namespace lockstep::source
