// Users' text, and pieces of error messages.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace hotrows {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// A user's text, cut short and escaped: it ends up in logs and in gRPC's small metadata.
std::string quote(std::string_view raw);
bool is_utf8(std::string_view raw);
std::string format_bytes(double bytes);
std::string format_shape(std::span<const int64_t> shape);

}  // namespace hotrows
