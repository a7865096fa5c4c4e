// This file initialises a table's rows and optimizer state on the CPU.
#include "cpu/write/write.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace hotrows::cpu {
namespace {

// Calls part(begin, end) for ranges that cover [0, count), on several threads if `bytes` is large.
template <class Part>
void in_parallel(size_t count, size_t bytes, Part part) {
  constexpr size_t kBytesPerThread = size_t{16} << 20, kMaxThreads = 16;
  const size_t cores = std::max(1u, std::thread::hardware_concurrency());
  const size_t threads = std::min({bytes / kBytesPerThread + 1, cores, kMaxThreads});
  const size_t share = (count + threads - 1) / threads;
  std::vector<std::jthread> helpers;
  for (size_t at = share; at < count; at += share) {
    helpers.emplace_back(part, at, std::min(at + share, count));
  }
  part(0, share);
}

}  // namespace

void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard) {
  // Computing a random value takes far longer than storing it.
  constexpr size_t kRandomCost = 32;
  const bool zeros = init.kind == InitKind::kZeros;
  const size_t count = rows.slots - first;
  in_parallel(count, count * rows.row_bytes() * (zeros ? 1 : kRandomCost),
              [&](size_t from, size_t to) {
                const size_t begin = first + from, end = first + to;
                if (zeros && rows.dtype != DType::kInt8) {
                  memset(rows.at(begin), 0, (end - begin) * rows.row_bytes());
                  return;
                }
                for (size_t slot = begin; slot < end; ++slot)
                  start_row(rows, init, slot, shard.id_at(slot));
              });
}

void fill(float* values, size_t count, float value) {
  in_parallel(count, count * sizeof(float),
              [&](size_t begin, size_t end) { std::fill(values + begin, values + end, value); });
}

}  // namespace hotrows::cpu
