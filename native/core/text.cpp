#include "core/text.h"

#include <cstdio>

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
  return out + (raw.size() > kLongest ? text("...' (", raw.size(), " bytes)") : "'");
}

std::string bytes_text(double bytes) {
  constexpr const char* kUnits[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  std::ostringstream out;
  out.precision(4);
  out << bytes << ' ' << kUnits[unit];
  return out.str();
}

std::string shape_text(std::span<const int64_t> shape) {
  std::string out = "[";
  for (size_t i = 0; i < shape.size(); ++i) out += text(i ? ", " : "", shape[i]);
  return out + "]";
}

}  // namespace hotrows
