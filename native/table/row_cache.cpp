#include "table/row_cache.h"

#include <algorithm>

namespace hotrows {
namespace {

using namespace std::chrono_literals;

// With this many, each slot has its own miss count if the cache holds a tenth of the table.
constexpr size_t kMissCountsPerLine = 12;
// This keeps indices into the miss counts within 32 bits.
constexpr size_t kMaxSets = size_t{1} << 25;
// Reads wait while a refill runs, so a refill copies at most kRefillBytes, and starts only when
// many slots are nominated or kRefillPause has passed.
constexpr size_t kRefillBytes = size_t{16} << 20;
constexpr uint64_t kManyLineRequests = 1024;
constexpr auto kRefillPause = 2ms;
constexpr uint64_t kReadsPerLineBetweenAgeing = 64;

size_t aligned_lines(const CacheView& view) {
  const size_t bytes = size_t{view.set_count} * view.ways * view.row_bytes;
  return (bytes + sizeof(CacheSet) - 1) / sizeof(CacheSet) * sizeof(CacheSet);
}

}  // namespace

RowCache::RowCache(size_t budget, size_t row_bytes, uint64_t slots) {
  constexpr size_t kPerSet = sizeof(CacheSet) + sizeof(uint32_t);
  const size_t per_line = row_bytes + kMissCountsPerLine;
  budget -= std::min(budget, sizeof(CacheSet));  // Leave room to align the sets.
  if (budget < kPerSet + per_line || !slots) return;
  const size_t ways = std::min<size_t>((budget - kPerSet) / per_line, kMaxWays);
  view_.ways = ways;
  view_.row_bytes = row_bytes;
  view_.set_count =
      std::min({budget / (kPerSet + ways * per_line), (slots + ways - 1) / ways, kMaxSets});
  view_.miss_count = std::min(view_.set_count * ways * kMissCountsPerLine, slots);
  view_.wanted_count = std::min<size_t>(view_.set_count, kRefillBytes / row_bytes);
  bytes_ = aligned_lines(view_) + view_.set_count * sizeof(CacheSet) +
           view_.wanted_count * sizeof(uint32_t) + view_.miss_count;
}

void RowCache::adopt(Memory memory) {
  memory_ = std::move(memory);
  view_.lines = memory_.get();
  view_.sets = reinterpret_cast<CacheSet*>(view_.lines + aligned_lines(view_));
  view_.wanted = reinterpret_cast<uint32_t*>(view_.sets + view_.set_count);
  view_.misses = reinterpret_cast<uint8_t*>(view_.wanted + view_.wanted_count);
}

bool RowCache::ageing_due() const {
  return reads_ >= kReadsPerLineBetweenAgeing * view_.set_count * view_.ways;
}

bool RowCache::note_reads(const IdCounters& counters) {
  if (!view_.lines) return false;
  line_requests_ += counters.new_entries;
  reads_ += counters.hits + counters.misses;
  if (!counters.misses) return false;
  return ageing_due() ||
         line_requests_ > std::min<uint64_t>(kManyLineRequests, view_.set_count / 4) ||
         (line_requests_ && std::chrono::steady_clock::now() - refilled_ > kRefillPause);
}

bool RowCache::begin_refill() {
  refilled_ = std::chrono::steady_clock::now();
  line_requests_ = 0;
  if (!ageing_due()) return false;
  reads_ = 0;
  return true;
}

}  // namespace hotrows
