#include "cpu/search/searcher.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <deque>
#include <span>
#include <system_error>
#include <thread>

#include "cpu/common/cores.h"
#include "cpu/common/prefetch.h"
#include "cpu/common/row.h"
#include "cpu/search/score.h"

namespace hotrows::cpu {
namespace {

// Threads take chunks of about this many multiplications, which is about a millisecond of work.
constexpr uint64_t kChunkWork = uint64_t{4} << 20;

// `PreparedQueries` holds a sweep's queries in the form that `score` takes: as padded float32
// values, each with its factor.
struct PreparedQueries {
  std::vector<float> values, factors;
  std::optional<uint32_t> not_finite;

  explicit PreparedQueries(const Sweep& sweep) {
    const uint32_t dim = sweep.range.rows.dim, padded = padded_dim(dim);
    values.resize(size_t{sweep.count} * padded);
    for (uint32_t q = 0; q < sweep.count; ++q) {
      const std::span query(&values[size_t{q} * padded], dim);
      with_type(sweep.dtype, [&]<class T>(T) {
        const auto* all = static_cast<const std::byte*>(sweep.queries);
        widen_row<T>(all + size_t{q} * dim * sizeof(T), dim, query.data());
      });
      if (!std::ranges::all_of(query, [](float x) { return std::isfinite(x); })) {
        not_finite = q;
        return;
      }
      double squares = 0;
      if (sweep.ranking.metric == Metric::kCosine) {
        float largest = 0;
        for (float x : query) largest = std::max(largest, fabsf(x));
        const int shift = Ranking::shift_for(largest, 0);
        for (float& x : query) x = ldexpf(x, shift);
        for (float x : query) squares += double{x} * x;
      }
      factors.push_back(sweep.ranking.query_factor(0, squares));
    }
  }
};

// A `TopKState` holds the best hits so far for one query, unordered. When it has 2k hits, it keeps
// the best k. It allocates only in its constructor.
class TopKState {
 public:
  explicit TopKState(uint32_t k) : k_(k) { hits_.reserve(2 * k); }

  const Hit& bound() const { return bound_; }
  std::span<const Hit> hits() const { return hits_; }
  void add(const Hit& hit) {
    hits_.push_back(hit);
    if (hits_.size() < 2 * k_) return;
    std::ranges::nth_element(hits_, hits_.begin() + k_ - 1, better);
    hits_.resize(k_);
    bound_ = hits_.back();
  }

 private:
  uint32_t k_;
  std::vector<Hit> hits_;
  Hit bound_{};  // A hit that is worse than this cannot be among the best k.
};

// A `Sweeper` holds one thread's state in a sweep: its tile, and its best hits for each query.
class Sweeper {
 public:
  Sweeper(const Sweep& sweep, const PreparedQueries& queries)
      : sweep_(sweep), widened_(kTileRows * padded_dim(sweep.range.rows.dim)) {
    tile_.shape = sweep.range.rows;
    tile_.metric = sweep.ranking.metric;
    tile_.count = sweep.count;
    tile_.queries = queries.values.data();
    tile_.factors = queries.factors.data();
    tile_.widened = widened_.data();
    std::ranges::fill(tile_.floors, -INFINITY);
    for (uint32_t q = 0; q < sweep.count; ++q) lists_.emplace_back(sweep.k);
  }

  const TopKState& list(uint32_t query) const { return lists_[query]; }

  void visit(uint64_t first, uint64_t last) {
    const ScanRange& range = sweep_.range;
    const size_t row_bytes = range.rows.row_bytes();
    const auto row_of = [&](const ScanRange::KeyAndSlot& item) {
      return static_cast<const std::byte*>(range.rows.data) + (item.slot_plus_one - 1) * row_bytes;
    };
    uint32_t filled = 0;
    for (uint64_t position = first; position < last; ++position) {
      if (const auto ahead = range.at(position + 2 * kPrefetchDistance); ahead.slot_plus_one) {
        prefetch(row_of(ahead), row_bytes);
      }
      const auto item = range.at(position);
      if (!item.slot_plus_one) continue;
      keys_[filled] = item.key;
      tile_.rows[filled++] = row_of(item);
      if (filled < kTileRows) continue;
      offer(filled);
      filled = 0;
    }
    if (!filled) return;
    std::fill(tile_.rows + filled, tile_.rows + kTileRows, tile_.rows[0]);
    offer(filled);
  }

