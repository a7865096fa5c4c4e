#include <cub/device/device_radix_sort.cuh>

#include "cuda/sort.h"

namespace hotrows::cuda {
namespace {

// With no workspace, only says how large one must be.
size_t sort_pairs(const Sort& s, cudaStream_t stream) {
  size_t bytes = s.workspace_bytes;
  check(cub::DeviceRadixSort::SortPairs(s.workspace, bytes, s.keys, s.sorted_keys, s.values,
                                        s.sorted_values, s.count, 0, s.bits, stream),
        "sorting ids");
  return bytes;
}

}  // namespace

Sort Sort::carve(Carver& block, uint32_t count, int bits) {
  Sort sort{count,
            bits,
            block.take<uint64_t>(count),
            block.take<uint64_t>(count),
            block.take<uint32_t>(count),
            block.take<uint32_t>(count),
            nullptr,
            0};
  sort.workspace_bytes = sort_pairs(sort, nullptr);
  sort.workspace = block.take<std::byte>(sort.workspace_bytes);
  return sort;
}

void Sort::run(cudaStream_t stream) const {
  if (count) sort_pairs(*this, stream);
}

void load_sort_kernels(const Device& device, cudaStream_t stream) {
  // CUB's kernels have no public names, so run them: one block's sort, and many blocks'.
  for (uint32_t count : {2u, 1u << 16}) {
    Carver sizes;
    Sort::carve(sizes, count, 16);
    const Memory scratch = device.scratch(sizes.used(), stream);
    if (!scratch) throw std::runtime_error("it has no free memory");
    check(cudaMemsetAsync(scratch.get(), 0, sizes.used(), stream), "clearing scratch");
    Carver block(scratch.get());
    Sort::carve(block, count, 16).run(stream);
  }
}

}  // namespace hotrows::cuda
