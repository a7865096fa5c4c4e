// This file implements `Stream` and `Backend` for the CPU.
#include "device/backend.h"

#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>

#include "base/errors.h"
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

// Splits a read op at bag boundaries into light tasks. A single large bag stays one task.
void add_chunks(const Op& op, std::vector<Task>& tasks) {
  const Selection& selection = op.selection;
  const RowsView rows = op.table->shape();
  const auto work = [&](uint32_t first, uint32_t last) {
    return (selection.begin(last) - selection.begin(first)) * (sizeof(int64_t) + rows.row_bytes()) +
           size_t{last - first} * rows.dim * size_of(op.dtype);
  };
  for (uint32_t first = 0, last; first < selection.bags; first = last) {
    uint32_t count = selection.bags - first;
    while (count > 1 && work(first, first + count) > kLightWork / 2) count /= 2;
    last = first + count;
    tasks.push_back({work(first, last), [&op, first, last] { cpu::read(op, first, last); }});
  }
}

// `CpuStream` runs a batch as tasks, in any order. The stream's own thread takes tasks of any size,
// so that large batches overlap as they do on a GPU. The thread that polls `done` takes the light
// ones, so a small batch needs no second thread and a large read runs on two.
class CpuStream final : public Stream {
 public:
  void read(std::span<Job* const> jobs) override {
    std::vector<Task> tasks;
    for (const Job* job : jobs) {
      for (const Op& op : job->ops) add_chunks(op, tasks);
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
        for (const Step& step : job->steps) cpu::prepare(step, prepared_[step.index]);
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
    if (work > kLightWork) wake_.notify_one();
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
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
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

  Memory allocate_block(size_t bytes, Placement) override { return allocate_pages(bytes); }
  std::unique_ptr<VirtualRegion> reserve_region(Placement) override {
    return PageRegion::reserve();
  }
  Memory allocate_staging(size_t bytes) override {
    return Memory(static_cast<std::byte*>(std::aligned_alloc(128, bytes)), std::free);
  }

  void initialise(const RowsView& rows, const Init& init, Shard shard) override {
    cpu::initialise(rows, init, shard);
  }
  void fill(float* values, size_t count, float value) override { cpu::fill(values, count, value); }
  void clear(void* device, size_t bytes) override { memset(device, 0, bytes); }
  void copy(void* to, const void* from, size_t bytes, Placement) override {
    if (bytes) memcpy(to, from, bytes);
  }
  void rehash(const IndexView& from, const IndexView& to) override {
    for (const IndexCell& cell : std::span(from.cells, from.cell_count)) {
      if (cell.slot_plus_one) to.insert_cell(cell.key, cell.slot_plus_one);
    }
  }

  std::unique_ptr<Stream> make_stream(bool) override { return std::make_unique<CpuStream>(); }
  std::unique_ptr<Searcher> make_searcher() override { return cpu::make_searcher(); }
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace hotrows
