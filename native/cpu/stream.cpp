#include "cpu/stream.h"

#include <condition_variable>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "cpu/read/read.h"
#include "cpu/write/write.h"

namespace hotrows::cpu {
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
    tasks.push_back({work(first, last), [&op, first, last] { read(op, first, last); }});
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
        for (const Step& step : job->steps) prepared_.push_back(reserve(step));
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
      std::ranges::for_each(refills, refill);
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

  std::vector<Prepared> prepared_;
  size_t write_work_ = 0;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Task> tasks_;
  size_t next_ = 0, unfinished_ = 0;
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

}  // namespace

std::unique_ptr<Stream> make_stream() { return std::make_unique<CpuStream>(); }

}  // namespace hotrows::cpu
