"""This module converts between NumPy arrays and the proto's generated `Tensor` class.

Reads, writes, dense ops and model runs do not use it. Their messages are encoded by hand, because
the generated class copies every array twice.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import CODES, DTYPES
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb


def fill_tensor(tensor: pb.Tensor, values: NDArray[Any] | Strings) -> None:
    """Copy an array into an empty `Tensor`. An array of objects must be a flat array of `str`."""
    tensor.shape.extend(values.shape)
    if isinstance(values, Strings):
        tensor.MergeFromString(values.fields)
    elif values.dtype == object:
        tensor.dtype = pb.DTYPE_STRING
        tensor.strings.extend(values.tolist())
    else:
        tensor.dtype, tensor.data = cast("pb.DType", CODES[values.dtype]), values.tobytes()


def tensor_to_array(tensor: pb.Tensor) -> NDArray[Any]:
    """Return the `strings` or the `data` of a `Tensor` as an array, which may be read-only.

    A `Tensor` without a shape is flat. NumPy raises `ValueError` if values and shape disagree.
    """
    if tensor.dtype == pb.DTYPE_STRING:
        flat = np.array(list(tensor.strings), object)
    else:
        flat = np.frombuffer(tensor.data, DTYPES[tensor.dtype])
    return flat.reshape(tuple(tensor.shape) or -1)
