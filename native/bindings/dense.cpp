// This file binds the dense devices: their memory, their kernels, their CUDA graphs, and the
// cancellation of their work.
#include <unistd.h>

#include "base/errors.h"
#include "bindings/buffer.h"

namespace hotrows::bindings {
namespace {

using dense::Device;
using dense::View;
using Files = std::vector<std::string>;
using Numbers = std::vector<int64_t>;
using DescribedWindow = std::tuple<Numbers, Numbers, Numbers, Numbers, Numbers>;

std::shared_ptr<Device> open(std::optional<int> gpu, Files cublaslt, Files cudnn,
                             bool direct_convolution, std::shared_ptr<Engine> engine) {
  py::gil_scoped_release unlocked;
  if (!gpu) return dense::make_cpu_device();
  // The device keeps only the budget alive. If it kept the engine, any surviving result would keep
  // a closed engine's tables in memory.
  const std::shared_ptr<MemoryBudget> budget = engine ? engine->backend().budget() : nullptr;
  const dense::Libraries libraries{std::move(cublaslt), std::move(cudnn), direct_convolution};
  // A forked child cannot use its parent's GPU, even to free it.
  return {dense::make_cuda_device(*gpu, libraries, budget.get()).release(),
          [budget, owner = getpid()](Device* device) {
            if (getpid() == owner) delete device;
          }};
}

std::shared_ptr<Buffer> allocate(std::shared_ptr<Device> device, size_t bytes) {
  auto buffer = std::make_shared<Buffer>();
  const auto unlocked = unlock_for(bytes);
  buffer->memory = device->allocate(bytes);
  buffer->bytes = bytes;
  buffer->device = std::move(device);
  return buffer;
}

// Allocates a buffer in pinned host memory, which the device reads and writes directly.
std::shared_ptr<Buffer> allocate_staging(std::shared_ptr<Device> device,
                                         std::shared_ptr<Engine> engine, size_t bytes) {
  auto buffer = std::make_shared<Buffer>();
  Memory block = unlocked([&] { return engine->staging().take(bytes); });
  buffer->memory = Memory(block.release(),
                          [engine, free = block.get_deleter()](std::byte* data) { free(data); });
  buffer->bytes = bytes;
  buffer->device = std::move(device);
  return buffer;
}

// A `GraphHandle` is Python's reference to a captured CUDA graph, and keeps the graph's device
// alive.
struct GraphHandle {
  std::shared_ptr<Device> device;
  std::unique_ptr<dense::Graph> graph;
  const int forks_at_creation = fork_count();

