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

// Returns whether to copy all of a job's inputs in one transfer. A slice copies only what it needs.
bool worth_uploading(const Job& job) {
  return !job.sliced && job.input_bytes >= kUploadFrom &&
         std::ranges::any_of(job.ops, [](const Op& op) { return op.kind == OpKind::kPool; });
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
  uint32_t first_id;  // The position of the selection's first id within its op.

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<Locate>(block);
    IdOutcome outcome;
    if (i < selection.count) {
      uintptr_t address = locator.locate(selection, __ldg(selection.slots + i), outcome);
      if (outcome.miss && bins.count) address = bins.add(address, locator.rows.data);
      if (addresses) addresses[i] = address;
      if (found) found[i] = outcome.found;
    }
    report(outcome, first_id + i, block_counters + block);
  }
};

// A `ReadBatch` collects the parts of a batch of reads, and launches their kernels in order:
// locate, fetch misses, gather and pool.
class ReadBatch {
 public:
  ReadBatch(std::span<int64_t> spare, const Device& device, cudaStream_t stream)
      : spare_(spare), device_(device), stream_(stream), locates_(stream) {}

  // Adds the parts of one job. If there is no memory for them, the job gets an error instead.
  void add_job(std::span<const ReadPart> parts) {
    Job& job = *parts[0].job;
    const size_t first_read = reads_.size();
    int64_t* addresses;
    try {
      addresses = take_addresses(parts);
      const Upload upload(job, worth_uploading(job) ? take_scratch(job.input_bytes) : nullptr,
                          stream_);
      for (const ReadPart& part : parts) reads_.push_back(describe(part, upload));
    } catch (const OutOfMemory&) {
      reads_.erase(reads_.begin() + first_read, reads_.end());
      job.error = std::current_exception();
      return;
    }
    for (Read& read : std::span(reads_).subspan(first_read)) {
      const Op& op = *read.op;
      if (op.block_counters.empty()) continue;
      const uint32_t first_id = read.part->first_id, ids = read.selection.count;
      const MissBins bins = bins_for(*read.part);
      if (bins.count)
        read.miss_rate -= std::min(read.miss_rate, float(bins.count) * MissBins::kRows / ids);
      locates_.add(
          {op.locator(), read.selection, op.indirect() ? addresses : nullptr,
           op.found ? op.found + first_id : nullptr, op.block_counters.data(), bins, first_id},
          ids);
      if (!op.indirect()) continue;
      read.selection = with_slots(read.selection, addresses);
      addresses += ids;
    }
  }

  void start() {
    locates_.go();
    Launch<FetchMisses> fetches(stream_);
    // These take the whole bus, because the blocks of a limited grid would drift out of order.
    for (const FetchMisses& task : fetches_) fetches.add(task, task.threads());
    fetches.go();
    gather(reads_, stream_);
    pool(reads_, stream_);
  }

 private:
  std::byte* take_scratch(size_t bytes) {
    return scratch_.emplace_back(device_.scratch(bytes, stream_)).get();
  }

  std::byte* require_scratch(size_t bytes) {
    if (std::byte* memory = take_scratch(bytes)) return memory;
    throw no_scratch_error(bytes, "read", "ids");
  }

  int64_t* take_addresses(std::span<const ReadPart> parts) {
    size_t count = 0;
    for (const ReadPart& part : parts) count += part.op->indirect() ? part.ids() : 0;
    if (count > spare_.size())
      return reinterpret_cast<int64_t*>(require_scratch(count * sizeof(int64_t)));
    return std::exchange(spare_, spare_.subspan(count)).data();
  }

  // Returns where kernels should read `count` values of a pool's array in host memory, from `first`
  // on. If the GPU has no room for a copy, that is the pinned memory itself.
  template <class T>
  const T* pool_input(const Upload& upload, const T* array, size_t first, size_t count) {
    if (!array) return nullptr;
    const T* const input = upload(array + first);
    if (input != array + first || count * sizeof(T) < kUploadFrom) return input;
    std::byte* copy = take_scratch(count * sizeof(T));
    if (!copy) return input;
    copy_async(copy, input, count * sizeof(T), stream_);
    return reinterpret_cast<const T*>(copy);
  }

  Read describe(const ReadPart& part, const Upload& upload) {
    const Op& op = *part.op;
    const auto input = [&](const auto* array, bool on_device, size_t first, size_t count) {
      if (op.kind == OpKind::kPool && !on_device) return pool_input(upload, array, first, count);
      return array ? upload(array + first) : nullptr;
    };
    Selection selection = op.selection;
    selection.count = part.ids();
    selection.bags = part.last - part.first;
    selection.slots = input(selection.slots, op.ids_on_device, part.first_id, part.ids());
    selection.weights = input(selection.weights, op.weights_on_device, part.first_id, part.ids());
    selection.offsets = input(op.segments.count ? op.segments.offsets : selection.offsets,
                              op.offsets_on_device, part.first, selection.bags + 1);
    const int64_t* seeds =
        op.strings ? input(op.seeds(), false, part.first_id, part.ids()) : selection.slots;
    Read read{&part, &op, selection, seeds, op.table->miss_rate()};
    if (!op.segments.count) return read;
    const auto lay_out = [&](BumpAllocator block) {
      read.segment_rows = block.take<float>(size_t{selection.bags} * op.table->shape().dim);
      read.segment_counts = block.take<uint32_t>(selection.bags);
      return block.used();
    };
    lay_out(BumpAllocator(require_scratch(lay_out(BumpAllocator()))));
    read.combiner = part.combiner(read.segment_rows, read.segment_counts);
    const auto [first, last] = part.bags();
    read.combiner.segments.of_bags = input(op.segments.of_bags, false, first, last - first + 1);
    return read;
  }

  // Returns no bins if they are not worthwhile or the GPU has no room. The read works without them.
  MissBins bins_for(const ReadPart& part) {
    const Op& op = *part.op;
    const uint32_t count = MissBins::count_for(part, bin_bytes_);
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

void read(std::span<const ReadPart> parts, std::span<int64_t> spare, const Device& device,
          cudaStream_t stream) {
  ReadBatch batch(spare, device, stream);
  while (!parts.empty()) {
    const auto of_another_job = [&](const ReadPart& part) { return part.job != parts[0].job; };
    const size_t count = std::ranges::find_if(parts, of_another_job) - parts.begin();
    batch.add_job(parts.first(count));
    parts = parts.subspan(count);
  }
  batch.start();
}

void load_read_kernels() {
  load_kernels<Locate, FetchMisses>();
  load_gather_kernels();
  load_pool_kernels();
}

}  // namespace hotrows::cuda
