// This file lets Python stop long work that runs without the GIL.
#pragma once

#include <csignal>

#include "bindings/bindings.h"

namespace hotrows::bindings {

// Returns a checkpoint that calls `check` with the GIL. It does so only now and then, because a
// busy thread holds the GIL for up to 5 ms.
inline Checkpoint with_gil(std::function<void()> check) {
  return [check = std::move(check), last = Clock::now()]() mutable {
    constexpr std::chrono::milliseconds kInterval(50);
    if (Clock::now() - last < kInterval) return;
    const py::gil_scoped_acquire locked;
    last = Clock::now();
    check();
  };
}

// Calls `work(checkpoint)` without the GIL, so that Ctrl-C can interrupt it. Python's signal
// handler runs only after the work has stopped, because the handler may write to a table that the
// work holds. If the handler raises no exception, this throws Stale, so that the caller starts
// again.
template <class Work>
auto until_interrupted(Work work) {
  struct Interrupted {};
  try {
    // This finds an interrupt only on the main thread.
    const Checkpoint checkpoint = with_gil([] {
      if (PyOS_InterruptOccurred()) throw Interrupted();
    });
    return unlocked([&] { return work(checkpoint); });
  } catch (const Interrupted&) {
  }
  // The handler is called directly, because raising the signal again would notify an event loop
  // twice.
  const py::object handler = py::module_::import("signal").attr("getsignal")(SIGINT);
  handler(SIGINT, py::module_::import("inspect").attr("currentframe")());
  throw Stale();
}

}  // namespace hotrows::bindings
