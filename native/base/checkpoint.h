// This header defines how a caller stops long work that blocks its thread.
#pragma once

#include <chrono>
#include <functional>

namespace hotrows {

// Long work calls its `Checkpoint` every few milliseconds, on the caller's thread. The checkpoint
// throws to stop the work, and the exception reaches the caller once the work has stopped.
using Checkpoint = std::function<void()>;

// A thread that is only waiting calls its checkpoint at this interval.
inline constexpr std::chrono::milliseconds kCheckpointInterval(5);

}  // namespace hotrows
