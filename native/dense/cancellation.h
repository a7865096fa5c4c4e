// This header lets dense work stop once its request is no longer wanted.
//
// A request runs on one thread, but passes through Python and many kernels. Its `Cancellation` is
// therefore kept in the thread, and is not an argument.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace hotrows::dense {

// A `Cancellation` says when the work of a request should stop. By default, that is never.
struct Cancellation {
  using Clock = std::chrono::steady_clock;

  Clock::time_point deadline = Clock::time_point::max();
  const std::atomic<bool>* withdrawn = nullptr;  // This becomes true when the caller has gone.
  Clock::time_point not_before = {};             // Until this time, the work goes on regardless.

  // Returns whether the work should stop. Any thread may ask, for as long as the request runs.
  bool requested() const;
};

// Returns the cancellation of the request that this thread is running.
Cancellation& current_cancellation();

// Throws Timeout if this thread's request should stop.
void check_cancelled();

// A `CancellationPoll` calls `check_cancelled` from an inner loop, but rarely enough that reading
// the clock costs nothing.
class CancellationPoll {
 public:
  // Records that the loop has processed this many more values.
  void advance(int64_t values) {
    if ((values_ += values) < kValuesBetweenChecks) return;
    values_ = 0;
    check_cancelled();
  }

 private:
  static constexpr int64_t kValuesBetweenChecks = 1 << 16;

  int64_t values_ = 0;
};

}  // namespace hotrows::dense
