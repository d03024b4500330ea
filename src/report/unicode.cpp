#include "report/unicode.h"

#include <algorithm>
#include <array>
#include <span>

namespace lockstep::report {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

// C0, DEL and C1; the marks, overrides and isolates that reorder text; line and paragraph separators.
constexpr auto kControls = std::to_array<Range>(
    {{0x0, 0x1f}, {0x7f, 0x9f}, {0x61c, 0x61c}, {0x200e, 0x200f}, {0x2028, 0x202e}, {0x2066, 0x2069}});

constexpr auto kZeroWidth = std::to_array<Range>({{0x300, 0x36f},
                                                  {0x483, 0x489},
                                                  {0x591, 0x5bd},
                                                  {0x64b, 0x65f},
                                                  {0x1160, 0x11ff},
                                                  {0x1ab0, 0x1aff},
                                                  {0x1dc0, 0x1dff},
                                                  {0x200b, 0x200d},
                                                  {0x2060, 0x2064},
                                                  {0x20d0, 0x20ff},
                                                  {0x3099, 0x309a},
                                                  {0xfe00, 0xfe0f},
                                                  {0xfe20, 0xfe2f},
                                                  {0xfeff, 0xfeff}});

constexpr auto kWide = std::to_array<Range>(
    {{0x1100, 0x115f},   {0x231a, 0x231b},  {0x23e9, 0x23ec},   {0x23f3, 0x23f3},   {0x26a1, 0x26a1},
     {0x2705, 0x2705},   {0x2728, 0x2728},  {0x274c, 0x274c},   {0x2753, 0x2757},   {0x2b50, 0x2b50},
     {0x2e80, 0x303e},   {0x3041, 0xa4cf},  {0xac00, 0xd7a3},   {0xf900, 0xfaff},   {0xfe30, 0xfe6f},
     {0xff01, 0xff60},   {0xffe0, 0xffe6},  {0x1f300, 0x1f64f}, {0x1f680, 0x1f6ff}, {0x1f7e0, 0x1f7f0},
     {0x1f900, 0x1faff}, {0x20000, 0x3fffd}});

bool is_in(std::span<const Range> ranges, char32_t code) {
  return std::any_of(ranges.begin(), ranges.end(),
                     [code](Range range) { return range.first <= code && code <= range.last; });
}

}  // namespace

Character first_character(std::string_view text) {
  const char32_t lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1, true};
  const Character broken{lead, 1, false};
  const std::size_t bytes = lead >= 0xf0 ? 4 : (lead >= 0xe0 ? 3 : 2);
  if (lead < 0xc0 || lead > 0xf4 || text.size() < bytes) return broken;

  char32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if ((byte & 0xc0U) != 0x80) return broken;
    code = code << 6U | (byte & 0x3fU);
  }
  constexpr std::array<char32_t, 3> kSmallest = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest.at(bytes - 2) || code > 0x10ffff || surrogate) return broken;
  return {code, bytes, true};
}

bool is_control(char32_t code) {
  return is_in(kControls, code);
}

std::size_t columns_of(char32_t code) {
  if (code < 0x80) return 1;
  if (is_in(kZeroWidth, code)) return 0;
  return is_in(kWide, code) ? 2 : 1;
}

}  // namespace lockstep::report
