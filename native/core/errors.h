// Errors that reach users. Each has a Python twin of the same name in hotrows.
#pragma once

#include <stdexcept>
#include <string>

namespace hotrows {

class Error : public std::runtime_error {
 public:
  Error(const char* name, const std::string& message) : std::runtime_error(message), name_(name) {}
  const char* name() const { return name_; }

 private:
  const char* name_;
};

#define HOTROWS_DEFINE_ERROR(Name)                                       \
  struct Name : Error {                                                  \
    explicit Name(const std::string& message) : Error(#Name, message) {} \
  }

HOTROWS_DEFINE_ERROR(InvalidRequest);
HOTROWS_DEFINE_ERROR(NotFound);
HOTROWS_DEFINE_ERROR(KeyNotFound);
HOTROWS_DEFINE_ERROR(Conflict);
HOTROWS_DEFINE_ERROR(OutOfMemory);
HOTROWS_DEFINE_ERROR(StorageError);
HOTROWS_DEFINE_ERROR(Overloaded);
HOTROWS_DEFINE_ERROR(Unavailable);
HOTROWS_DEFINE_ERROR(Timeout);
HOTROWS_DEFINE_ERROR(OutcomeUnknown);

#undef HOTROWS_DEFINE_ERROR

// A job's table was replaced or dropped before its turn came. It did not run, and its sender checks
// the request again.
struct Stale : std::runtime_error {
  Stale() : std::runtime_error("a table was replaced while the request waited") {}
};

// No refusal of one request, and so no Error: the device itself failed.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kNoHostMemory =
    "the host has no memory for this request; send fewer ids at a time";

inline std::string device_failed(const std::string& cause) {
  return "the device has failed (" + cause + "); hotrows must be restarted";
}

}  // namespace hotrows
