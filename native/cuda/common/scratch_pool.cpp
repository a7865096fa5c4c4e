#include "cuda/common/scratch_pool.h"

namespace hotrows::cuda {
namespace {

constexpr uint64_t kCachedBytes = uint64_t{256} << 20;
// The driver grows a pool in steps of this size.
constexpr size_t kPoolGranularity = size_t{32} << 20;

// `AllPools` lists the process's pools for `trim_all`.
struct AllPools {
  std::mutex mutex;
  std::vector<ScratchPool*> pools;
};

AllPools& all_pools() {
  // This is never freed, because a pool may outlive static objects.
  static auto* const all = new AllPools;
  return *all;
}

}  // namespace

ScratchPool::ScratchPool(int ordinal, MemoryBudget& budget) : ordinal_(ordinal), budget_(budget) {
  cudaMemPoolProps wanted{};
  wanted.allocType = cudaMemAllocationTypePinned;
  wanted.location.type = cudaMemLocationTypeDevice;
  wanted.location.id = ordinal;
  cudaMemPool_t pool;
  check(cudaMemPoolCreate(&pool, &wanted), "making a memory pool");
  pool_.reset(pool);
  keep_up_to(kCachedBytes);
  // Forbid reuse that makes one stream wait for another's memory, which could delay a read behind a
  // write.
  int never = 0;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &never),
        "setting up the pool");
  std::lock_guard lock(all_pools().mutex);
  all_pools().pools.push_back(this);
}

ScratchPool::~ScratchPool() {
  std::lock_guard lock(all_pools().mutex);
  std::erase(all_pools().pools, this);
  budget_.refund(charged_);
}

void ScratchPool::trim_all(int ordinal) {
  std::lock_guard lock(all_pools().mutex);
  for (ScratchPool* pool : all_pools().pools) {
    if (pool->ordinal_ == ordinal) pool->trim();
  }
}

void ScratchPool::keep_up_to(uint64_t bytes) {
  check(cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReleaseThreshold, &bytes),
        "sizing the pool");
}

size_t ScratchPool::held() const {
  uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrReservedMemCurrent, &bytes),
        "measuring the pool");
  return bytes;
}

Memory ScratchPool::take(size_t bytes, cudaStream_t stream) {
  if (!budget_.limited()) return allocate(bytes, stream);
  // CUDA cannot tell whether the pool's free memory can serve a block, so assume that the pool will
  // grow.
  const size_t growth = (bytes + kPoolGranularity - 1) / kPoolGranularity * kPoolGranularity;
  if (!budget_.charge(growth, 0)) {
    trim_all(ordinal_);
    if (!budget_.charge(growth, 0)) return nullptr;
  }
  std::lock_guard lock(mutex_);
  charged_ += growth;
  Memory block = allocate(bytes, stream);
  sync_budget_locked();
  return block;
}

Memory ScratchPool::allocate(size_t bytes, cudaStream_t stream) {
  void* block = nullptr;
  if (!had_room(cudaMallocFromPoolAsync(&block, bytes, pool_.get(), stream),
                "allocating scratch")) {
    return nullptr;
  }
  return Memory(static_cast<std::byte*>(block),
                [stream](std::byte* p) { cudaFreeAsync(p, stream); });
}

void ScratchPool::add_stream(cudaStream_t stream, std::function<void()> release_blocks) {
  std::lock_guard lock(streams_mutex_);
  streams_[stream] = std::move(release_blocks);
}

void ScratchPool::remove_stream(cudaStream_t stream) {
  std::lock_guard lock(streams_mutex_);
  streams_.erase(stream);
}

void ScratchPool::trim() {
  // The driver keeps memory that a stream has freed until the host has synchronised with that
  // stream. Polling the stream is not enough.
  for (std::lock_guard lock(streams_mutex_); const auto& [stream, release_blocks] : streams_) {
    if (release_blocks) release_blocks();
    check(cudaStreamSynchronize(stream), "waiting for a batch");
  }
  check(cudaMemPoolTrimTo(pool_.get(), 0), "trimming the pool");
  sync_budget();
}

void ScratchPool::sync_budget() {
  std::lock_guard lock(mutex_);
  sync_budget_locked();
}

void ScratchPool::sync_budget_locked() {
  const size_t now = held();
  now > charged_ ? budget_.record(now - charged_) : budget_.refund(charged_ - now);
  charged_ = now;
}

}  // namespace hotrows::cuda
