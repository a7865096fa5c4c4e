#include "cuda/write/prefetcher.h"

#include "cuda/common/scratch_pool.h"

namespace hotrows::cuda {
namespace {

// This limits the GPU memory of writes that are only queued, which running batches may need.
constexpr size_t kMaxHeldBytes = size_t{16} << 20;

}  // namespace

Prefetcher::Prefetcher(const Device& device) : device_(device) {
  const Device::Scope scope(device_);
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  copied_.reset(event);
  stream_ = device.make_stream(Priority::kWrite);
  device.scratch_pool().add_stream(stream_.get());
}

Prefetcher::~Prefetcher() {
  const Device::Scope scope(device_);
  device_.scratch_pool().remove_stream(stream_.get());
  stream_.reset();
  copied_.reset();
}

void Prefetcher::start(Job& job) {
  const Device::Scope scope(device_);
  for (const OpGroup& group : job.groups) {
    if (!group.first().values_staged) continue;
    Memory copy = allocate(group.bytes());
    if (!copy) return;
    check(cudaMemcpyAsync(copy.get(), group.first().values, group.bytes(), cudaMemcpyHostToDevice,
                          stream_.get()),
          "copying a request to the GPU");
    const std::byte* values = job.prefetched_values.emplace_back(std::move(copy)).get();
    for (Op& op : group.ops) {
      op.values = values;
      op.values_staged = false;
      op.values_on_device = true;
    }
  }
}

Memory Prefetcher::allocate(size_t bytes) {
  // Several threads may pass this check at once, which exceeds the limit only by a little.
  if (bytes > kMaxHeldBytes / 4 || held_bytes_ + bytes > kMaxHeldBytes) return nullptr;
  Memory block = device_.scratch(bytes, stream_.get());
  if (!block) return nullptr;
  held_bytes_ += bytes;
  // The job's owner frees the block once the job is done, when no kernel uses it any more.
  return Memory(block.release(), [this, bytes, free = block.get_deleter()](std::byte* address) {
    const Device::Scope scope(device_);
    free(address);
    held_bytes_ -= bytes;
  });
}

void Prefetcher::wait_on(cudaStream_t stream, std::span<Job* const> jobs) {
  if (std::ranges::all_of(jobs, [](const Job* job) { return job->prefetched_values.empty(); }))
    return;
  check(cudaEventRecord(copied_.get(), stream_.get()), "recording an event");
  check(cudaStreamWaitEvent(stream, copied_.get()), "ordering two streams");
}

}  // namespace hotrows::cuda
