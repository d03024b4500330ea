#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

/// A quick hash step for digests that ranks compare. Not for input that someone may choose.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U + 0x632be59bd9b4e019U;
  return hash ^ (hash >> 29U);
}

constexpr std::uint64_t mix_text(std::uint64_t hash, std::string_view text) {
  for (const char byte : text) hash = mix(hash, static_cast<unsigned char>(byte));
  return mix(hash, text.size());
}

}  // namespace lockstep
