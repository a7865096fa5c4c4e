#include <bit>
#include <unordered_map>

#include "cuda/common/upload.h"
#include "cuda/write/prepare.cuh"
#include "cuda/write/sort.h"

namespace hotrows::cuda {
namespace {

bool needs_counting(const Op& op) {
  return op.selection.mode == PoolingMode::kMean && op.selection.may_skip;
}
uint32_t max_chunks(const Step& step) { return 2 * divide_up(step.count, kFanIn); }

uint64_t seen_count(const Step& step) {
  return step.table->keyed() ? SlotAssigner::seen_count_for(step.count) : 0;
}
// Returns the table's rows, with the slot count extended to cover the provisional slots of new
// keys.
RowsView rows_with_provisional_slots(const Step& step) {
  RowsView rows = step.table->rows();
  rows.slots += seen_count(step);
  return rows;
}

// A `WriteBatch` lays out the arrays for a batch of writes in one block of scratch memory, and
// launches the kernels that fill them. Each step has the same range of the arrays before and after
// the sort.
class WriteBatch {
 public:
  WriteBatch(std::span<Job* const> jobs, cudaStream_t stream) : jobs_(jobs), stream_(stream) {
    for (const Job* job : jobs) {
      for (const Step& step : job->steps) {
        parts_.push_back({&step, count_, seen_count_});
        count_ += step.count;
        seen_count_ += seen_count(step);
        slot_bits_ =
            std::max<int>(slot_bits_, std::bit_width(rows_with_provisional_slots(step).slots));
      }
    }
  }

  // Places the arrays in `block`, and returns the number of bytes that they take.
  size_t lay_out(BumpAllocator block) {
    const int step_bits = parts_.empty() ? 0 : std::bit_width(parts_.size() - 1);
    sort_ = Sort::allocate_from(block, count_, slot_bits_ + step_bits);
    listed_ = block.take<WriteEntry>(count_);
    entries_ = block.take<WriteEntry>(count_);
    runs_ = block.take<Run>(count_);
    keys_ = block.take<int64_t>(count_);
    const auto has_strings = [](const Part& part) {
      return part.step->table->settings().string_keys;
    };
    hashes_ = block.take<int64_t>(std::ranges::any_of(parts_, has_strings) ? count_ : 0);
    // The arrays that must start at zero are consecutive, from `seen_` on.
    const size_t before_zeroed = block.used();
    seen_ = block.take<uintptr_t>(seen_count_);
    for (Part& part : parts_) {
      part.skipped.clear();
      for (const Op* op : part.step->parts) {
        part.skipped.push_back(needs_counting(*op) ? block.take<uint32_t>(op->selection.bags)
                                                   : nullptr);
      }
    }
    zeroed_bytes_ = block.used() - before_zeroed;
    slots_ = block.take<int64_t>(seen_count_ ? count_ : 0);
    copies_.clear();
    staged_values_.clear();
    for (const Job* job : jobs_) {
      copies_.push_back(block.take<std::byte>(job->input_bytes));
      for (const OpGroup& group : job->groups) {
        if (group.first().values_staged)
          staged_values_[group.first().values] = {block.take<std::byte>(group.bytes()),
                                                  group.bytes()};
      }
    }
    for (Part& part : parts_) {
      const Step& step = *part.step;
      part.chunks = block.take<Chunk>(max_chunks(step));
      if (step.kind == OpKind::kUpdate && step.count > kFanIn) {
        part.partials = block.take<float>(size_t{max_chunks(step)} * step.table->rows().dim);
      }
    }
    return block.used();
  }

  std::vector<PreparedStep> start() {
    // This goes first, because it runs long enough to hide the cost of the later launches.
    fetch_and_check_values();
    list();
    sort_.run(stream_);
    find_runs();
    sum_chunks();
    std::vector<PreparedStep> steps;
    for (const Part& part : parts_) {
      steps.push_back({runs_ + part.first, entries_ + part.first, keys_, seeds_of(*part.step),
                       part.partials, part.width});
    }
    return steps;
  }

 private:
  // A `Part` records where one step's data is in the batch's arrays.
  struct Part {
    const Step* step;
    uint32_t first;
    uint64_t first_seen;
    uint32_t width = 4;
    Chunk* chunks = nullptr;
    float* partials = nullptr;
    std::vector<uint32_t*> skipped = {};  // The output of `CountSkipped` for each op, or null.
  };

  // A `ValuesCopy` is the GPU's copy of an array of staged values.
  struct ValuesCopy {
    std::byte* address;
    size_t bytes;
  };

  int64_t* seeds_of(const Step& step) const {
    return step.table->settings().string_keys ? hashes_ : keys_;
  }
  uint64_t step_bits(const Part& part) const { return uint64_t{part.step->index} << slot_bits_; }

  const void* values_of(const Op& op) const {
    return op.values_staged ? staged_values_.at(op.values).address : op.values;
  }

  // Copies staged values to the GPU, and validates the arrays that the host has not read.
  void fetch_and_check_values() {
    for (const auto& [values, copy] : staged_values_)
      copy_async(copy.address, values, copy.bytes, stream_);
    Launch<CheckValues> checks(stream_);
    for (const Job* job : jobs_) {
      const auto add = [&](const void* values, uint64_t count, DType dtype, float most) {
        const uint32_t width = widest(values, count, dtype, 4);
        checks.add({values, count / width, job->fault, most, width, dtype},
                   divide_up(count / width, CheckValues::kDepth));
      };
      for (const OpGroup& group : job->groups) {
        if (const Op& op = group.first(); op.values_on_device || op.values_staged)
          add(values_of(op), group.elements(), op.dtype, op.value_limit());
      }
      for (const Op& op : job->ops) {
        if (op.weights_on_device)
          add(op.selection.weights, op.selection.count, DType::kFloat32, FLT_MAX);
      }
    }
    checks.go();
  }

