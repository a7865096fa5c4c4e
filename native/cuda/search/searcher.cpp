#include "cuda/search/searcher.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/common/scratch_pool.h"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {
namespace {

// With 64 queries the lists take 32 MiB, whatever the table's size.
constexpr uint32_t kListCapacity = 32768;
// The searcher keeps this much memory, so that a search with one query needs no allocation.
constexpr size_t kSpareBytes = size_t{640} << 10;
// The deadline is checked at least once for this many bytes of rows. A byte of a host table counts
// kBusCost times, because the PCIe bus is that much slower than the GPU's memory.
constexpr uint64_t kScanBetweenChecks = uint64_t{4} << 30, kBusCost = 32;

// A `Schedule` plans the rounds of a sweep. The first round scans a sparse, evenly spaced sample of
// the tiles, and later rounds scan denser samples until all tiles are done. Each sample is `growth`
// times as large as the previous one, so about k * growth rows pass the bounds in a round, however
// the rows are ordered.
struct Schedule {
  // `stride` is the distance between the tiles of the first sample.
  uint32_t growth = 1, stride = 1;

  Schedule(uint32_t tiles, uint32_t k) {
    const double first_tiles = std::max(4096u, 8 * k) / kTilePositions;
    if (tiles <= 2 * first_tiles) return;
    const double most = std::clamp(kListCapacity / (4 * k), 2u, 64u);
    const int rounds = std::ceil(std::log(tiles / first_tiles) / std::log(most));
    growth = std::ceil(std::pow(tiles / first_tiles, 1.0 / rounds));
    for (int round = 0; round < rounds; ++round) stride *= growth;
  }
};

// Returns all tiles in an order that jumps around the table, so that no part of it is scanned for
// long.
TileSequence scattered(uint32_t tiles) {
  uint32_t stride = tiles * 0.618;
  while (std::gcd(stride, tiles) != 1) ++stride;
  return {.first = 0, .last = tiles, .stride = stride, .wrap = tiles};
}

// `CudaSearcher` runs a sweep on a low-priority stream, as alternating scans and top-k selections.
class CudaSearcher final : public Searcher {
 public:
  explicit CudaSearcher(const Device& device)
      : device_(device), stream_(device.make_stream(Priority::kBackground)) {
    load_scan_kernels();
    load_top_k_kernels();
    void* report = nullptr;
    if (!had_room(cudaHostAlloc(&report, sizeof(TopKReport), cudaHostAllocMapped),
                  "pinning memory")) {
      throw OutOfMemory("NVIDIA's driver refused to pin the host memory that searches need");
    }
    report_ = static_cast<TopKReport*>(report);
    spare_ = device.scratch(kSpareBytes, stream_.get());
    device.scratch_pool().add_stream(stream_.get());
  }
  ~CudaSearcher() override {
    const Device::Scope scope(device_);
    device_.scratch_pool().remove_stream(stream_.get());
    spare_.reset();
    cudaFreeHost(report_);
  }

  Memory borrow(size_t bytes) override {
    const Device::Scope scope(device_);
    Memory block = take(bytes);
    wait();  // Another stream may use the block only once the allocation has completed.
    return Memory(block.release(), [this, free = block.get_deleter()](std::byte* p) {
      const Device::Scope scope(device_);
      free(p);
    });
  }

  std::optional<uint32_t> sweep(const Sweep& sweep) override {
    const Device::Scope scope(device_);
    try {
      return run(sweep);
    } catch (...) {
      cudaStreamSynchronize(stream_.get());  // Kernels may still be using the caller's memory.
      throw;
    }
  }

 private:
  std::optional<uint32_t> run(const Sweep& sweep) {
    TopKState top_k = describe(sweep);
    const Memory scratch = lay_out(sweep, top_k);
    *report_ = {};
    unchecked_ = 0;
    init_top_k(top_k, sweep.queries, sweep.dtype, stream_.get());

    const uint32_t tiles =
        (sweep.range.last - sweep.range.first + kTilePositions - 1) / kTilePositions;
    const Schedule schedule(tiles, sweep.k);
    const auto multiples = [&](uint64_t stride) -> uint32_t {
      return (tiles + stride - 1) / stride;
    };
    visit(sweep, top_k, {0, multiples(schedule.stride), schedule.stride});
    for (uint32_t stride = schedule.stride; stride > 1; stride /= schedule.growth) {
      select_top_k(top_k, nullptr, nullptr, stream_.get());
      const uint32_t next = stride / schedule.growth;
      visit(sweep, top_k, {0, multiples(next) - multiples(stride), next, schedule.growth});
    }
    while (true) {
      select_top_k(top_k, sweep.hits, sweep.counts, stream_.get());
      wait();
      for (uint32_t q = 0; q < sweep.count; ++q) {
        if (report_->not_finite[q]) return q;
      }
      if (!report_->overflowed) return std::nullopt;
      // A list overflowed, because the samples were not representative, so scan everything again.
      // The bounds are still valid, and each list that overflowed has raised its bound.
      report_->overflowed = 0;
      sweep.checkpoint();
      visit(sweep, top_k, scattered(tiles));
    }
  }

