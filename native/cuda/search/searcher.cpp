#include "cuda/search/searcher.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/format.h"
#include "cuda/common/scratch_pool.h"
#include "cuda/search/top_k.h"

namespace hotrows::cuda {
namespace {

// With 64 queries the lists take 32 MiB, whatever the table's size.
constexpr uint32_t kListCapacity = 32768;
// Spares a search of one query an allocation.
constexpr size_t kSpareBytes = size_t{640} << 10;
// In bytes of rows, between two looks at the clock. The bus is that much slower than the GPU.
constexpr uint64_t kScanBetweenChecks = uint64_t{4} << 30, kBusCost = 32;

// A sweep scans a thin, even sample of the table, and then ever denser ones until it has seen all.
// Each is `growth` times the size of the last, so about k times that many rows pass its bounds,
// whatever order the rows are in.
struct Schedule {
  uint32_t growth = 1, stride = 1;  // Of the first sample.

  Schedule(uint32_t tiles, uint32_t k) {
    const double first_tiles = std::max(4096u, 8 * k) / kTilePlaces;
    if (tiles <= 2 * first_tiles) return;
    const double most = std::clamp(kListCapacity / (4 * k), 2u, 64u);
    const int rounds = std::ceil(std::log(tiles / first_tiles) / std::log(most));
    growth = std::ceil(std::pow(tiles / first_tiles, 1.0 / rounds));
    for (int round = 0; round < rounds; ++round) stride *= growth;
  }
};

// All tiles, in an order that has no long run from any one part of the table.
Route scattered(uint32_t tiles) {
  uint32_t stride = tiles * 0.618;
  while (std::gcd(stride, tiles) != 1) ++stride;
  return {.first = 0, .last = tiles, .stride = stride, .wrap = tiles};
}

class CudaSearcher final : public Searcher {
 public:
  explicit CudaSearcher(const Device& device)
      : device_(device), stream_(device.make_stream(Priority::kBackground)) {
    load_scan_kernels();
    load_contest_kernels();
    void* report = nullptr;
    if (!had_room(cudaHostAlloc(&report, sizeof(ContestReport), cudaHostAllocMapped),
                  "pinning memory")) {
      throw OutOfMemory("NVIDIA's driver refused to pin the host memory that searches need");
    }
    report_ = static_cast<ContestReport*>(report);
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
    wait();  // Only then may another stream use it.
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
      cudaStreamSynchronize(stream_.get());  // Kernels may be using the caller's memory.
      throw;
    }
  }

 private:
  std::optional<uint32_t> run(const Sweep& sweep) {
    Contest contest = describe(sweep);
    const Memory scratch = lay_out(sweep, contest);
    *report_ = {};
    unchecked_ = 0;
    open_contest(contest, sweep.queries, sweep.dtype, stream_.get());

    const uint32_t tiles = (sweep.places.last - sweep.places.first + kTilePlaces - 1) / kTilePlaces;
    const Schedule schedule(tiles, sweep.k);
    const auto multiples = [&](uint64_t stride) -> uint32_t {
      return (tiles + stride - 1) / stride;
    };
    visit(sweep, contest, {0, multiples(schedule.stride), schedule.stride});
    for (uint32_t stride = schedule.stride; stride > 1; stride /= schedule.growth) {
      cut(contest, nullptr, nullptr, stream_.get());
      const uint32_t next = stride / schedule.growth;
      visit(sweep, contest, {0, multiples(next) - multiples(stride), next, schedule.growth});
    }
    while (true) {
      cut(contest, sweep.hits, sweep.counts, stream_.get());
      wait();
      for (uint32_t q = 0; q < sweep.count; ++q) {
        if (report_->not_finite[q]) return q;
      }
      if (!report_->overflowed) return std::nullopt;
      // The samples misled. The bounds still hold, and each full list has raised its own.
      report_->overflowed = 0;
      sweep.check_time();
      visit(sweep, contest, scattered(tiles));
    }
  }

