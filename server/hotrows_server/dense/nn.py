"""This module provides layers for inference, which take trained weights in torch's layout.

A layer is an ONNX op with its weights and attributes. It runs on its input's device, and keeps a
copy of its weights on each device that it has run on.
"""

import operator
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32
from hotrows._common.scalars import integer, number
from hotrows_server.dense import _onnx
from hotrows_server.dense._array import Array, array
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._errors import error_context, with_prefix
from hotrows_server.dense._layout import Shape
from hotrows_server.dense._networks import windows
from hotrows_server.dense._operators import Operators

__all__ = [
    "AveragePool",
    "BatchNorm",
    "Conv",
    "Flatten",
    "Linear",
    "MaxPool",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
]


def _input(x: Any) -> Array:
    if isinstance(x, Operators) and not isinstance(x, Array):
        raise InvalidRequest(
            "layers are for inference, and keep no gradients; pass the Tensor's data"
        )
    return x if isinstance(x, Array) else array(x)


class _Layer:
    """A `_Layer` runs one ONNX op. Saved pickles name its attributes, so those cannot change."""

    def __init__(self, op: str, *weights: Any, **attributes: Any) -> None:
        self._op = _onnx.find(op)
        self._weights = [None if each is None else array(each, device="cpu") for each in weights]
        self._given = attributes
        self._placed: dict[Backend, list[Array | None]] = {}

    def _attributes(self, shape: Shape) -> dict[str, Any]:
        return self._given

    def __call__(self, x: Any) -> Array:
        x = _input(x)
        if (weights := self._placed.get(x._backend)) is None:
            weights = [None if w is None else w._moved_to(x._backend) for w in self._weights]
            self._placed[x._backend] = weights
        return self._op.run([x, *weights], self._attributes(x.shape))[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_op": self._op.name, "_placed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _op=_onnx.find(state["_op"]))

    def __repr__(self) -> str:
        shapes = (str(each.shape) for each in self._weights if each is not None)
        return f"{type(self).__name__}({', '.join(shapes)})"


class _Windowed(_Layer):
    """A `_Windowed` layer slides a window, whose attributes depend on the rank of the input."""

    _geometry: tuple[Any, ...]  # The size, stride, dilation and padding.

    def _rank(self) -> int | None:
        """Return the rank of the input if some argument was given per axis, or else None."""
        lengths = (len(list(each)) for each in self._geometry if np.iterable(each))
        return next((2 + length for length in lengths), None)

    def _attributes(self, shape: Shape) -> dict[str, Any]:
        window = windows.window(windows.spatial_rank(type(self).__name__, shape), *self._geometry)
        return self._given | {
            "kernel_shape": window.size,
            "strides": window.stride,
            "dilations": window.dilation,
            "pads": window.before + window.after,
        }


class Linear(_Layer):
    """`Linear` computes x @ weight.T + bias over the last axis. The weight is [outputs, inputs]."""

    def __init__(self, weight: Any, bias: Any = None, *, tf32: bool = False) -> None:
        super().__init__("Gemm", weight, bias, transB=1, tf32=int(bool(tf32)))
        shapes = [each.shape for each in self._weights if each is not None]
        if weight is None or len(shapes[0]) != 2 or shapes[1:] not in ([], [shapes[0][:1]]):
            raise InvalidRequest(
                f"Linear takes a weight of [outputs, inputs] and a bias of [outputs], not {shapes}"
            )


class Conv(_Windowed):
    """`Conv` applies `dense.conv`. The weight's rank sets the number of spatial axes."""

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        tf32: bool = False,
    ) -> None:
        groups = integer("groups", groups, 1, 2**31 - 1)
        weight = array(weight, device="cpu")
        super().__init__("Conv", weight, bias, group=groups, tf32=int(bool(tf32)))
        self._geometry = weight.shape[2:], stride, dilation, padding
        windows.window(windows.spatial_rank("Conv's weight", weight.shape), *self._geometry)


class BatchNorm(_Layer):
    """`BatchNorm` normalises each channel by stored statistics."""

    def __init__(
        self, scale: Any, bias: Any, mean: Any, variance: Any, *, eps: float = 1e-5
    ) -> None:
        if any(each is None for each in (scale, bias, mean, variance)):
            raise InvalidRequest(
                "BatchNorm needs all four; for a batch's own, use dense.batch_norm"
            )
        super().__init__(
            "BatchNormalization", scale, bias, mean, variance, epsilon=number("eps", eps)
        )