  TopKState describe(const Sweep& sweep) const {
    const RowsView& rows = sweep.range.rows;
    TopKState top_k{};
    top_k.range = sweep.range;
    top_k.ranking = sweep.ranking;
    top_k.count = sweep.count;
    const uint32_t together = kTileQueries * (sweep.count > kTileQueries ? kBatchTiles : 1);
    top_k.padded_count = (sweep.count + together - 1) / together * together;
    top_k.k = sweep.k;
    top_k.columns = (rows.dim + kQueryColumns - 1) / kQueryColumns * kQueryColumns;
    top_k.capacity = std::min<uint64_t>(kListCapacity, sweep.range.last - sweep.range.first);
    // Tensor cores compute only products, and a distance computed from products would suffer
    // cancellation. So l2 subtracts instead.
    top_k.tensor_cores =
        size_of(rows.dtype) == 2 && rows.dim % 8 == 0 && sweep.ranking.metric != Metric::kL2;
    top_k.report = report_;
    return top_k;
  }

  Memory lay_out(const Sweep& sweep, TopKState& top_k) {
    const size_t padded = top_k.padded_count;
    const Exclusions& given = sweep.exclusions;
    const size_t excluded = given.offsets ? given.offsets[sweep.count] : 0;
    int64_t* keys = nullptr;
    uint32_t* offsets = nullptr;
    const auto assign_arrays = [&](BumpAllocator block) {
      top_k.queries = block.take<float>(padded * top_k.columns);
      top_k.thresholds = block.take<Threshold>(padded);
      top_k.bounds = block.take<Hit>(padded);
      top_k.lengths = block.take<ListLength>(padded);
      top_k.lists = block.take<Hit>(size_t{sweep.count} * top_k.capacity);
      offsets = block.take<uint32_t>(sweep.count + 1);
      keys = block.take<int64_t>(excluded);
      return block.used();
    };
    const size_t bytes = assign_arrays(BumpAllocator());
    Memory scratch = spare_ && bytes <= kSpareBytes ? nullptr : take(bytes);
    assign_arrays(BumpAllocator(scratch ? scratch.get() : spare_.get()));
    if (excluded) {
      upload(offsets, given.offsets, sweep.count + 1);
      upload(keys, given.keys, excluded);
      top_k.exclusions = {keys, offsets};
    }
    return scratch;
  }

  void visit(const Sweep& sweep, const TopKState& top_k, TileSequence sequence) {
    const uint64_t tile_work = kTilePositions *
                               std::max<uint64_t>(sweep.range.rows.row_bytes(), 64) *
                               passes_of(top_k) * (sweep.on_host ? kBusCost : 1);
    // A launch always has enough tiles to occupy the whole GPU, or the bus.
    const uint64_t fewest = sweep.on_host ? 64 : 8 * device_.properties().multiProcessorCount;
    const uint64_t most = std::max(kScanBetweenChecks / tile_work, fewest);
    for (const uint32_t end = sequence.last; sequence.first < end; sequence.first = sequence.last) {
      if (unchecked_ >= kScanBetweenChecks / 2) {
        wait();
        sweep.checkpoint();
        unchecked_ = 0;
      }
      sequence.last = std::min<uint64_t>(sequence.first + most, end);
      scan(top_k, sequence, sweep.on_host, device_, stream_.get());
      unchecked_ += (sequence.last - sequence.first) * tile_work;
    }
  }

  Memory take(size_t bytes) {
    if (Memory block = device_.scratch(bytes, stream_.get())) return block;
    throw no_scratch_error(bytes, "search", "queries");
  }

  template <class T>
  void upload(T* to, const T* from, size_t count) {
    copy_async(to, from, count * sizeof(T), stream_.get());
  }

  void wait() { check(cudaStreamSynchronize(stream_.get()), "running a search"); }

  const Device& device_;
  OwnedStream stream_;
  Memory spare_;
  TopKReport* report_;
  uint64_t unchecked_ = 0;
};

}  // namespace

std::unique_ptr<Searcher> make_searcher(const Device& device) {
  const Device::Scope scope(device);
  return std::make_unique<CudaSearcher>(device);
}

}  // namespace hotrows::cuda