  ~GraphHandle() {
    // A forked child cannot use its parent's GPU, even to free the graph.
    if (forks_at_creation != fork_count()) graph.release();
  }
};

std::unique_ptr<GraphHandle> capture(std::shared_ptr<Device> device, const py::function& work) {
  auto handle = std::make_unique<GraphHandle>();
  handle->device = device;
  handle->graph = unlocked([&] {
    return device->capture([&] {
      py::gil_scoped_acquire locked;
      try {
        work();
      } catch (const py::error_already_set& error) {
        // A DeviceError from an op has become Unavailable in Python. It is converted back, because
        // the failure may affect only the capture and not the device.
        if (!error.matches(py::module_::import("hotrows").attr("Unavailable"))) throw;
        throw DeviceError("an op could not be captured");
      }
    });
  });
  return handle->graph ? std::move(handle) : nullptr;
}

// Copies between a contiguous view and the same number of bytes at a host address.
template <bool kUpload>
void transfer(Device& device, py::handle described, uintptr_t address) {
  Operands operands(device);
  const View view = operands.view(described);
  void* const host = reinterpret_cast<void*>(address);
  operands.run([&] {
    kUpload ? device.copy(view.data, host, view.bytes())
            : device.copy(host, view.data, view.bytes());
  });
}

void map(Device& device, int op, py::handle out, const py::args& inputs) {
  Operands operands(device);
  const View result = operands.view(out);
  std::array<View, 3> views;
  for (size_t i = 0; i < inputs.size(); ++i) views.at(i) = operands.view(inputs[i]);
  const std::span given(views.data(), inputs.size());
  operands.run([&] { device.map(static_cast<dense::MapOp>(op), result, given); });
}

void reduce(Device& device, int op, py::handle out, py::handle in) {
  Operands operands(device);
  const View result = operands.view(out), values = operands.view(in);
  operands.run([&] { device.reduce(static_cast<dense::ReduceOp>(op), result, values); });
}

void matmul(Device& device, py::handle out, py::handle a, py::handle b, py::handle bias,
            int activation, bool tf32) {
  Operands operands(device);
  dense::Matmul product{operands.view(out),
                        operands.view(a),
                        operands.view(b),
                        std::nullopt,
                        static_cast<dense::Activation>(activation),
                        tf32};
  if (!bias.is_none()) product.bias = operands.view(bias);
  operands.run([&] { device.matmul(product); });
}

// Gathers the listed rows or, if `ends` is given, sums each group of them.
void rows(Device& device, py::handle out, py::handle in, py::handle listed, py::handle ends) {
  Operands operands(device);
  const auto indices = [&](py::handle described) {
    return described.is_none() ? nullptr
                               : reinterpret_cast<int64_t*>(operands.view(described).data);
  };
  const View result = operands.view(out), values = operands.view(in);
  const int64_t *list = indices(listed), *limits = indices(ends);
  operands.run([&] {
    limits ? device.sum_rows(result, values, list, limits) : device.take(result, values, list);
  });
}

template <class Op>
bool run_if_supported(Operands& operands, Op op) {
  bool done = false;
  operands.run([&] { done = op(); });
  return done;
}

dense::Window window_of(DescribedWindow described) {
  return std::apply([](auto&... parts) { return dense::Window{std::move(parts)...}; }, described);
}

bool convolve(Device& device, py::handle out, py::handle x, py::handle w, DescribedWindow window,
              int64_t groups, bool tf32) {
  Operands operands(device);
  const dense::Convolution convolution{
      operands.view(out),           operands.view(x), operands.view(w),
      window_of(std::move(window)), groups,           tf32};
  return run_if_supported(operands, [&] { return device.convolve(convolution); });
}

bool pool(Device& device, int kind, py::handle out, py::handle x, DescribedWindow described) {
  Operands operands(device);
  const View result = operands.view(out), values = operands.view(x);
  const dense::Window window = window_of(std::move(described));
  return run_if_supported(operands, [&] {
    return device.pool(static_cast<dense::Pooling>(kind), result, values, window);
  });
}

bool normalise(Device& device, const std::array<py::handle, 6>& arrays, double epsilon,
               bool measures) {
  Operands operands(device);
  const auto view = [&](int i) { return operands.view(arrays[i]); };
  const dense::Normalisation normalisation{view(0), view(1), view(2), view(3),
                                           view(4), view(5), epsilon, measures};
  return run_if_supported(operands, [&] { return device.normalise(normalisation); });
}

bool activate(Device& device, int op, py::handle out, py::handle x) {
  Operands operands(device);
  const View result = operands.view(out), values = operands.view(x);
  return run_if_supported(
      operands, [&] { return device.activate(static_cast<dense::MapOp>(op), result, values); });
}

}  // namespace

void bind_dense(py::module_& module) {
  py::class_<Buffer, std::shared_ptr<Buffer>>(module, "Buffer")
      .def_property_readonly("address",
                             [](Buffer& b) { return reinterpret_cast<uintptr_t>(b.memory.get()); })
      .def_readonly("nbytes", &Buffer::bytes)
      .def_readonly("read_only", &Buffer::read_only)
      .def_property_readonly("shared", &Buffer::shared);
  py::class_<GraphHandle>(module, "Graph")
      .def("launch", [](GraphHandle& handle) { handle.graph->launch(); }, Unlocked());
  py::class_<Device, std::shared_ptr<Device>>(module, "DenseDevice")
      .def(py::init(&open))
      .def("allocate", allocate)
      .def("allocate_staging", allocate_staging)
      .def("capture", capture)
      .def("graph_bytes", &Device::graph_bytes, Unlocked())
      .def("upload", transfer<true>)
      .def("download", transfer<false>)
      .def("map", map)
      .def("reduce", reduce)
      .def("matmul", matmul)
      .def("rows", rows)
      .def("convolve", convolve)
      .def("pool", pool)
      .def("normalise", normalise)
      .def("activate", activate)
      .def_property_readonly("stream", &Device::stream)
      .def("wait_for_stream", &Device::wait_for_stream, Unlocked())
      .def("make_stream_wait", &Device::make_stream_wait, Unlocked())
      .def("synchronize", &Device::synchronize, Unlocked())
      .def("calls", &Device::calls)
      .def("missing", &Device::missing);
  module.def("check_cancelled", dense::check_cancelled)
      .def("cancel_after",
           [](double seconds) { dense::current_cancellation() = {deadline_after(seconds)}; })
      .def("defer_cancellation", [](double seconds) {
        dense::current_cancellation().not_before = deadline_after(seconds);
      });
}

}  // namespace hotrows::bindings
