// This header runs many tasks of one kind, from any tables and jobs, in a single kernel launch.
//
// A task is a struct with `__device__ void run(unsigned block) const` and `kThreads`, the block
// size. Tasks are passed as kernel parameters, so they need no separate copy to the GPU.
//
// Throughout cuda/, "lane" has its CUDA meaning: one of the 32 threads of a warp.
#pragma once

#include <algorithm>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

constexpr size_t kParameterBytes = 4096;  // The limit of the oldest supported driver.

constexpr unsigned kWarp = 32, kAllLanes = ~0u;

constexpr uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

// `Tasks` is the kernel parameter for a launch of several tasks, each with its own range of blocks.
template <class Task>
struct Tasks {
  static constexpr int kMaxTasks = (kParameterBytes - 16) / (sizeof(Task) + sizeof(unsigned));
  int count;
  unsigned first_block[kMaxTasks];
  Task tasks[kMaxTasks];
};

// This is the number of a task's blocks that must fit on a multiprocessor; 0 lets the compiler
// choose. The compiler prefers saving registers to keeping loads in flight, so a task that depends
// on many loads in flight specialises this with a small number.
template <class Task>
constexpr int kResidentBlocks = 0;

// Runs a single task. This usual case has its own kernel, which needs no search and far fewer bytes
// of parameters.
template <class Task>
__global__ void __launch_bounds__(Task::kThreads, kResidentBlocks<Task>)
    run_one(const __grid_constant__ Task task) {
  task.run(blockIdx.x);
}

// Runs several tasks. Each block finds its task by binary search.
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

// A `Launch` collects tasks until `go` launches them. `add` also launches the tasks so far if the
// next one does not fit.
template <class Task>
class Launch {
 public:
  explicit Launch(cudaStream_t stream) : stream_(stream) { all_.count = 0; }

  void add(const Task& task, uint64_t threads) {
    const uint64_t blocks = divide_up(threads, Task::kThreads);
    if (blocks == 0) return;
    if (all_.count == all_.kMaxTasks || blocks_ + blocks > INT32_MAX) go();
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

// Loads kernels in advance. Otherwise CUDA loads each at its first launch, and waits for the whole
// device to do so.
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
