#include "cuda/gather.cuh"
#include "cuda/pool.cuh"
#include "cuda/read.h"
#include "cuda/upload.h"

namespace hotrows::cuda {
namespace {

// Reading ids straight from pinned memory spares a small job a copy. A pool reads them a few at a
// time, though, so a large one is better off with the copy.
constexpr size_t kUploadFrom = size_t{32} << 10;

bool worth_uploading(const Job& job) {
  return job.input_bytes >= kUploadFrom &&
         std::ranges::any_of(job.ops, [](const Op& op) { return op.kind == OpKind::kPool; });
}

struct Reads {
  explicit Reads(cudaStream_t s) : gathers(s), conversions(s), pools(s), finds(s) {}

  void add(const Op& op, const Selection& selection) {
    const RowsView rows = op.table->rows();
    if (op.found) finds.add({rows, selection.slots, op.found, selection.count}, selection.count);
    const bool converts = op.kind == OpKind::kLookup && op.dtype != rows.dtype;
    const uint32_t width =
        widest(op.rows, rows.dim, op.dtype, converts ? 4 : 16 / size_of(rows.dtype));
    const Pieces pieces = Pieces::of(rows.dim / width);
    const uint64_t total = uint64_t{selection.bags} * pieces.per_row;
    if (op.kind == OpKind::kPool) {
      return pools.add({rows, selection, static_cast<float*>(op.rows), pieces}, total);
    }
    const GatherArguments arguments{rows.data, rows.slots, selection.slots, selection.fault,
                                    op.rows,   total,      pieces};
    if (converts) {
      conversions.add({arguments, width, rows.dtype, op.dtype}, divide_up(total, GatherAs::kDepth));
    } else {
      gathers.add({arguments, width * size_of(rows.dtype) / 2}, divide_up(total, Gather::kDepth));
    }
  }

  void go() {
    gathers.go();
    conversions.go();
    pools.go();
    finds.go();
  }

  Launch<Gather> gathers;
  Launch<GatherAs> conversions;
  Launch<Pool> pools;
  Launch<Find> finds;
};

}  // namespace

void read(std::span<Job* const> jobs, const Device& device, cudaStream_t stream) {
  std::vector<Memory> copies;
  Reads reads(stream);
  for (const Job* job : jobs) {
    // On a full GPU there is no copy, and the read still works.
    std::byte* copy = nullptr;
    if (worth_uploading(*job))
      copy = copies.emplace_back(device.scratch(job->input_bytes, stream)).get();
    const Upload upload(*job, copy, stream);
    for (const Op& op : job->ops) reads.add(op, upload(op.selection));
  }
  reads.go();
}

void load_read_kernels() { load_kernels<Gather, GatherAs, Pool, Find>(); }

}  // namespace hotrows::cuda