class MaxPool(_Windowed):
    """`MaxPool` applies `dense.max_pool`."""

    def __init__(
        self,
        size: Any,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__("MaxPool", ceil_mode=int(bool(ceil_mode)))
        self._geometry = size, size if stride is None else stride, dilation, padding


class AveragePool(_Windowed):
    """`AveragePool` applies `dense.average_pool`."""

    def __init__(
        self,
        size: Any,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        super().__init__("AveragePool", **{name: int(bool(on)) for name, on in flags.items()})
        self._geometry = size, size if stride is None else stride, dilation, padding


class ReLU(_Layer):
    """`ReLU` computes max(x, 0)."""

    def __init__(self) -> None:
        super().__init__("Relu")


class Sigmoid(_Layer):
    """`Sigmoid` computes 1 / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__("Sigmoid")


class Tanh(_Layer):
    """`Tanh` computes the hyperbolic tangent."""

    def __init__(self) -> None:
        super().__init__("Tanh")


class Flatten(_Layer):
    """`Flatten` keeps the batch axis and merges the other axes into one."""

    def __init__(self) -> None:
        super().__init__("Flatten")


def _input_shape(layers: list[_Layer]) -> list[int | str | None] | None:
    """Return the input shape that the layers require, or None if they accept any rank."""
    early = list(takewhile(lambda layer: not isinstance(layer, Flatten), layers))
    windowed = [layer for layer in early if isinstance(layer, _Windowed)]
    if not windowed:
        return None
    if (rank := next(filter(None, (layer._rank() for layer in windowed)), None)) is None:
        raise InvalidRequest(
            f"a model must know how many axes its {type(windowed[0]).__name__} moves over; give "
            "its size for each, as in (2, 2)"
        )
    shape: list[int | str | None] = ["batch", *[None] * (rank - 1)]
    if conv := next((layer for layer in windowed if isinstance(layer, Conv)), None):
        assert conv._weights[0] is not None
        shape[1] = conv._weights[0].shape[1] * conv._given["group"]
    return shape


class Sequential:
    """A `Sequential` runs layers one after another."""

    def __init__(self, *layers: "_Layer | Sequential") -> None:
        for at, layer in enumerate(layers):
            if not isinstance(layer, _Layer | Sequential):
                raise InvalidRequest(
                    f"Sequential takes layers of dense.nn, one by one, but number {at} is a "
                    f"{type(layer).__name__}"
                )
        self._layers = layers

    def __call__(self, x: Any) -> Array:
        out = _input(x)
        for at, layer in enumerate(self._layers):
            try:
                out = layer(out)
            except InvalidRequest as error:
                raise with_prefix(f"layer {at}, ", error) from None
        return out

    def _leaves(self) -> Iterator[_Layer]:
        for layer in self._layers:
            yield from layer._leaves() if isinstance(layer, Sequential) else [layer]

    def _to_onnx(self) -> bytes:
        """Export the layers. `load_model` recognises a Sequential by the name of this method."""
        # This import is lazy because onnx is slow to load.
        from hotrows_server.dense import _export

        layers, steps = list(self._leaves()), []
        shape = _input_shape(layers)
        axes: Shape = (1,) * len(shape or ())  # The attributes depend only on the rank.
        for at, layer in enumerate(layers):
            with error_context(f"layer {at}"):
                attributes = layer._attributes(axes)
            weights = [each.numpy() for each in layer._weights if each is not None]
            steps.append(_export.LayerSpec(layer._op.name, weights, attributes))
            axes = (1, 1) if isinstance(layer, Flatten) else axes
        dtypes = (step.weights[0].dtype for step in steps if step.op in ("Gemm", "Conv"))
        return _export.chain_to_onnx(steps, next(dtypes, FLOAT32), shape)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, at: int) -> "_Layer | Sequential":
        return self._layers[operator.index(at)]

    def __iter__(self) -> Iterator["_Layer | Sequential"]:
        return iter(self._layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"
