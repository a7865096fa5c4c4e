// The bound on the queue, and each client's share of it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace hotrows {

// A job holds a place from before it allocates until its reply has left.
//
// A client may hold at most three times what it leaves free. Alone, that is three quarters of the
// queue; among many, its share shrinks. The last eighth is for clients that hold nothing, and of
// the bytes, for their small requests.
class AdmissionControl {
 public:
  struct Load {
    size_t jobs = 0, bytes = 0;
  };
  struct SlotReleaser {
    uint64_t client;
    size_t bytes;
    void operator()(AdmissionControl* admission) const;
  };
  using QueueSlot = std::unique_ptr<AdmissionControl, SlotReleaser>;

  // The caller's own process, which has nobody to share with.
  static constexpr uint64_t kOnlyClient = 0;

  explicit AdmissionControl(Load limit) : limit_(limit) {}
  // Throws Overloaded.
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
