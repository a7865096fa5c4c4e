#include "base/format.h"

#include <bit>
#include <cstdio>
#include <iomanip>

namespace hotrows {

std::string quote(std::string_view raw) {
  constexpr size_t kLongest = 128;
  std::string out = "'";
  for (unsigned char c : raw.substr(0, kLongest)) {
    if (c >= ' ' && c <= '~' && c != '\'' && c != '\\') {
      out += static_cast<char>(c);
    } else {
      char escaped[5];
      std::snprintf(escaped, sizeof escaped, "\\x%02x", c);
      out += escaped;
    }
  }
  return out + (raw.size() > kLongest ? concat("...' (", raw.size(), " bytes)") : "'");
}

bool is_utf8(std::string_view raw) {
  // Most keys are ASCII, which a loop without branches finds faster.
  unsigned char bits = 0;
  for (const char byte : raw) bits |= byte;
  if (bits < 0x80) return true;
  // The smallest valid code point for each length of sequence.
  constexpr uint32_t kMinCodePoint[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < raw.size();) {
    const unsigned char lead = raw[at++];
    const size_t length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4 || raw.size() - at < length - 1) return false;
    uint32_t point = lead & 0x7f >> length;
    for (size_t i = 1; i < length; ++i, ++at) {
      if ((raw[at] & 0xc0) != 0x80) return false;
      point = point << 6 | (raw[at] & 0x3f);
    }
    if (point < kMinCodePoint[length] || point > 0x10ffff || point >> 11 == 0xd800 >> 11)
      return false;
  }
  return true;
}

std::string format_bytes(double bytes) {
  constexpr const char* kUnits[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  return concat(std::setprecision(4), bytes, ' ', kUnits[unit]);
}

std::string format_shape(std::span<const int64_t> shape) {
  std::string out = "[";
  for (size_t i = 0; i < shape.size(); ++i) out += concat(i ? ", " : "", shape[i]);
  return out + "]";
}

}  // namespace hotrows
