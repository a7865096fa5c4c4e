"""This module exchanges GPU arrays with a caller in the same process, through CuPy."""

import importlib
import sys
from typing import Any

from hotrows import InvalidRequest
from hotrows._common.arrays import Array, to_host
from hotrows_server._native import ignore_other_threads_captures

_DLPACK_CUDA = 2


def to_array(value: Any, gpu: int) -> Array:
    """Return a CuPy view of an array on the GPU, and a NumPy array of anything else."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(value, cupy.ndarray):
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] != _DLPACK_CUDA:
            return to_host(value)
        try:
            cupy = importlib.import_module("cupy")
        except ImportError:
            raise InvalidRequest(
                "arrays on the GPU need CuPy; install hotrows with its cuda12 or cuda13 extra"
            ) from None
        # This also makes CuPy's current stream wait for the array's producer.
        value = cupy.from_dlpack(value.detach() if hasattr(value, "detach") else value)
    if value.data.device_id != gpu and value.size:
        raise InvalidRequest(
            f"an array is on cuda:{value.data.device_id}, but the tables are on cuda:{gpu}"
        )
    # The call goes on to allocate through CuPy, and to wait for the caller's stream.
    ignore_other_threads_captures()
    return value


def empty(shape: Any, dtype: Any, like: Array) -> Array:
    """Allocate a CuPy array on the same device as `like`."""
    cupy = sys.modules["cupy"]
    with like.device:
        return cupy.empty(shape, dtype)


def share(array: Any, gpu: int | None) -> Array:
    """Return a CuPy view of a dense array, and make the caller's stream wait for its values."""
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(gpu):
        return cupy.from_dlpack(array)


def wait_for_caller(gpu: int | None) -> None:
    """Block until the arrays that were made on the caller's stream are ready.

    The engine's streams could wait instead, but that would delay other callers' requests too.
    """
    sys.modules["cupy"].cuda.get_current_stream(gpu).synchronize()
