#include "device/backend.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "base/errors.h"
#include "base/format.h"
#include "memory/host_memory.h"

namespace hotrows {
namespace {

constexpr size_t kDriverPage = size_t{2} << 20;

// Estimates the memory that an allocation really takes. Drivers round large blocks up to whole
// pages, and small ones up to a power of two.
size_t footprint(size_t bytes) {
  constexpr size_t kSmallest = 512;
  if (bytes < kDriverPage) return std::bit_ceil(std::max(bytes, kSmallest));
  // The `max` covers a sum that wraps around.
  return std::max(bytes, (bytes + kDriverPage - 1) / kDriverPage * kDriverPage);
}

}  // namespace

void Stream::wait_until_stopped() try {
  while (!done()) std::this_thread::sleep_for(std::chrono::microseconds(50));
} catch (const std::exception&) {  // A stream that throws runs nothing more.
}

// A `ChargedRegion` wraps a region on the device, and charges the budget for what is mapped.
class Backend::ChargedRegion final : public VirtualRegion {
 public:
  ChargedRegion(Backend& backend, std::unique_ptr<VirtualRegion> inner)
      : VirtualRegion(inner->start, inner->limit, inner->granularity, inner->largest_chunk),
        backend_(backend),
        inner_(std::move(inner)) {}

  bool has_room(size_t bytes) const override {
    if (!backend_.charge(bytes)) return false;
    backend_.budget_.refund(bytes);
    return inner_->has_room(bytes);
  }

  bool map(size_t at, size_t bytes) override {
    if (!backend_.charge(bytes)) return false;
    if (inner_->map(at, bytes)) return true;
    backend_.budget_.refund(bytes);
    return false;
  }

  void unmap(size_t at, size_t bytes) override {
    inner_->unmap(at, bytes);
    backend_.budget_.refund(bytes);
  }

 private:
  Backend& backend_;
  const std::unique_ptr<VirtualRegion> inner_;
};

void Backend::limit_memory(size_t limit, size_t taken) {
  release_cached();
  budget_.set_limit(limit, taken);
}

DeviceMemory Backend::memory() const { return budget_.within(physical_memory()); }

bool Backend::charge(size_t bytes) {
  if (budget_.charge(bytes, kHeadroom)) return true;
  release_cached();
  return budget_.charge(bytes, kHeadroom);
}

Memory Backend::allocate(size_t bytes, Placement placement) {
  if (placement == Placement::kHost) return allocate_block(bytes, placement);
  const size_t charged = footprint(bytes);
  if (!charge(charged)) return nullptr;
  Memory block = allocate_block(bytes, placement);
  if (!block) {
    budget_.refund(charged);
    return nullptr;
  }
  std::byte* data = block.release();
  return Memory(data, [this, charged, free = block.get_deleter()](std::byte* p) {
    free(p);
    budget_.refund(charged);
  });
}

Memory Backend::require_staging(size_t bytes, const char* purpose, const char* advice) {
  if (Memory block = allocate_staging(bytes)) return block;
  throw OutOfMemory(concat(purpose, " needs ", format_bytes(bytes),
                           " of the host's memory, which has ", format_bytes(host_memory().free),
                           " free", allocation_failure_cause(bytes, Placement::kHost)),
                    {.advice = advice});
}

std::string Backend::allocation_failure_cause(double bytes, Placement placement) const {
  const bool host = placement == Placement::kHost;
  // Allocations are rounded up to whole pages, so one that only just fits may have failed for lack
  // of memory.
  const double needed = bytes + kHeadroom + kDriverPage;
  if (shares_host_memory() || needed > (host ? host_memory() : memory()).free) return "";
  return host ? ", but NVIDIA's driver refused to pin it (WSL2 limits pinned memory to a part of "
                "the host's)"
              : ", but NVIDIA's driver refused it (under WSL2, Windows keeps back some of the "
                "memory that the card reports as free)";
}

std::unique_ptr<VirtualRegion> Backend::reserve(Placement placement, std::optional<size_t> bytes) {
  auto region = reserve_region(placement, bytes);
  if (!region || placement == Placement::kHost) return region;
  return std::make_unique<ChargedRegion>(*this, std::move(region));
}

Memory Backend::scan_lengths(const int64_t*, uint32_t, std::span<uint64_t>, uint64_t*) {
  throw InvalidRequest("lengths must be in host memory");
}

}  // namespace hotrows
