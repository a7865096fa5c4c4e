#include "dense/cancellation.h"

#include "base/errors.h"

namespace hotrows::dense {

bool Cancellation::requested() const {
  const Clock::time_point now = Clock::now();
  return now >= not_before && (now >= deadline || (withdrawn && *withdrawn));
}

Cancellation& current_cancellation() {
  thread_local Cancellation cancellation;
  return cancellation;
}

void check_cancelled() {
  const Cancellation& cancellation = current_cancellation();
  if (!cancellation.requested()) return;
  if (Cancellation::Clock::now() < cancellation.deadline)
    throw Timeout("the request was cancelled while it ran");
  throw Timeout("the request's time ran out while it ran", {.advice = "allow a longer timeout"});
}

}  // namespace hotrows::dense
