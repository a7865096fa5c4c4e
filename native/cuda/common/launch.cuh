// One launch for many tasks, of any table and any job.
//
// A task is a struct with `kThreads` and `__device__ void run(unsigned block) const`. Tasks travel
// as kernel parameters, which costs no copy of its own.
#pragma once

#include <algorithm>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

constexpr size_t kParameterBytes = 4096;  // All that the oldest supported driver takes.

constexpr unsigned kWarp = 32, kAllLanes = ~0u;

constexpr uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

template <class Task>
struct Tasks {
  static constexpr int kMost = (kParameterBytes - 16) / (sizeof(Task) + sizeof(unsigned));
  int count;
  unsigned first_block[kMost];
  Task tasks[kMost];
};

// Blocks that must fit on a multiprocessor; 0 lets the compiler choose. It would rather save
// registers than keep loads in flight, so a task that lives on those asks for few.
template <class Task>
constexpr int kResidentBlocks = 0;

// The usual case has a kernel of its own, with no search and far fewer parameters to send.
template <class Task>
__global__ void __launch_bounds__(Task::kThreads, kResidentBlocks<Task>)
    run_one(const __grid_constant__ Task task) {
  task.run(blockIdx.x);
}

template <class Task>
__global__ void __launch_bounds__(Task::kThreads, kResidentBlocks<Task>)
    run_many(const __grid_constant__ Tasks<Task> all) {
  int low = 0;
  for (int high = all.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (all.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  all.tasks[low].run(blockIdx.x - all.first_block[low]);
}

template <class Task>
class Launch {
 public:
  explicit Launch(cudaStream_t stream) : stream_(stream) { all_.count = 0; }

  void add(const Task& task, uint64_t threads) {
    const uint64_t blocks = divide_up(threads, Task::kThreads);
    if (blocks == 0) return;
    if (all_.count == all_.kMost || blocks_ + blocks > INT32_MAX) go();
    all_.first_block[all_.count] = blocks_;
    all_.tasks[all_.count++] = task;
    blocks_ += blocks;
  }

  void go() {
    if (all_.count == 0) return;
    if (all_.count == 1) {
      run_one<<<blocks_, Task::kThreads, 0, stream_>>>(all_.tasks[0]);
    } else {
      run_many<<<blocks_, Task::kThreads, 0, stream_>>>(all_);
    }
    check(cudaGetLastError(), "launching a kernel");
    all_.count = blocks_ = 0;
  }

 private:
  cudaStream_t stream_;
  Tasks<Task> all_;
  unsigned blocks_ = 0;
};

template <class Task>
void launch(const Task& task, uint64_t threads, cudaStream_t stream) {
  Launch<Task> alone(stream);
  alone.add(task, threads);
  alone.go();
}

// CUDA loads a kernel at its first launch, and waits for the whole device to do so.
template <class... Kernel>
void preload(Kernel... kernels) {
  cudaFuncAttributes ignored;
  (check(cudaFuncGetAttributes(&ignored, kernels), "loading kernels"), ...);
}

template <class... Task>
void load_kernels() {
  preload(run_one<Task>..., run_many<Task>...);
}

template <class Task>
__device__ uint64_t thread_index(unsigned block) {
  return uint64_t{block} * Task::kThreads + threadIdx.x;
}

}  // namespace hotrows::cuda
