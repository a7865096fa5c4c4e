// This file shares dense arrays with other libraries through DLPack capsules. It supports DLPack 1
// and the earlier unversioned format, and declares their structs itself.
#include "base/errors.h"
#include "base/format.h"
#include "bindings/buffer.h"

namespace hotrows::bindings {
namespace {

constexpr int32_t kCpu = 1, kCuda = 2, kPinned = 3;
constexpr uint8_t kIntCode = 0, kFloatCode = 2, kBFloatCode = 4, kBoolCode = 6;
constexpr uint64_t kReadOnly = 1, kCopied = 2;

// `DlDataType` mirrors DLPack's DLDataType.
struct DlDataType {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(const DlDataType&) const = default;
};

// `DlTensor` mirrors DLPack's DLTensor.
struct DlTensor {
  void* data;
  int32_t device_type, device_id, rank;
  DlDataType type;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// `Unversioned` mirrors DLPack's DLManagedTensor.
struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsed = "used_dltensor";
  DlTensor tensor;
  void* owner;
  void (*deleter)(Unversioned*);
};

// `Versioned` mirrors DLPack's DLManagedTensorVersioned.
struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsed = "used_dltensor_versioned";
  uint32_t major = 1, minor = 0;
  void* owner;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DlTensor tensor;
};

DlDataType type_of(DType dtype) {
  const uint8_t code = dtype == DType::kBFloat16 ? kBFloatCode
                       : dtype == DType::kBool   ? kBoolCode
                       : is_float(dtype)         ? kFloatCode
                                                 : kIntCode;
  return {code, static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

template <class Managed>
py::capsule export_capsule(std::shared_ptr<Buffer> buffer, const dense::View& view,
                           std::optional<int> gpu, bool copied) {
  // An `ExportedTensor` keeps the shape and the buffer alive until the consumer calls the deleter.
  struct ExportedTensor {
    Managed managed;
    dense::View view;
    std::shared_ptr<Buffer> buffer;
  };
  buffer->exported = true;
  auto* exported = new ExportedTensor{{}, view, std::move(buffer)};
  Managed& managed = exported->managed;
  managed.tensor = {view.data,
                    gpu ? kCuda : kCpu,
                    gpu.value_or(0),
                    view.rank,
                    type_of(view.dtype),
                    exported->view.shape.data(),
                    exported->view.strides.data(),
                    0};
  managed.owner = exported;
  managed.deleter = [](Managed* self) { delete static_cast<ExportedTensor*>(self->owner); };
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed.flags = exported->buffer->read_only * kReadOnly | copied * kCopied;
  }
  return py::capsule(&managed, Managed::kName, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, Managed::kName)) return;  // A consumer has taken ownership.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
    unused->deleter(unused);
  });
}

py::capsule to_dlpack(const py::tuple& described, std::optional<int> gpu, bool versioned,
                      bool copied) {
  const auto buffer = described[size_t{kViewBuffer}].cast<std::shared_ptr<Buffer>>();
  const dense::View view = Operands(*buffer->device).view(described);
  return (versioned ? export_capsule<Versioned> : export_capsule<Unversioned>)(buffer, view, gpu,
                                                                               copied);
}

dense::View view_of(const DlTensor& tensor, bool on_gpu) {
  if (on_gpu ? tensor.device_type != kCuda
             : tensor.device_type != kCpu && tensor.device_type != kPinned) {
    throw InvalidRequest("the array is not on the device that it says it is on");
  }
  const DType* dtype = std::ranges::find(dense::kDTypes, tensor.type, type_of);
  if (dtype == std::end(dense::kDTypes)) {
    throw InvalidRequest(
        "only float32, float16, bfloat16, int32, int64 and bool arrays can be shared; convert this "
        "one first, or copy it with dense.array");
  }
  if (tensor.rank < 0 || tensor.rank > dense::kMaxRank) {
    throw InvalidRequest(concat(tensor.rank, " axes are over the limit of ", dense::kMaxRank));
  }
  dense::View view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, 0, *dtype,
                   tensor.rank};
  int64_t compact = 1;
  for (int axis = view.rank; axis-- > 0; compact *= view.shape[axis]) {
    view.shape[axis] = tensor.shape[axis];
    // The stride is converted to bytes and back. CuPy divides a negative byte stride as an unsigned
    // number, and the multiplication restores its sign.
    const uint64_t stride = tensor.strides ? tensor.strides[axis] : compact;
    view.strides[axis] = static_cast<int64_t>(stride * size_of(view.dtype)) / size_of(view.dtype);
  }
  if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype)) {
    throw InvalidRequest("the array's values are not aligned; copy it with dense.array");
  }
  return view;
}

template <class Managed>
py::tuple import_capsule(std::shared_ptr<dense::Device> device, py::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  auto buffer = std::make_shared<Buffer>();
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1)
      throw InvalidRequest(concat("DLPack ", managed->major, " is not known"));
    buffer->read_only = managed->flags & kReadOnly;
  }
  const dense::View view = view_of(managed->tensor, device->stream());
  const auto [lowest, highest] =
      view.size() ? offset_range(view) : std::pair<int64_t, int64_t>(0, -1);
  // An empty array may have a null address. It would be mistaken for a constant, and its deleter
  // would never run, so it gets a dummy address.
  static std::byte nothing alignas(dense::kAlignment);
  std::byte* const start = view.size() ? view.data + lowest * size_of(view.dtype) : &nothing;
  PyCapsule_SetName(capsule.ptr(), Managed::kUsed);
  buffer->memory = Memory(start, [managed](std::byte*) {
    if (managed->deleter) managed->deleter(managed);
  });
  buffer->bytes = (highest - lowest + 1) * size_of(view.dtype);
  buffer->device = std::move(device);
  buffer->imported = true;
  const auto axes = [&](const dense::Axes& all) {
    return py::tuple(py::cast(std::vector(all.begin(), all.begin() + view.rank)));
  };
  return py::make_tuple(buffer, -lowest, static_cast<int>(view.dtype), axes(view.shape),
                        axes(view.strides));
}

py::tuple from_dlpack(std::shared_ptr<dense::Device> device, py::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Versioned::kName))
    return import_capsule<Versioned>(device, capsule);
  if (PyCapsule_IsValid(capsule.ptr(), Unversioned::kName))
    return import_capsule<Unversioned>(device, capsule);
  throw InvalidRequest("__dlpack__ did not return an unused DLPack capsule");
}

}  // namespace

void bind_dlpack(py::module_& module) {
  module.def("to_dlpack", to_dlpack).def("from_dlpack", from_dlpack);
}

}  // namespace hotrows::bindings
