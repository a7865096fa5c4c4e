"""This package provides dense arrays and ops on a GPU or the CPU, in the caller's own process."""

from hotrows_server.dense import nn
from hotrows_server.dense._array import Array, array, from_dlpack, synchronize, zeros
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._networks.convolution import conv
from hotrows_server.dense._networks.normalisation import batch_norm
from hotrows_server.dense._networks.pooling import average_pool, max_pool
from hotrows_server.dense._tensor import Tensor, where
from hotrows_server.dense._user_kernel import kernel

__all__ = [
    "Array",
    "Tensor",
    "array",
    "average_pool",
    "batch_norm",
    "conv",
    "from_dlpack",
    "kernel",
    "matmul",
    "max_pool",
    "nn",
    "synchronize",
    "where",
    "zeros",
]
