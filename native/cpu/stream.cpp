#include "cpu/stream.h"

#include <condition_variable>
#include <thread>

#include "core/errors.h"
#include "cpu/apply.h"
#include "cpu/read.h"

namespace hotrows::cpu {
namespace {

// Less work than this is over before another thread would wake.
constexpr size_t kInlineWork = size_t{1} << 20;

size_t work_of(std::span<Job* const> jobs) {
  size_t work = 0;
  for (const Job* job : jobs) work += job->work;
  return work;
}

// A thread for large batches, so that they overlap with others as they do on a GPU.
class CpuStream final : public Stream {
 public:
  void read(std::span<Job* const> jobs) override {
    start(work_of(jobs), [jobs] {
      for (const Job* job : jobs) {
        for (const Op& op : job->ops) cpu::read(op);
      }
    });
  }

  void prepare(std::span<Job* const> jobs) override {
    prepared_.clear();
    try {
      for (const Job* job : jobs) {
        for (const Step& step : job->steps) prepared_.push_back(reserve(step));
      }
    } catch (const std::bad_alloc&) {
      prepared_.clear();
      throw OutOfMemory("the host has no memory to sort this write's ids in; send fewer at a time");
    }
    write_work_ = work_of(jobs);
    start(write_work_, [this, jobs] {
      for (const Job* job : jobs) {
        for (const Step& step : job->steps) cpu::prepare(step, prepared_[step.index]);
      }
    });
  }

  void apply(std::span<const Wave> waves) override {
    start(write_work_, [this, waves] {
      for (const Wave& wave : waves) {
        for (const Step* step : wave) cpu::apply(*step, prepared_[step->index]);
      }
      prepared_.clear();
    });
  }

  bool done() override { return !busy_; }
  double seconds() override { return seconds_; }

 private:
  void start(size_t work, std::function<void()> task) {
    task_ = std::move(task);
    if (work <= kInlineWork) return run_task();
    std::lock_guard lock(mutex_);
    busy_ = true;
    wake_.notify_one();
  }

  void run_task() {
    const auto started = Clock::now();
    task_();
    seconds_ = std::chrono::duration<double>(Clock::now() - started).count();
  }

  void serve(std::stop_token stop) {
    while (true) {
      if (std::unique_lock lock(mutex_); !wake_.wait(lock, stop, [&] { return busy_.load(); }))
        return;
      run_task();
      busy_ = false;
    }
  }

  std::vector<Prepared> prepared_;
  size_t write_work_ = 0;
  std::function<void()> task_;
  double seconds_ = 0;
  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

}  // namespace

std::unique_ptr<Stream> make_stream() { return std::make_unique<CpuStream>(); }

}  // namespace hotrows::cpu
