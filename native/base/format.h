// This header declares helpers that format error messages and check users' text.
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

// Returns a user's text quoted, truncated and escaped, because the result ends up in logs and in
// gRPC's metadata, whose size is limited.
std::string quote(std::string_view raw);
bool is_utf8(std::string_view raw);
std::string format_bytes(double bytes);
std::string format_shape(std::span<const int64_t> shape);

}  // namespace hotrows
