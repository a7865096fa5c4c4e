#include "cuda/common/counters.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/upload.h"
#include "cuda/read/fetch_misses.cuh"
#include "cuda/read/read.h"
#include "cuda/read/reads.cuh"

namespace hotrows::cuda {
namespace {

// Reading ids directly from pinned memory saves a small job a copy. But a pool reads its ids a few
// at a time, so from this size it is faster to copy them to the GPU.
constexpr size_t kUploadFrom = size_t{32} << 10;

constexpr size_t kBinBytes = size_t{160} << 20;  // The limit on the `MissBins` of one batch.

bool worth_uploading(const Job& job) {
  return job.input_bytes >= kUploadFrom &&
         std::ranges::any_of(job.ops, [](const Op& op) { return op.kind == OpKind::kPool; });
}

size_t addresses_of(const Job& job) {
  size_t count = 0;
  for (const Op& op : job.ops) count += op.indirect() ? op.selection.count : 0;
  return count;
}

// `Locate` is the kernel that finds rows through the index and the cache. Each thread handles one
// id, so that the many threads that later copy the row's slices need not repeat the search.
struct Locate {
  static constexpr int kThreads = IdCounters::kIds;
  RowLocator locator;
  Selection selection;
  int64_t* addresses;  // Either `addresses` or `found` may be null.
  uint8_t* found;
  IdCounters* block_counters;
  MissBins bins;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<Locate>(block);
    IdOutcome outcome;
    if (i < selection.count) {
      uintptr_t address = locator.locate(selection, __ldg(selection.slots + i), outcome);
      if (outcome.miss && bins.count) address = bins.add(address, locator.rows.data);
      if (addresses) addresses[i] = address;
      if (found) found[i] = outcome.found;
    }
    report(outcome, i, block_counters + block);
  }
};

// A `ReadBatch` collects the ops of a batch of reads, and launches their kernels in order: locate,
// fetch misses, gather and pool.
class ReadBatch {
 public:
  ReadBatch(std::span<int64_t> spare, const Device& device, cudaStream_t stream)
      : spare_(spare), device_(device), stream_(stream), locates_(stream) {}

  void add(Job& job) {
    int64_t* addresses = spare_.data();
    if (const size_t count = addresses_of(job); count <= spare_.size()) {
      spare_ = spare_.subspan(count);
    } else if (!(addresses = reinterpret_cast<int64_t*>(take_scratch(count * sizeof *addresses)))) {
      job.error =
          std::make_exception_ptr(no_scratch_error(count * sizeof *addresses, "read", "ids"));
      return;
    }
    // If the GPU has no room for the copy, the kernels read the inputs from pinned memory.
    const Upload upload(job, worth_uploading(job) ? take_scratch(job.input_bytes) : nullptr,
                        stream_);
    for (const Op& op : job.ops) {
      Read& read = reads_.emplace_back(Read{&op, upload(op.selection), upload(op.seeds())});
      if (op.block_counters.empty()) continue;
      locates_.add({op.locator(), read.selection, op.indirect() ? addresses : nullptr, op.found,
                    op.block_counters.data(), bins_for(op)},
                   op.selection.count);
      if (!op.indirect()) continue;
      read.selection = with_slots(read.selection, addresses);
      addresses += op.selection.count;
    }
  }

  void start() {
    locates_.go();
    Launch<FetchMisses> fetches(stream_);
    for (const FetchMisses& task : fetches_) fetches.add(task, task.threads());
    fetches.go();
    gather(reads_, stream_);
    pool(reads_, stream_);
  }

 private:
  std::byte* take_scratch(size_t bytes) {
    return scratch_.emplace_back(device_.scratch(bytes, stream_)).get();
  }

  // Returns no bins if they are not worthwhile or the GPU has no room. The read works without them.
  MissBins bins_for(const Op& op) {
    const uint32_t count = MissBins::count_for(op, bin_bytes_);
    if (!count) return {};
    BumpAllocator sizes;
    MissBins::allocate_from(sizes, op.table->rows(), count);
    std::byte* memory = take_scratch(sizes.used());
    if (!memory) return {};
    bin_bytes_ -= std::min(bin_bytes_, sizes.used());
    BumpAllocator block(memory);
    const MissBins bins = MissBins::allocate_from(block, op.table->rows(), count);
    check(cudaMemsetAsync(bins.fills, 0, count * sizeof *bins.fills, stream_), "clearing scratch");
    fetches_.push_back(FetchMisses::of(bins));
    return bins;
  }

  std::span<int64_t> spare_;
  const Device& device_;
  cudaStream_t stream_;
  size_t bin_bytes_ = kBinBytes;
  std::vector<Memory> scratch_;
  std::vector<Read> reads_;
  std::vector<FetchMisses> fetches_;
  Launch<Locate> locates_;
};

}  // namespace

void read(std::span<Job* const> jobs, std::span<int64_t> spare, const Device& device,
          cudaStream_t stream) {
  ReadBatch batch(spare, device, stream);
  for (Job* job : jobs) batch.add(*job);
  batch.start();
}

void load_read_kernels() {
  load_kernels<Locate, FetchMisses>();
  load_gather_kernels();
  load_pool_kernels();
}

}  // namespace hotrows::cuda
