// Our own dense kernels.
#pragma once

#include "cuda/dense/common/queue.h"
#include "dense/device.h"
#include "dense/walk.h"

namespace hotrows::dense::gpu {

void map(MapOp op, const View& out, std::span<const View> inputs, OpQueue& queue);
// Copies along a walk whose result is contiguous on axis 0, and whose input is on axis 1.
void transpose(const Walk& walk, const View& out, const View& in, OpQueue& queue);
void reduce(ReduceOp op, const View& out, const View& in, OpQueue& queue);
void tiled_matmul(const Matmul& product, OpQueue& queue);
void take(const View& out, const View& in, const int64_t* rows, OpQueue& queue);
void sum_rows(const View& out, const View& in, const int64_t* rows, const int64_t* ends,
              OpQueue& queue);

// With `only_lowest`, it does again only the results that are the lowest finite value.
void pool(Pooling kind, const View& out, const View& x, const Window& window, bool only_lowest,
          OpQueue& queue);

// Whether it is 2-D, with a small filter that sees one channel and moves a pixel at a time.
bool can_filter_directly(const Convolution& convolution);
// Whether that is also quicker than cuDNN.
bool should_filter_directly(const Convolution& convolution, const OpQueue& queue);
void filter_directly(const Convolution& convolution, OpQueue& queue);

// CUDA loads a kernel at its first launch, and waits for the whole device to do so.
void load_map_kernels();
void load_transpose_kernels();
void load_reduce_kernels();
void load_matmul_kernels();
void load_rows_kernels();
void load_filter_kernels();
void load_pool_kernels();

}  // namespace hotrows::dense::gpu