  Contest describe(const Sweep& sweep) const {
    const RowsView& rows = sweep.places.rows;
    Contest contest{};
    contest.places = sweep.places;
    contest.ranking = sweep.ranking;
    contest.count = sweep.count;
    const uint32_t together = kTileQueries * (sweep.count > kTileQueries ? kBatchTiles : 1);
    contest.padded_count = (sweep.count + together - 1) / together * together;
    contest.k = sweep.k;
    contest.columns = (rows.dim + kQueryColumns - 1) / kQueryColumns * kQueryColumns;
    contest.capacity = std::min<uint64_t>(kListCapacity, sweep.places.last - sweep.places.first);
    // A distance that is made from a product would cancel, so l2 takes differences instead.
    contest.tensor_cores =
        size_of(rows.dtype) == 2 && rows.dim % 8 == 0 && sweep.ranking.metric != Metric::kL2;
    contest.report = report_;
    return contest;
  }

  Memory lay_out(const Sweep& sweep, Contest& contest) {
    const size_t padded = contest.padded_count;
    const Exclusions& given = sweep.exclusions;
    const size_t excluded = given.offsets ? given.offsets[sweep.count] : 0;
    int64_t* keys = nullptr;
    uint32_t* offsets = nullptr;
    const auto carve = [&](Carver block) {
      contest.queries = block.take<float>(padded * contest.columns);
      contest.gates = block.take<Gate>(padded);
      contest.bounds = block.take<Hit>(padded);
      contest.lengths = block.take<ListLength>(padded);
      contest.lists = block.take<Hit>(size_t{sweep.count} * contest.capacity);
      offsets = block.take<uint32_t>(sweep.count + 1);
      keys = block.take<int64_t>(excluded);
      return block.used();
    };
    const size_t bytes = carve(Carver());
    Memory scratch = spare_ && bytes <= kSpareBytes ? nullptr : take(bytes);
    carve(Carver(scratch ? scratch.get() : spare_.get()));
    if (excluded) {
      upload(offsets, given.offsets, sweep.count + 1);
      upload(keys, given.keys, excluded);
      contest.exclusions = {keys, offsets};
    }
    return scratch;
  }

  void visit(const Sweep& sweep, const Contest& contest, Route route) {
    const uint64_t tile_work = kTilePlaces * std::max<uint64_t>(sweep.places.rows.row_bytes(), 64) *
                               passes_of(contest) * (sweep.on_host ? kBusCost : 1);
    // Never so few that part of the GPU is idle.
    const uint64_t most = std::max<uint64_t>(kScanBetweenChecks / tile_work,
                                             16 * device_.properties().multiProcessorCount);
    for (const uint32_t end = route.last; route.first < end; route.first = route.last) {
      if (unchecked_ >= kScanBetweenChecks / 2) {
        wait();
        sweep.check_time();
        unchecked_ = 0;
      }
      route.last = std::min<uint64_t>(route.first + most, end);
      scan(contest, route, sweep.on_host, device_, stream_.get());
      unchecked_ += (route.last - route.first) * tile_work;
    }
  }

  Memory take(size_t bytes) {
    if (Memory block = device_.scratch(bytes, stream_.get())) return block;
    throw OutOfMemory(text(
        "the GPU has no room for the ", bytes_text(bytes),
        " that this search needs while it runs; send fewer queries at a time, or drop a table"));
  }

  template <class T>
  void upload(T* to, const T* from, size_t count) {
    check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyHostToDevice, stream_.get()),
          "copying a search to the GPU");
  }

  void wait() { check(cudaStreamSynchronize(stream_.get()), "running a search"); }

  const Device& device_;
  OwnedStream stream_;
  Memory spare_;
  ContestReport* report_;
  uint64_t unchecked_ = 0;
};

}  // namespace

std::unique_ptr<Searcher> make_searcher(const Device& device) {
  const Device::Scope scope(device);
  return std::make_unique<CudaSearcher>(device);
}

}  // namespace hotrows::cuda
