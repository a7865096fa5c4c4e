"""This module implements matrix multiplication."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Literal

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server.dense import _layout
from hotrows_server.dense._backends.libraries import CUBLASLT
from hotrows_server.dense._operands import operand, require_floats

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array

_ACTIVATIONS = (None, "relu", "gelu")


@functools.lru_cache(maxsize=1024)
def _shapes(a: _layout.Shape, b: _layout.Shape) -> tuple[_layout.Shape, _layout.Shape]:
    """Return the broadcast batch shape and the shape of the result."""
    if not a or not b or a[-1] != b[-min(len(b), 2)]:
        raise InvalidRequest(f"matrices of shapes {a} and {b} cannot be multiplied")
    batch = _layout.broadcast_shapes(a[:-2], b[:-2])
    return batch, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _as_batched(x: Array, batch: _layout.Shape) -> Array:
    """Return [batch, rows, columns] with row-major or column-major matrices, as cuBLASLt needs."""
    (rows, columns), (down, across) = x.shape[-2:], x._view[4][-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
    if not (by_rows or by_columns):
        x = x.copy()
    if x.ndim == 2 and not batch:
        return x._strided((1, *x.shape), (0, *x._view[4]))
    return x.broadcast_to((*batch, rows, columns)).reshape(math.prod(batch), rows, columns)


def matmul(
    a: Array,
    b: Any,
    *,
    bias: Any = None,
    activation: Literal["relu", "gelu"] | None = None,
    tf32: bool = False,
) -> Array:
    """Return activation(a @ b + bias) in one kernel, summed in float32.

    Batches broadcast as in NumPy. The bias has a value for each column, and GELU is the tanh form.
    `tf32` lets a GPU round float32 inputs to 11 bits, for its tensor cores.
    """
    b = operand(require_floats("matmul", a), b)
    if not isinstance(activation, str | None) or activation not in _ACTIVATIONS:
        raise InvalidRequest(f"activation must be 'relu', 'gelu' or None, not {brief(activation)}")
    batch, shape = _shapes(a.shape, b.shape)
    if b.ndim == 1:
        b = b._slice((..., None))
    if bias is not None and (bias := operand(a, bias).compact()).shape != b.shape[-1:]:
        raise InvalidRequest(f"the bias must have shape {b.shape[-1:]}, not {bias.shape}")
    out = a._empty(shape, a.dtype)
    if not out.size:
        return out
    if b.ndim == 2 and a.ndim != 2:  # One tall matmul is faster than a batch of them.
        a, batch = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), ()
    a, b = _as_batched(a._slice(None) if a.ndim == 1 else a, batch), _as_batched(b, batch)
    stacked = (*a.shape[:2], b.shape[2])
    a._backend.kernels.matmul(
        out._strided(stacked, _layout.compact_strides(stacked))._view,
        a._view,
        b._view,
        None if bias is None else bias._view,
        _ACTIVATIONS.index(activation),
        bool(tf32),
    )
    a._backend.warn_if_unused(CUBLASLT)
    return out
