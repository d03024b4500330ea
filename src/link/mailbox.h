// Sealed records under the store's keys.
#pragma once

#include "link/seal.h"
#include "link/store.h"
#include "link/wire.h"

namespace lockstep::link {

namespace keys {
inline const std::string kBulletin = "bulletin";
inline const std::string kAnnouncement = "announcement";
inline const std::string kStatus = "status";
inline const std::string kHubsLastDetail = "last";
/// Each spoke adds a line with its sealed HostId.
inline const std::string kRoll = "roll";

inline std::string pulse(HostId host) {
  return "pulse/" + std::to_string(host);
}
inline std::string detail(HostId host) {
  return "detail/" + std::to_string(host);
}
}  // namespace keys

/// Anyone who can reach the store can read and write it. So it holds only the keys' aliases, and what is not
/// sealed is as good as absent.
class Mailbox {
 public:
  Mailbox(Store& store, const Seal& seal) : store_(store), seal_(seal) {}

  void put(const std::string& key, std::string_view encoded) {
    store_.set(seal_.alias(key), seal_.close(key, encoded));
  }

  template <typename Record>
  std::optional<Record> get(const std::string& key) {
    return open<Record>(key, store_.peek(seal_.alias(key)));
  }

  template <typename Record>
  std::optional<Record> open(const std::string& key, std::string_view sealed) const {
    const auto bytes = seal_.open(key, sealed);
    return bytes ? decode<Record>(*bytes) : std::nullopt;
  }

 private:
  Store& store_;
  const Seal& seal_;
};

/// Encodes it, without the older calls if they would not fit in the store.
std::string encode_to_fit(Detail detail);

}  // namespace lockstep::link
