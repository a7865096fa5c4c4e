"""This module provides the reference backend, which runs NumPy's functions on CPU buffers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, FLOATS
from hotrows_server._native import DenseDevice
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp, View, as_numpy

Values = NDArray[Any]

_erf = np.vectorize(math.erf, otypes=[FLOAT32])


def _gelu_tanh(x: Values) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _divide(a: Values, b: Values) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Values, b: Values) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b % 2, b)))


# Any op that is not listed here has the name of a NumPy function.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
    "divide": _divide,
    "power": _power,
}
_ACTIVATIONS = (np.asarray, _FUNCTIONS["relu"], _gelu_tanh)


def _load(view: View) -> Values:
    return as_numpy(view).astype(FLOAT32, copy=False) if view[2] in FLOATS else as_numpy(view)


def _store(out: View, values: Any) -> None:
    to, values = as_numpy(out), np.asarray(values)
    # NumPy leaves out-of-range casts undefined.
    if to.dtype.kind == "i" and values.dtype.kind == "f":
        limits = np.iinfo(to.dtype)
        fits = np.where(abs(values) < -float(limits.min), values, 0).astype(to.dtype)
        beyond = [values >= -float(limits.min), values <= float(limits.min)]
        values = np.select(beyond, [limits.max, limits.min], fits)
    to[...] = values


class NumpyDevice:
    """A `NumpyDevice` implements the four required kernels with NumPy.

    It delegates the other methods to a CPU DenseDevice, whose optional kernels all return False.
    """

    def __init__(self) -> None:
        self.memory = DenseDevice(None, [], [], False, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.memory, name)

    @np.errstate(all="ignore")
    def map(self, op: MapOp, out: View, *inputs: View) -> None:
        function = _FUNCTIONS.get(op.name) or getattr(np, op.name)
        _store(out, function(*map(_load, inputs)))

    @np.errstate(all="ignore")
    def reduce(self, op: ReduceOp, out: View, values: View) -> None:
        axes = tuple(axis for axis, extent in enumerate(values[3]) if extent != out[3][axis])
        wide = _load(values).astype(np.float64 if values[2] in FLOATS else np.int64)
        _store(out, getattr(np, op.name)(wide, axes, keepdims=True))

    @np.errstate(all="ignore")
    def matmul(
        self, out: View, a: View, b: View, bias: View | None, activation: int, tf32: bool
    ) -> None:
        product = _load(a) @ _load(b) + (0 if bias is None else _load(bias))
        _store(out, _ACTIVATIONS[activation](product))

    @np.errstate(all="ignore")
    def rows(self, out: View, values: View, rows: View, ends: View | None) -> None:
        picked = _load(values)[:, as_numpy(rows).reshape(-1)]
        if ends is not None:
            sums = np.zeros(out[3], FLOAT32)
            targets = np.repeat(np.arange(out[3][1]), np.diff(as_numpy(ends)))
            np.add.at(sums.swapaxes(0, 1), targets, picked.swapaxes(0, 1))
            picked = sums
        _store(out, picked)
