// This file implements elementwise ops on the CPU.
#include <algorithm>

#include "base/vectorise.h"
#include "cpu/dense/kernels.h"
#include "dense/walk.h"

namespace hotrows::dense::cpu {
namespace {

constexpr int64_t kTile = 64;  // The side of a tile, when an input is transposed.

template <class F>
HOTROWS_VECTORISED void map_run(MapOp op, void* to, const void* const* from, int64_t count) {
  auto* out = static_cast<typename F::Out*>(to);
  const auto* a = static_cast<const typename F::A*>(from[0]);
  const auto* b = static_cast<const typename F::B*>(from[1]);
  const auto* c = static_cast<const typename F::C*>(from[2]);
  F::with(op, [&](auto function) {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = apply<F>(function, a[i], F::kInputs > 1 ? b[i] : typename F::B{},
                        F::kInputs > 2 ? c[i] : typename F::C{});
    }
  });
}

// A `Mapper` applies an op to a short sequence of strided values, through contiguous buffers. It
// depends only on the width of each type, so only `map_run` is compiled for each family.
class Mapper {
 public:
  Mapper(MapOp op, const View& out, std::span<const View> inputs)
      : op_(op), out_(out), inputs_(inputs) {
    with_family(op, inputs[0].dtype, out.dtype, [&]<class F>(F) { run_ = map_run<F>; });
  }

  void run(const Walk::Offsets& at, const Walk::Offsets& strides, int64_t count) {
    poll_.advance(count);
    const void* from[kMaxOperands - 1] = {};
    for (size_t i = 0; i < inputs_.size(); ++i) {
      with_width(size_of(inputs_[i].dtype), [&]<class Bits>(Bits) {
        const Bits constant = static_cast<Bits>(inputs_[i].constant);
        const Bits* first = inputs_[i].data ? cast<Bits>(inputs_[i].data) + at[i + 1] : &constant;
        from[i] = contiguous(first, strides[i + 1], count, cast<Bits>(spare_[i + 1]));
      });
    }
    with_width(size_of(out_.dtype), [&]<class Bits>(Bits) {
      Bits* first = cast<Bits>(out_.data) + at[0];
      if (strides[0] == 1) return run_(op_, first, from, count);
      run_(op_, spare_[0], from, count);
      for (int64_t i = 0; i < count; ++i) first[i * strides[0]] = cast<Bits>(spare_[0])[i];
    });
  }

 private:
  template <class Bits>
  static Bits* cast(std::byte* bytes) {
    return reinterpret_cast<Bits*>(bytes);
  }

  const MapOp op_;
  const View& out_;
  const std::span<const View> inputs_;
  void (*run_)(MapOp, void*, const void* const*, int64_t) = nullptr;
  CancellationPoll poll_;
  alignas(64) std::byte spare_[kMaxOperands][kRun * sizeof(uint64_t)];
};

}  // namespace

void map(MapOp op, const View& out, std::span<const View> inputs) {
  Walk walk = walk_of_map(out, inputs);
  const bool tiled = walk.find_transpose(1) || walk.find_transpose(2);
  const int64_t height = tiled ? kTile : 1, width = tiled ? kTile : kRun;
  const Walk::Axis &columns = walk.axes[0], &rows = walk.axes[1];
  Mapper mapper(op, out, inputs);
  for (int64_t plane = 0, planes = walk.count(2); plane < planes; ++plane) {
    const Walk::Offsets corner = walk.offsets(plane, 2);
    for (int64_t top = 0; top < rows.extent; top += height) {
      for (int64_t left = 0; left < columns.extent; left += width) {
        for (int64_t row = top; row < std::min(top + height, rows.extent); ++row) {
          Walk::Offsets at = corner;
          for (int i = 0; i < kMaxOperands; ++i)
            at[i] += row * rows.strides[i] + left * columns.strides[i];
          mapper.run(at, columns.strides, std::min(width, columns.extent - left));
        }
      }
    }
  }
}

}  // namespace hotrows::dense::cpu
