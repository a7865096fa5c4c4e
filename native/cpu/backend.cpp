// This file implements `Stream` and `Backend` for the CPU.
#include "device/backend.h"

#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "cpu/common/cores.h"
#include "cpu/read/read.h"
#include "cpu/search/searcher.h"
#include "cpu/write/write.h"
#include "memory/host_memory.h"

namespace hotrows {
namespace {

// Work of fewer bytes than this is "light": it finishes sooner than another thread could wake up.
constexpr size_t kLightWork = size_t{1} << 20;

// A `Task` is one part of a batch. `work` is roughly the number of bytes that it moves.
struct Task {
  size_t work;
  std::function<void()> run;
};

// `SegmentResults` holds the pooled segments of a part until the last of its tasks combines them.
struct SegmentResults {
  explicit SegmentResults(const ReadPart& part)
      : rows(size_t{part.last - part.first} * part.op->table->shape().dim),
        counts(part.last - part.first),
        unfinished(counts.size()) {}

  std::vector<float> rows;
  std::vector<uint32_t> counts;
  std::atomic<size_t> unfinished;
};

void pool_segments(const ReadPart& chunk, const ReadPart& whole, SegmentResults& results) {
  const size_t at = chunk.first - whole.first, count = chunk.last - chunk.first;
  cpu::pool_segments(chunk, &results.rows[at * whole.op->table->shape().dim], &results.counts[at]);
  if ((results.unfinished -= count) == 0)
    cpu::combine_segments(whole, results.rows.data(), results.counts.data());
}

// Splits a part of a read into tasks, which are light unless a single unit is not.
void add_chunks(const ReadPart& part, std::vector<Task>& tasks) {
  const auto results = part.op->segments.count ? std::make_shared<SegmentResults>(part) : nullptr;
  for (uint32_t first = part.first; first < part.last;) {
    ReadPart chunk = ReadPart::of(*part.job, *part.op, first, part.last);
    while (chunk.last - first > 1 && chunk.work() > kLightWork / 2)
      chunk = ReadPart::of(*part.job, *part.op, first, first + (chunk.last - first) / 2);
    tasks.push_back({chunk.work(), [chunk, &part, results] {
                       if (chunk.job->withdrawn) return;
                       results ? pool_segments(chunk, part, *results) : cpu::read(chunk);
                     }});
    first = chunk.last;
  }
}

// `CpuStream` runs a batch as tasks, in any order. The stream's own threads take tasks of any size,
// so that batches overlap as they do on a GPU. The thread that polls `done` takes the light ones,
// so a small batch needs no second thread.
class CpuStream final : public Stream {
 public:
  explicit CpuStream(StreamKind kind) {
    const unsigned threads = kind == StreamKind::kLargeReads ? cpu::half_of_the_cores() : 1;
    while (threads_.size() < threads)
      threads_.emplace_back([this](std::stop_token stop) { serve(stop); });
  }

  void read(std::span<const ReadPart> parts) override {
    std::vector<Task> tasks;
    for (const ReadPart& part : parts) {
      try {
        add_chunks(part, tasks);
      } catch (const std::bad_alloc&) {
        part.job->error = std::make_exception_ptr(
            OutOfMemory("the host has no memory for this read; send fewer ids at a time"));
      }
    }
    start(std::move(tasks));
  }

  void prepare(std::span<Job* const> jobs) override {
    prepared_.clear();
    write_work_ = 0;
    try {
      for (const Job* job : jobs) {
        write_work_ += job->work;
        for (const Step& step : job->steps) prepared_.push_back(cpu::reserve(step));
      }
    } catch (const std::bad_alloc&) {
      prepared_.clear();
      throw OutOfMemory("the host has no memory to sort this write's ids in; send fewer at a time");
    }
    const auto prepare_all = [this, jobs] {
      for (const Job* job : jobs) {
        for (const Step& step : job->steps)
          cpu::prepare(step, prepared_[step.index], job->withdrawn);
      }
    };
    start({{write_work_, prepare_all}});
  }

  void apply(std::span<const Wave> waves, std::span<const Refill> refills) override {
    size_t work = std::exchange(write_work_, 0);
    for (const Refill& due : refills) work += due.table->cache_bytes();
    const auto apply_all = [this, waves, refills] {
      for (const Wave& wave : waves) {
        for (const Step* step : wave) cpu::apply(*step, prepared_[step->index]);
      }
      std::ranges::for_each(refills, cpu::refill);
      prepared_.clear();
    };
    start({{work, apply_all}});
  }

  void abandon() override { prepared_.clear(); }

  bool done() override {
    std::unique_lock lock(mutex_);
    for (size_t work = 0; next_ < tasks_.size() && (work += tasks_[next_].work) <= kLightWork;) {
      run_next(lock);
    }
    return unfinished_ == 0;
  }

 private:
  void start(std::vector<Task> tasks) {
    size_t work = 0;
    for (const Task& task : tasks) work += task.work;
    std::lock_guard lock(mutex_);
    tasks_ = std::move(tasks);
    next_ = 0;
    unfinished_ = tasks_.size();
    if (work > kLightWork) wake_.notify_all();
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    const Task& task = tasks_[next_++];
    lock.unlock();
    task.run();
    lock.lock();
    --unfinished_;
  }

  void serve(std::stop_token stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [&] { return next_ < tasks_.size(); })) run_next(lock);
  }

  std::vector<cpu::Prepared> prepared_;
  size_t write_work_ = 0;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Task> tasks_;
  size_t next_ = 0, unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

// `CpuBackend` keeps tables in host memory and runs jobs on host threads. It is the readable
// reference for the CUDA backend.
class CpuBackend final : public Backend {
 public:
  std::string device() const override { return "cpu"; }
  std::string device_name() const override {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      const size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != line.npos) return line.substr(colon + 2);
    }
    return "CPU";
  }
  DeviceMemory physical_memory() const override { return host_memory(); }
  bool shares_host_memory() const override { return true; }
  DeviceCosts costs() const override {
    return {.slice_bytes = size_t{64} << 20, .bus_byte = 0, .initial_byte = 32};
  }

  Memory allocate_block(size_t bytes, Placement) override { return allocate_pages(bytes); }
  std::unique_ptr<VirtualRegion> reserve_region(Placement, std::optional<size_t> bytes) override {
    return PageRegion::reserve(bytes);
  }
  Memory allocate_staging(size_t bytes) override {
    return Memory(static_cast<std::byte*>(std::aligned_alloc(128, bytes)), std::free);
  }

  void initialise(const RowsView& rows, uint64_t first, const Init& init, Shard shard,
                  Placement) override {
    cpu::initialise(rows, first, init, shard);
  }
  void fill(float* values, size_t count, float value, Placement) override {
    cpu::fill(values, count, value);
  }
  void clear(void* device, size_t bytes) override { memset(device, 0, bytes); }
  void copy(void* to, const void* from, size_t bytes, Placement) override {
    if (bytes) memcpy(to, from, bytes);
  }
  void rehash(const IndexView& from, const IndexView& to) override {
    for (const IndexCell& cell : std::span(from.cells, from.cell_count)) {
      if (cell.slot_plus_one) to.insert_cell(cell.key, cell.slot_plus_one);
    }
  }

  std::unique_ptr<Stream> make_stream(StreamKind kind) override {
    return std::make_unique<CpuStream>(kind);
  }
  std::unique_ptr<Searcher> make_searcher() override { return cpu::make_searcher(); }
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace hotrows
