// This header runs many tasks of one kind, from any tables and jobs, in a single kernel launch.
//
// A task is a struct with `__device__ void run(unsigned block) const` and `kThreads`, the block
// size. Tasks are passed as kernel parameters, so they need no separate copy to the GPU.
//
// Throughout cuda/, "lane" has its CUDA meaning: one of the 32 threads of a warp.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/common/runtime.h"

namespace hotrows::cuda {

constexpr size_t kParameterBytes = 4096;  // The limit of the oldest supported driver.

constexpr unsigned kWarp = 32, kAllLanes = ~0u;

// A kernel has at most this many blocks, so that none runs for long however large its task is.
constexpr uint64_t kMaxBlocks = 1 << 16;
// This many bytes in flight keep the PCIe bus busy. More would only queue on it, ahead of the ids
// and rows of small requests, which would then wait for milliseconds.
constexpr double kBusBytesInFlight = 512 << 10;

constexpr uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

// `Tasks` is the kernel parameter for a launch of several tasks, each with its own range of blocks.
template <class Task>
struct Tasks {
  static constexpr int kMaxTasks = (kParameterBytes - 16) / (sizeof(Task) + sizeof(unsigned));
  int count;
  unsigned begin, end;  // The launch runs these blocks. Its first task may have had earlier ones.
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
    run_one(const __grid_constant__ Task task, unsigned begin) {
  task.run(begin + blockIdx.x);
}

// Runs several tasks. Each block finds its task by binary search. A grid that is limited for the
// sake of the bus runs several blocks of the tasks in turn.
template <class Task>
__global__ void __launch_bounds__(Task::kThreads, kResidentBlocks<Task>)
    run_many(const __grid_constant__ Tasks<Task> all) {
#pragma unroll 1
  for (unsigned block = all.begin + blockIdx.x; block < all.end; block += gridDim.x) {
    int low = 0;
    for (int high = all.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (all.first_block[middle] <= block ? low : high) = middle;
    }
    all.tasks[low].run(block - all.first_block[low]);
  }
}

// A `Launch` collects tasks until `go` launches them. `add` also launches the tasks so far whenever
// a kernel is full.
template <class Task>
class Launch {
 public:
  explicit Launch(cudaStream_t stream) : stream_(stream) { clear(); }

  // `bus_bytes` is what the task would have in flight on the PCIe bus if all its blocks ran at
  // once. A task that gives it must not use shared memory.
  void add(const Task& task, uint64_t threads, double bus_bytes = 0) {
    const uint64_t blocks = divide_up(threads, Task::kThreads);
    for (uint64_t done = 0; done < blocks;) {
      if (all_.count == all_.kMaxTasks || all_.end - all_.begin == kMaxBlocks) go();
      if (done) all_.begin = all_.end = done;
      const uint64_t taken = std::min(blocks - done, kMaxBlocks - (all_.end - all_.begin));
      all_.first_block[all_.count] = all_.end - done;
      all_.tasks[all_.count++] = task;
      all_.end += taken;
      bus_bytes_ += bus_bytes * taken / blocks;
      done += taken;
    }
  }

  void go() {
    if (all_.count == 0) return;
    // A launch that occupies the bus only briefly is faster without a limit.
    constexpr double kMinRounds = 4;
    const double rounds = bus_bytes_ / kBusBytesInFlight;
    const unsigned blocks = all_.end - all_.begin;
    const unsigned grid = rounds > kMinRounds ? std::ceil(blocks / rounds) : blocks;
    if (all_.count == 1 && grid == blocks) {
      run_one<<<grid, Task::kThreads, 0, stream_>>>(all_.tasks[0], all_.begin);
    } else {
      run_many<<<grid, Task::kThreads, 0, stream_>>>(all_);
    }
    check(cudaGetLastError(), "launching a kernel");
    clear();
  }

 private:
  void clear() { bus_bytes_ = all_.count = all_.begin = all_.end = 0; }

  cudaStream_t stream_;
  Tasks<Task> all_;
  double bus_bytes_;
};

template <class Task>
void launch(const Task& task, uint64_t threads, cudaStream_t stream, double bus_bytes = 0) {
  Launch<Task> alone(stream);
  alone.add(task, threads, bus_bytes);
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
