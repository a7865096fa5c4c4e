#include "cuda/dense/queue.h"

#include "core/text.h"
#include "cuda/scratch.h"

namespace hotrows::dense::gpu {
namespace {

constexpr uint64_t kOpsBetweenMarks = 16;

}  // namespace

cuda::OwnedEvent make_event(unsigned flags) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return cuda::OwnedEvent(event);
}

Queue::Queue(const cuda::Device& device, Budget& budget, bool beside_tables)
    : device_(device), budget_(budget), beside_tables_(beside_tables) {
  const cuda::Device::Scope scope(device);
  stream_ = device.make_stream(cuda::Priority::kBackground);
  for (auto& mark : marks_) mark = make_event(cudaEventDisableTiming | cudaEventBlockingSync);
  // Getting a large array back from the driver takes longer than most ops on it.
  if (!beside_tables) device.scratch_pool().keep_up_to(device.properties().totalGlobalMem / 4);
  device.scratch_pool().add_stream(stream());
}

Queue::~Queue() { device_.scratch_pool().remove_stream(stream()); }

Memory Queue::try_allocate(size_t bytes) {
  cuda::ScratchPool& pool = device_.scratch_pool();
  bytes = std::max<size_t>(bytes, 1);
  if (bytes > device_.properties().totalGlobalMem) return nullptr;
  const auto take = [&]() -> Memory {
    if (!beside_tables_) return pool.take(bytes, stream());
    // Half of the room that tables leave stays free, or a large op would make lookups fail.
    const size_t before = pool.held();
    Memory block = pool.take(bytes, stream());
    if (pool.held() > before && budget_.within(device_.memory()).free < kHeadroom / 2)
      block.reset();
    return block;
  };
  if (Memory block = take()) return block;
  cuda::ScratchPool::trim_all(device_.ordinal());
  Memory block = take();
  if (!block) pool.trim();
  return block;
}

Memory Queue::allocate(size_t bytes) {
  if (Memory block = try_allocate(bytes)) return block;
  throw OutOfMemory(text("cuda:", device_.ordinal(), " has no room for an array of ",
                         bytes_text(bytes), ", with ",
                         bytes_text(budget_.within(device_.memory()).free),
                         " free; use a smaller batch, or free other arrays or tables"));
}

void Queue::pace() {
  if (++ops_ % kOpsBetweenMarks) return;
  cudaEvent_t oldest = marks_[ops_ / kOpsBetweenMarks % marks_.size()].get();
  check(cudaEventSynchronize(oldest), "running dense ops");
  check(cudaEventRecord(oldest, stream()), "running dense ops");
}

void Queue::synchronize() const { check(cudaStreamSynchronize(stream()), "running dense ops"); }

void Queue::check_alive() const {
  const cudaError_t status = cudaStreamQuery(stream());
  if (status != cudaErrorNotReady) check(status, "running dense ops");
  cudaGetLastError();
}

}  // namespace hotrows::dense::gpu
