// The memory behind dense arrays, and how Python describes a view of it.
#pragma once

#include <atomic>

#include "bindings/bindings.h"
#include "dense/device.h"

namespace hotrows::bindings {

// Counts the forks between the first process and this one.
int fork_count();

struct Buffer {
  ~Buffer();
  // Whether another library may be using it too.
  bool shared() const { return imported || exported; }

  std::shared_ptr<dense::Device> device;
  Memory memory;  // From its lowest address.
  size_t bytes = 0;
  bool imported = false, read_only = false;
  std::atomic<bool> exported = false;
  const int forks_at_creation = fork_count();
};

enum ViewField { kViewBuffer, kViewOffset, kViewDtype, kViewShape, kViewStrides, kViewFields };

// The arrays of one op.
class Operands {
 public:
  explicit Operands(dense::Device& device) : device_(device) {}

  // Of (buffer, offset, dtype, shape, strides), which must lie in a buffer of the device; or of a
  // constant, (None, bits, dtype, (), ()).
  dense::View view(py::handle described);

  // Runs the op without the GIL. If it touches shared memory, it takes its turn on the default
  // stream, where torch and CuPy work unless they are told otherwise.
  template <class Op>
  void run(Op op) {
    constexpr uintptr_t kDefaultStream = 1;
    py::gil_scoped_release unlocked;
    if (shared_) device_.wait_for_stream(kDefaultStream);
    op();
    if (shared_) device_.make_stream_wait(kDefaultStream);
  }

 private:
  dense::Device& device_;
  bool shared_ = false;
};

// The offsets of a view's lowest value and of its highest, from its first. It is not empty.
std::pair<int64_t, int64_t> offset_range(const dense::View& view);

}  // namespace hotrows::bindings
