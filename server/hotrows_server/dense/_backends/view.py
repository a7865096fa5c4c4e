"""An array as kernels take it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import DENSE

# A buffer, an offset, the dtype's number, a shape and strides. The offset and the strides count
# values. A constant has None for a buffer, and its bits for an offset.
View = tuple[Any, int, int, tuple[int, ...], tuple[int, ...]]


def as_numpy(view: View) -> NDArray[Any]:
    """Share a view's memory, which the host must be able to reach and the caller keeps alive."""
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
