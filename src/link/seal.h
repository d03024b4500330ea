// Encrypts and authenticates what is sent over the network, with ChaCha20-Poly1305.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::link {

class Seal {
 public:
  explicit Seal(std::string secret) : secret_(std::move(secret)) {}

  /// It opens only under the same `label`, so it cannot be moved to another key. No two results are alike.
  std::string close(std::string_view label, std::string_view content) const;
  /// Nothing unless it was sealed with this secret and label.
  std::optional<std::string> open(std::string_view label, std::string_view sealed) const;

  /// The same in base64, for what is sent as lines.
  std::string close_line(std::string_view label, std::string_view content) const;
  std::optional<std::string> open_line(std::string_view label, std::string_view line) const;

  /// A name for `label` that tells nothing without the secret.
  std::string alias(std::string_view label) const;

 private:
  std::string secret_;
};

}  // namespace lockstep::link
