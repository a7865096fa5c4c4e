// This header defines the errors that reach users. Each subclass of `Error` has a Python class of
// the same name in the hotrows package.
#pragma once

#include <cstdint>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

namespace hotrows {

// `ErrorFields` holds the structured details of an error. The fields match the proto's Error and
// client/hotrows/_common/errors.py, which lists the reasons.
struct ErrorFields {
  const char* reason = "";  // If this is empty, the SDK derives it from the error's name.
  std::string advice = {};
  std::optional<std::string> table = {};
  std::optional<uint64_t> op = {}, position = {}, count = {}, version = {};
};

// `Error` is the base class of the errors that reject or fail one request.
class Error : public std::exception {
 public:
  Error(const char* name, const std::string& problem, ErrorFields details = {})
      : fields(std::move(details)),
        name_(name),
        message_(fields.advice.empty() ? problem : problem + "; " + fields.advice) {}

  const char* name() const { return name_; }
  const char* what() const noexcept override { return message_.c_str(); }
  // Prepends context to the message, for a caller that knows where the problem is.
  void prefix(const std::string& context) { message_.insert(0, context); }

  ErrorFields fields;

 private:
  const char* name_;
  std::string message_;
};

#define HOTROWS_DEFINE_ERROR(Name)                                      \
  struct Name : Error {                                                 \
    explicit Name(const std::string& problem, ErrorFields details = {}) \
        : Error(#Name, problem, std::move(details)) {}                  \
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

// `Stale` reports that a job's table was replaced or dropped while the job was queued. The job did
// not run, and its submitter validates the request again.
struct Stale : std::runtime_error {
  Stale() : std::runtime_error("a table was replaced while the request waited") {}
};

// `DeviceError` reports that the device itself failed. It is not an `Error`, because it is not
// about one request.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline std::string device_failed(const std::string& cause) {
  return "the device has failed (" + cause + "); hotrows must be restarted";
}

// Runs `work`. If it throws an Error, or the device fails, or the host runs out of memory, this
// calls `report` with the Error that the user should get. Other exceptions pass through.
template <class Work, class Report>
void report_errors(Work work, Report report) try {
  work();
} catch (const Error& error) {
  report(error);
} catch (const DeviceError& error) {
  report(Unavailable(device_failed(error.what())));
} catch (const std::bad_alloc&) {
  report(OutOfMemory("the host has no memory for this request; send fewer ids at a time"));
}

}  // namespace hotrows