 private:
  void offer(uint32_t rows) {
    const Ranking ranking = sweep_.ranking;
    for (uint64_t left = score(tile_); left; left &= left - 1) {
      const uint32_t q = std::countr_zero(left);
      TopKState& list = lists_[q];
      for (uint32_t r = 0; r < rows; ++r) {
        if (tile_.gains[q][r] < tile_.floors[q]) continue;
        const Hit hit{ranking.tie_break(keys_[r]), ranking.score_bits(tile_.gains[q][r])};
        if (better(hit, list.bound()) && !sweep_.exclusions.has(q, keys_[r])) list.add(hit);
      }
      tile_.floors[q] = ranking.floor(list.bound().score_bits);
    }
  }

  const Sweep& sweep_;
  std::vector<float> widened_;
  std::vector<TopKState> lists_;
  Tile tile_;
  int64_t keys_[kTileRows];
};

void merge_lists(const std::deque<Sweeper>& sweepers, const Sweep& sweep) {
  std::vector<Hit> all;
  for (uint32_t q = 0; q < sweep.count; ++q) {
    all.clear();
    for (const Sweeper& each : sweepers) {
      all.insert(all.end(), each.list(q).hits().begin(), each.list(q).hits().end());
    }
    Hit* const best = sweep.hits + q * sweep.k;
    sweep.counts[q] =
        std::partial_sort_copy(all.begin(), all.end(), best, best + sweep.k, better) - best;
  }
}

// `CpuSearcher` splits a sweep into chunks, scans them on several threads, and merges the threads'
// best hits.
class CpuSearcher final : public Searcher {
 public:
  Memory borrow(size_t bytes) override { return heap_block(bytes); }

  std::optional<uint32_t> sweep(const Sweep& sweep) override {
    const PreparedQueries queries(sweep);
    if (queries.not_finite) return queries.not_finite;
    const ScanRange& range = sweep.range;
    // Fetching a row costs about as much as three more queries would.
    const uint64_t row_work = uint64_t{padded_dim(range.rows.dim)} * (sweep.count + 3);
    const uint64_t chunk = std::max<uint64_t>(kChunkWork / row_work / kTileRows, 1) * kTileRows;
    const uint64_t chunks = (range.last - range.first) / chunk;
    std::deque<Sweeper> sweepers;
    do {
      sweepers.emplace_back(sweep, queries);
    } while (sweepers.size() < std::min<uint64_t>(threads_, chunks));

    std::atomic<uint64_t> next = range.first;
    const auto visit_next = [&](Sweeper& sweeper) {
      const uint64_t first = next.fetch_add(chunk);
      if (first < range.last) sweeper.visit(first, std::min(first + chunk, range.last));
      return first + chunk < range.last;
    };
    {
      std::vector<std::jthread> helpers;
      try {
        for (size_t i = 1; i < sweepers.size(); ++i) {
          helpers.emplace_back([&, i](std::stop_token stop) {
            while (!stop.stop_requested() && visit_next(sweepers[i])) continue;
          });
        }
      } catch (const std::system_error&) {  // If a thread cannot start, the others do its share.
      }
      while (visit_next(sweepers[0])) sweep.checkpoint();
    }
    merge_lists(sweepers, sweep);
    return std::nullopt;
  }

 private:
  const unsigned threads_ = half_of_the_cores();
};

}  // namespace

std::unique_ptr<Searcher> make_searcher() { return std::make_unique<CpuSearcher>(); }

}  // namespace hotrows::cpu