  void list() {
    if (zeroed_bytes_) check(cudaMemsetAsync(seen_, 0, zeroed_bytes_, stream_), "clearing scratch");
    Launch<AssignSlots> assignments(stream_);
    // These tasks are collected first, because a `Launch` that fills up starts at once, which could
    // be before the kernel that writes its input.
    std::vector<CountSkipped> counts;
    std::vector<ListEntries> lists;
    for (size_t j = 0; j < jobs_.size(); ++j) {
      const Job& job = *jobs_[j];
      const Upload upload(job, worth_uploading_inputs(job) ? copies_[j] : nullptr, stream_);
      for (const Step& step : job.steps) {
        Part& part = parts_[step.index];
        const RowsView rows = rows_with_provisional_slots(step);
        const SlotAssigner assigner{step.table->index(), seen_ + part.first_seen, seen_count(step),
                                    step.table->rows().slots};
        uint32_t first = part.first;
        for (size_t i = 0; i < step.parts.size(); ++i) {
          const Op& op = *step.parts[i];
          Selection selection = upload(op.selection);
          if (step.table->keyed()) {
            assignments.add(
                {assigner, selection, slots_ + first, op.block_counters.data(), op.adds_keys()},
                selection.count);
            selection = with_slots(selection, slots_ + first);
          }
          const void* values = static_cast<const std::byte*>(upload(values_of(op))) +
                               op.first_element() * size_of(op.dtype);
          part.width = widest(values, rows.dim, op.dtype, part.width);
          if (part.skipped[i]) counts.push_back({rows, selection, part.skipped[i]});
          lists.push_back({rows, selection, upload(op.keys), upload(op.seeds()), values,
                           part.skipped[i], step_bits(part), sort_.keys, sort_.values, listed_,
                           keys_, seeds_of(step), first,
                           static_cast<uint32_t>(op.stride() * size_of(op.dtype)), op.dtype});
          first += selection.count;
        }
      }
    }
    assignments.go();
    Launch<CountSkipped> counting(stream_);
    for (const CountSkipped& task : counts) counting.add(task, task.selection.count);
    counting.go();
    Launch<ListEntries> launch(stream_);
    for (const ListEntries& task : lists) launch.add(task, task.selection.count);
    launch.go();
  }

  // One kernel reads the ids of a dense table, once and in order. If a job has nothing else and
  // they are few, reading them from pinned memory is faster than a transfer.
  static bool worth_uploading_inputs(const Job& job) {
    constexpr size_t kFewBytes = size_t{32} << 10;
    const auto has_only_ids = [](const Op& op) {
      return (op.values_staged || op.values_on_device) && !op.table->keyed() &&
             op.selection.bags == op.selection.count && !op.selection.offsets;
    };
    BumpAllocator fault_alone;
    fault_alone.take<uint32_t>(1);
    if (job.input_bytes == fault_alone.used()) return false;
    return job.input_bytes > kFewBytes || !std::ranges::all_of(job.ops, has_only_ids);
  }

  void find_runs() {
    Launch<FindRuns> launch(stream_);
    for (const Part& part : parts_) {
      launch.add({sort_.sorted_keys + part.first, sort_.sorted_values + part.first, listed_,
                  entries_ + part.first, runs_ + part.first, part.chunks, step_bits(part),
                  rows_with_provisional_slots(*part.step).slots, part.step->table->rows().slots,
                  part.step->count},
                 part.step->count);
    }
    launch.go();
  }

  void sum_chunks() {
    for (uint32_t leaves = 1; leaves < leaves_per_child(count_); leaves *= kFanIn) {
      Launch<SumChunks> launch(stream_);
      for (const Part& part : parts_) {
        const Step& step = *part.step;
        if (step.kind != OpKind::kUpdate || leaves >= leaves_per_child(step.count)) continue;
        const uint32_t dim = step.table->rows().dim, chunk_count = max_chunks(step);
        const RowSlices slices = RowSlices::of(dim / part.width);
        launch.add({part.chunks, entries_ + part.first, part.partials, step.saturated, slices,
                    chunk_count, dim, part.width, leaves / kFanIn},
                   uint64_t{chunk_count} * slices.per_row);
      }
      launch.go();
    }
  }

  std::span<Job* const> jobs_;
  cudaStream_t stream_;
  std::vector<Part> parts_;  // One for each step.
  uint32_t count_ = 0;
  uint64_t seen_count_ = 0;
  int slot_bits_ = 1;
  Sort sort_{};
  WriteEntry *listed_ = nullptr, *entries_ = nullptr;
  Run* runs_ = nullptr;
  int64_t *keys_ = nullptr, *hashes_ = nullptr, *slots_ = nullptr;
  uintptr_t* seen_ = nullptr;
  size_t zeroed_bytes_ = 0;
  std::vector<std::byte*> copies_;                             // The GPU copy of each job's inputs.
  std::unordered_map<const void*, ValuesCopy> staged_values_;  // By their address on the host.
};

}  // namespace

Prepared prepare(std::span<Job* const> jobs, const Device& device, cudaStream_t stream) {
  WriteBatch batch(jobs, stream);
  const size_t bytes = batch.lay_out(BumpAllocator());
  Memory scratch = device.scratch(bytes, stream);
  if (!scratch) throw no_scratch_error(bytes, "write", "ids");
  batch.lay_out(BumpAllocator(scratch.get()));
  auto steps = batch.start();
  return {std::move(scratch), std::move(steps)};
}

void load_prepare_kernels() {
  load_kernels<CheckValues, AssignSlots, CountSkipped, ListEntries, FindRuns, SumChunks>();
}

}  // namespace hotrows::cuda
