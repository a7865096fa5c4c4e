// This file limits the size of the request queue and each client's share of it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace hotrows {

// `AdmissionControl` hands out queue slots, and rejects a request when the queue is too full. A job
// holds its slot from before it allocates memory until its reply has been sent.
//
// A client may use up to 75% of the capacity that other clients are not using, counted both in jobs
// and in bytes. The last eighth of the capacity is reserved for clients that have no request in the
// queue, and the last eighth of the bytes is further limited to requests of up to 1 MiB.
class AdmissionControl {
 public:
  // A `Load` is an amount of queue capacity: a number of jobs and the bytes that they hold.
  struct Load {
    size_t jobs = 0, bytes = 0;
  };
  // A `SlotReleaser` returns a slot's capacity to the queue when the `QueueSlot` is destroyed.
  struct SlotReleaser {
    uint64_t client;
    size_t bytes;
    void operator()(AdmissionControl* admission) const;
  };
  using QueueSlot = std::unique_ptr<AdmissionControl, SlotReleaser>;

  // This client number stands for an in-process caller, which may use the whole queue.
  static constexpr uint64_t kOnlyClient = 0;

  explicit AdmissionControl(Load limit) : limit_(limit) {}
  // Takes a slot for a request that holds `bytes` of memory, or throws Overloaded.
  QueueSlot acquire(uint64_t client, size_t bytes);
  Load limit() const { return limit_; }
  Load load() const;

 private:
  const Load limit_;
  mutable std::mutex mutex_;
  Load load_;
  std::unordered_map<uint64_t, Load> by_client_;
};

}  // namespace hotrows
