#include "cuda/dense/common/queue.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "cuda/common/scratch_pool.h"

namespace hotrows::dense::gpu {
namespace {

constexpr uint64_t kOpsBetweenEvents = 16;
constexpr size_t kMaxRecent = 8, kLargestRecent = size_t{32} << 20;

}  // namespace

cuda::OwnedEvent make_event(unsigned flags) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return cuda::OwnedEvent(event);
}

OpQueue::OpQueue(const cuda::Device& device, MemoryBudget& budget, bool beside_tables)
    : device_(device), budget_(budget), beside_tables_(beside_tables) {
  const cuda::Device::Scope scope(device);
  stream_ = device.make_stream(cuda::Priority::kBackground);
  for (auto& event : events_) event = make_event(cudaEventDisableTiming | cudaEventBlockingSync);
  // Let the pool cache more, because getting a large array from the driver takes longer than most
  // ops on it.
  if (!beside_tables) device.scratch_pool().keep_up_to(device.properties().totalGlobalMem / 4);
  device.scratch_pool().add_stream(own_stream(), [this] { release_blocks(); });
}

OpQueue::~OpQueue() { device_.scratch_pool().remove_stream(own_stream()); }

std::byte* OpQueue::from_pool(size_t bytes) {
  cuda::ScratchPool& pool = device_.scratch_pool();
  if (bytes > device_.properties().totalGlobalMem) return nullptr;
  const auto attempt = [&]() -> Memory {
    if (!beside_tables_) return pool.take(bytes, own_stream());
    // Keep half of kHeadroom free, or a large op would make lookups fail.
    const size_t before = pool.held();
    Memory block = pool.take(bytes, own_stream());
    if (pool.held() > before && budget_.within(device_.memory()).free < kHeadroom / 2)
      block.reset();
    return block;
  };
  if (Memory block = attempt()) return block.release();
  cuda::ScratchPool::trim_all(device_.ordinal());
  Memory block = attempt();
  if (!block) pool.trim();
  return block.release();
}

Memory OpQueue::try_allocate(size_t bytes) {
  Capture* const capture = Capture::of(*this);
  return capture ? capture->lend(bytes) : take(bytes);
}

Memory OpQueue::take(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  std::byte* data = nullptr;
  {
    std::lock_guard lock(recent_mutex_);
    if (const auto same = std::ranges::find(recent_, bytes, &Block::bytes); same != recent_.end()) {
      data = same->data;
      recent_.erase(same);
    }
  }
  if (!data && !(data = from_pool(bytes))) return nullptr;
  return Memory(data, [this, bytes](std::byte* p) { give_back({p, bytes}); });
}

void OpQueue::give_back(Block block) {
  if (!beside_tables_ && block.bytes <= kLargestRecent) {
    std::lock_guard lock(recent_mutex_);
    recent_.push_back(block);
    if (recent_.size() <= kMaxRecent) return;
    block = recent_.front();
    recent_.erase(recent_.begin());
  }
  const cuda::Device::Scope scope(device_);
  cudaFreeAsync(block.data, own_stream());
}

void OpQueue::release_blocks() {
  std::lock_guard lock(recent_mutex_);
  for (const Block& block : std::exchange(recent_, {})) cudaFreeAsync(block.data, own_stream());
}

Memory OpQueue::allocate(size_t bytes) {
  if (Memory block = try_allocate(bytes)) return block;
  throw OutOfMemory(concat("cuda:", device_.ordinal(), " has no room for an array of ",
                           format_bytes(bytes), ", with ",
                           format_bytes(budget_.within(device_.memory()).free),
                           " free; use a smaller batch, or free other arrays or tables"));
}

void OpQueue::throttle() {
  if (Capture::of(*this) || ++ops_ % kOpsBetweenEvents) return;
  cudaEvent_t oldest = events_[ops_ / kOpsBetweenEvents % events_.size()].get();
  check(cudaEventSynchronize(oldest), "running dense ops");
  check(cudaEventRecord(oldest, own_stream()), "running dense ops");
}

void OpQueue::synchronize() const {
  check(cudaStreamSynchronize(own_stream()), "running dense ops");
}

void OpQueue::check_alive() const {
  const cudaError_t status = cudaStreamQuery(own_stream());
  if (status != cudaErrorNotReady) check(status, "running dense ops");
  cudaGetLastError();
}

}  // namespace hotrows::dense::gpu
