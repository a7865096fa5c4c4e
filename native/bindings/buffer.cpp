#include "bindings/buffer.h"

#include <pthread.h>

#include "base/errors.h"

namespace hotrows::bindings {
namespace {

int64_t integer(PyObject* value) {
  const int64_t plain = PyLong_AsLongLong(value);
  if (plain == -1 && PyErr_Occurred()) throw py::error_already_set();
  return plain;
}

// Reads a tuple of integers with the C API, because pybind11's conversion takes longer than a small
// op.
int read_axes(PyObject* tuple, dense::Axes& axes) {
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) > dense::kMaxRank) {
    throw std::logic_error("a view's axes are no tuple, or too many");
  }
  const int rank = PyTuple_GET_SIZE(tuple);
  for (int axis = 0; axis < rank; ++axis) axes[axis] = integer(PyTuple_GET_ITEM(tuple, axis));
  return rank;
}

}  // namespace

int fork_count() {
  static int forks = 0;
  [[maybe_unused]] static const int status = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

// Shared memory may still be in use by queued kernels, ours or another library's, and its allocator
// may reuse it as soon as it is freed. So the destructor orders the release after those kernels.
Buffer::~Buffer() {
  if (!memory || !device->stream()) return;
  // A forked child cannot use its parent's GPU, even to free memory.
  if (forks_at_creation != fork_count()) memory.release();
  if (!memory || !shared()) return;
  std::optional<py::gil_scoped_release> unlocked;
  if (Py_IsInitialized() && PyGILState_Check()) unlocked.emplace();
  try {
    if (exported) device->wait_for_all_streams();
    if (imported) device->synchronize();
  } catch (const DeviceError&) {  // The next op reports the failure.
  }
}

std::pair<int64_t, int64_t> offset_range(const dense::View& view) {
  int64_t lowest = 0, highest = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    (view.strides[axis] < 0 ? lowest : highest) += (view.shape[axis] - 1) * view.strides[axis];
  }
  return {lowest, highest};
}

dense::View Operands::view(py::handle described) {
  if (!PyTuple_Check(described.ptr()) || PyTuple_GET_SIZE(described.ptr()) != kViewFields) {
    throw std::logic_error("a view has five fields");
  }
  const auto field = [&](int i) { return PyTuple_GET_ITEM(described.ptr(), i); };
  dense::View view;
  view.dtype = static_cast<DType>(integer(field(kViewDtype)));
  if (field(kViewBuffer) == Py_None) {
    view.constant = PyLong_AsUnsignedLongLongMask(field(kViewOffset));
    return view;
  }
  const py::handle owner = field(kViewBuffer);
  const Buffer& buffer = owner.cast<const Buffer&>();
  view.rank = read_axes(field(kViewShape), view.shape);
  if (read_axes(field(kViewStrides), view.strides) != view.rank ||
      buffer.device.get() != &device_) {
    throw std::logic_error("a view is malformed, or of another device");
  }
  shared_ |= buffer.shared();
  view.data = buffer.memory.get();
  if (view.size() == 0) return view;
  // An out-of-bounds access in a kernel would crash the GPU context and lose all tables on it.
  const int64_t offset = integer(field(kViewOffset)), width = size_of(view.dtype);
  const auto [lowest, highest] = offset_range(view);
  if (offset + lowest < 0 || offset + highest >= static_cast<int64_t>(buffer.bytes) / width) {
    throw std::logic_error("a view reaches outside its buffer");
  }
  view.data += offset * width;
  return view;
}

}  // namespace hotrows::bindings
