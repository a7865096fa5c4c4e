#include "core/errors.h"
#include "core/text.h"
#include "cuda/launch.cuh"
#include "cuda/read.h"
#include "cuda/reads.cuh"
#include "cuda/tally.cuh"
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

size_t addresses_of(const Job& job) {
  size_t count = 0;
  for (const Op& op : job.ops) count += op.indirect() ? op.selection.count : 0;
  return count;
}

// Finds each id's row once, for all the threads that will move a piece of it.
struct Locate {
  static constexpr int kThreads = Tally::kIds;
  Locator locator;
  Selection selection;
  int64_t* addresses;  // This or `found` may be null.
  uint8_t* found;
  Tally* tallies;

  __device__ void run(unsigned block) const {
    const uint32_t i = thread_index<Locate>(block);
    Outcome outcome;
    if (i < selection.count) {
      const uintptr_t address = locator.locate(selection, __ldg(selection.slots + i), outcome);
      if (addresses) addresses[i] = address;
      if (found) found[i] = outcome.found;
    }
    report(outcome, i, tallies + block);
  }
};

}  // namespace

void read(std::span<Job* const> jobs, std::span<int64_t> spare, const Device& device,
          cudaStream_t stream) {
  std::vector<Memory> scratch;
  const auto borrow = [&](size_t bytes) {
    return scratch.emplace_back(device.scratch(bytes, stream)).get();
  };
  std::vector<Read> reads;
  Launch<Locate> locates(stream);
  for (Job* job : jobs) {
    int64_t* addresses = spare.data();
    if (const size_t count = addresses_of(*job); count <= spare.size()) {
      spare = spare.subspan(count);
    } else if (!(addresses = reinterpret_cast<int64_t*>(borrow(count * sizeof *addresses)))) {
      job->error = std::make_exception_ptr(OutOfMemory(
          text("the GPU has no room for the ", bytes_text(count * sizeof *addresses),
               " that this read needs while it runs; send fewer ids at a time, or drop a table")));
      continue;
    }
    // On a full GPU there is no copy, and the read still works.
    const Upload upload(*job, worth_uploading(*job) ? borrow(job->input_bytes) : nullptr, stream);
    for (const Op& op : job->ops) {
      Read& read = reads.emplace_back(Read{&op, upload(op.selection), upload(op.keys)});
      if (op.tallies.empty()) continue;
      locates.add({op.locator(), read.selection, op.indirect() ? addresses : nullptr, op.found,
                   op.tallies.data()},
                  op.selection.count);
      if (!op.indirect()) continue;
      read.selection = with_slots(read.selection, addresses);
      addresses += op.selection.count;
    }
  }
  locates.go();
  gather(reads, stream);
  pool(reads, stream);
}

void load_read_kernels() {
  load_kernels<Locate>();
  load_gather_kernels();
  load_pool_kernels();
}

}  // namespace hotrows::cuda
