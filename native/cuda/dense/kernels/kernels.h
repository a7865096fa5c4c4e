// This header declares the launchers of our own dense kernels.
#pragma once

#include "cuda/dense/common/queue.h"
#include "dense/device.h"
#include "dense/walk.h"

namespace hotrows::dense::gpu {

void map(MapOp op, const View& out, std::span<const View> inputs, OpQueue& queue);
// Copies along a walk in which the result is contiguous on axis 0 and the input on axis 1.
void transpose(const Walk& walk, const View& out, const View& in, OpQueue& queue);
void reduce(ReduceOp op, const View& out, const View& in, OpQueue& queue);
void tiled_matmul(const Matmul& product, OpQueue& queue);
void take(const View& out, const View& in, const int64_t* rows, OpQueue& queue);
void sum_rows(const View& out, const View& in, const int64_t* rows, const int64_t* ends,
              OpQueue& queue);

// With `only_lowest`, this recomputes only the results that equal the lowest finite value, to
// correct cuDNN's output.
void pool(Pooling kind, const View& out, const View& x, const Window& window, bool only_lowest,
          OpQueue& queue);

// Returns whether the convolution is 2-D, with a small filter that reads one channel, and with a
// stride and dilation of 1. It must also be small enough for one short kernel.
bool can_filter_directly(const Convolution& convolution);
// Returns whether the direct kernel is also expected to be faster than cuDNN.
bool should_filter_directly(const Convolution& convolution, const OpQueue& queue);
void filter_directly(const Convolution& convolution, OpQueue& queue);

// These load kernels in advance. Otherwise CUDA loads each at its first launch, and waits for the
// whole device to do so.
void load_map_kernels();
void load_transpose_kernels();
void load_reduce_kernels();
void load_matmul_kernels();
void load_rows_kernels();
void load_filter_kernels();
void load_pool_kernels();

}  // namespace hotrows::dense::gpu
