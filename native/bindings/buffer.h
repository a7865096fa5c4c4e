// This file defines the memory behind dense arrays, and converts Python's descriptions of views of
// it.
#pragma once

#include <atomic>

#include "bindings/bindings.h"
#include "dense/cancellation.h"
#include "dense/device.h"

namespace hotrows::bindings {

// Returns how many forks separate this process from the one that first called this function.
int fork_count();

// A `Buffer` owns the memory of dense arrays, which may be shared with another library by DLPack.
struct Buffer {
  ~Buffer();
  // Returns whether another library may also be using the memory.
  bool shared() const { return imported || exported; }

  std::shared_ptr<dense::Device> device;
  Memory memory;  // This points to the buffer's lowest address.
  size_t bytes = 0;
  bool imported = false, read_only = false;
  std::atomic<bool> exported = false;
  const int forks_at_creation = fork_count();
};

// `ViewField` names the positions in the tuple by which Python describes a view.
enum ViewField { kViewBuffer, kViewOffset, kViewDtype, kViewShape, kViewStrides, kViewFields };

// `Operands` converts and checks the arrays of one dense op, and then runs the op.
class Operands {
 public:
  explicit Operands(dense::Device& device) : device_(device) {}

  // Converts the tuple (buffer, offset, dtype, shape, strides), and checks that the view lies
  // inside a buffer of this device. A constant is described as (None, bits, dtype, (), ()).
  dense::View view(py::handle described);

  // Runs the op without the GIL, unless the thread's request has been cancelled. An op on shared
  // memory is ordered with the work on CUDA's default stream, which torch and CuPy use unless they
  // are told otherwise.
  template <class Op>
  void run(Op op) {
    constexpr uintptr_t kDefaultStream = 1;
    dense::check_cancelled();
    py::gil_scoped_release unlocked;
    if (shared_) device_.wait_for_stream(kDefaultStream);
    op();
    if (shared_) device_.make_stream_wait(kDefaultStream);
  }

 private:
  dense::Device& device_;
  bool shared_ = false;
};

// Returns the lowest and highest offsets that a non-empty view accesses, in elements from its first
// element.
std::pair<int64_t, int64_t> offset_range(const dense::View& view);

}  // namespace hotrows::bindings
