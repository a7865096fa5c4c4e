"""This module defines the arguments that kernels take: op codes and views of arrays.

The codes must match the enums of the same names in native/dense.
"""

from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import DENSE


class MapOp(IntEnum):
    """A `MapOp` selects the function that the elementwise kernel applies."""

    copy = 0
    negative = 1
    absolute = 2
    relu = 3
    sqrt = 4
    exp = 5
    log = 6
    tanh = 7
    sigmoid = 8
    erf = 9
    gelu = 10
    gelu_tanh = 11
    sin = 12
    cos = 13
    add = 14
    subtract = 15
    multiply = 16
    divide = 17
    power = 18
    maximum = 19
    minimum = 20
    equal = 21
    not_equal = 22
    less = 23
    less_equal = 24
    where = 25


class ReduceOp(IntEnum):
    """A `ReduceOp` selects the function that the reduction kernel applies."""

    sum = 0
    mean = 1
    max = 2
    min = 3


# A view is (buffer, offset, dtype code, shape, strides). The offset and the strides count values. A
# constant has None as its buffer, and its bits as its offset.
View = tuple[Any, int, int, tuple[int, ...], tuple[int, ...]]


def as_numpy(view: View) -> NDArray[Any]:
    """Wrap a view without a copy. It must be in host memory, which the caller keeps alive."""
    buffer, offset, code, shape, strides = view
    dtype = DENSE[code]
    if buffer is None:
        return np.array(offset, f"u{dtype.itemsize}").view(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = {"data": (buffer.address, False), "shape": (buffer.nbytes,), "typestr": "|u1"}
    raw = np.asarray(SimpleNamespace(__array_interface__=memory | {"version": 3}))
    return np.ndarray(
        shape, dtype, raw, offset * dtype.itemsize, [s * dtype.itemsize for s in strides]
    )
