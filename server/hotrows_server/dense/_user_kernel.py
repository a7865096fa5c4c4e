"""This module compiles users' elementwise CUDA expressions with CuPy. No request can reach it."""

import functools
import importlib
import numbers
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hotrows import InvalidRequest, Unavailable
from hotrows._common.dtypes import FLOAT32
from hotrows._common.formatting import brief
from hotrows_server.dense import _layout, _operands
from hotrows_server.dense._array import Array
from hotrows_server.dense._dlpack import DEFAULT_STREAM

# bfloat16 is passed as uint16, because some versions of CuPy lack the type.
_PREAMBLE = """
__device__ float hotrows_widen(unsigned short bits) { return __uint_as_float(bits << 16); }
__device__ unsigned short hotrows_narrow(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
"""
# For each dtype, these are CuPy's name for it, the C++ type that the expression sees, and the
# conversions to and from that type.
_TYPES = {
    "float32": ("float32", "float", "", "float"),
    "float16": ("float16", "float", "float", "float"),
    "bfloat16": ("uint16", "float", "hotrows_widen", "hotrows_narrow"),
    "int32": ("int32", "int", "", ""),
    "int64": ("int64", "long long", "", ""),
    "bool": ("bool", "bool", "", ""),
}


def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError:
        raise Unavailable(
            "dense.kernel needs CuPy; install hotrows with its cuda12 or cuda13 extra"
        ) from None


@functools.lru_cache(maxsize=256)
def _compiled(expression: str, operands: tuple[tuple[str, str], ...], result: str) -> Any:
    """Compile the expression as a separate function, so its names cannot clash with CuPy's."""
    types = [_TYPES[dtype] for _, dtype in operands]
    parameters = ", ".join(
        f"{kind[1]} {name}" for (name, _), kind in zip(operands, types, strict=True)
    )
    arguments = ", ".join(f"{kind[2]}(in{at})" for at, kind in enumerate(types))
    stored, seen, _, narrow = _TYPES[result]
    function = (
        f"__device__ {seen} hotrows_expression({parameters}) {{ return (\n{expression}\n); }}"
    )
    return _cupy().ElementwiseKernel(
        ", ".join(f"{kind[0]} in{at}" for at, kind in enumerate(types)),
        f"{stored} out",
        f"out = {narrow}(hotrows_expression({arguments}))",
        "hotrows_kernel",
        preamble=_PREAMBLE + function,
    )


def _as_cupy(cupy: Any, x: Array) -> Any:
    buffer, offset = x._view[:2]
    memory = cupy.cuda.UnownedMemory(buffer.address, buffer.nbytes, x, x._backend.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, offset * x.dtype.itemsize)
    return cupy.ndarray(x.shape, _TYPES[x.dtype.name][0], pointer, x.strides)


def _run(expression: str, /, **operands: Any) -> Array:
    first = next((value for value in operands.values() if isinstance(value, Array)), None)
    if first is None or first._backend.gpu is None:
        raise InvalidRequest("dense.kernel compiles CUDA, so its first array must be on a GPU")
    scalar = FLOAT32 if _operands.is_float(first) else first.dtype
    values: dict[str, Any] = {}
    for name, value in operands.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InvalidRequest(f"{brief(name)} is no name in CUDA")
        if isinstance(value, numbers.Real):
            integral = isinstance(value, numbers.Integral)
            values[name] = _operands.host_values(value, scalar if integral else FLOAT32)[()]
        else:
            values[name] = _operands.operand(first, value)
    out = first._empty(_layout.broadcast_shapes(*(v.shape for v in values.values())), first.dtype)
    if not out.size:
        return out

    cupy, kernels = _cupy(), first._backend.kernels
    described = tuple((name, each.dtype.name) for name, each in values.items())
    compiled = _compiled(expression, described, out.dtype.name)
    shared = any(each._view[0].shared for each in values.values() if isinstance(each, Array))
    stream = _ExternalStream(kernels.stream)
    with cupy.cuda.Device(first._backend.gpu), cupy.cuda.Stream.from_external(stream):
        arguments = [v if isinstance(v, np.generic) else _as_cupy(cupy, v) for v in values.values()]
        if shared:
            kernels.wait_for_stream(DEFAULT_STREAM)
        try:
            compiled(*arguments, _as_cupy(cupy, out))
        except cupy.cuda.compiler.CompileException as error:
            raise InvalidRequest(
                f"{brief(expression)} does not compile with {', '.join(values)}: {error}"
            ) from None
        if shared:
            kernels.make_stream_wait(DEFAULT_STREAM)
    return out


class _ExternalStream:
    """An `_ExternalStream` presents a backend's CUDA stream to CuPy."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


def kernel(expression: str) -> Callable[..., Array]:
    """Return a function that runs a CUDA expression on each value, in one pass.

    It takes the expression's names as keywords: arrays of one dtype, which broadcast, and numbers.
    Floats are computed in float32, and the result has the arrays' dtype.

        swish = dense.kernel("x / (1 + expf(-beta * x))")
        y = swish(x=x, beta=1.5)
    """
    if not isinstance(expression, str) or not expression.strip():
        raise InvalidRequest(f"the expression must be CUDA text, not {brief(expression)}")
    return functools.partial(_run, expression)
