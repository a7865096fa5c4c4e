"""Normalisation of each example by its own values, in float32 whatever `stash_type` asks for."""

from hotrows import InvalidRequest
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._onnx.arithmetic import widened
from hotrows_server.dense._onnx.registry import op
from hotrows_server.dense._operands import converted


def _from(axis: int, x: Array) -> range:
    return range(_layout.axis(axis, x.ndim), x.ndim)


@op("LayerNormalization", outputs=3)
def _layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    num_outputs: int = 1,
) -> tuple[Array, ...]:
    over, wide = _from(axis, x), widened(x)
    mean = wide.mean(over, keepdims=True)
    out = wide - mean
    deviation = ((out * out).mean(over, keepdims=True) + epsilon).sqrt()
    out /= deviation
    out *= widened(scale)
    if bias is not None:
        out += widened(bias)
    outputs = converted(out, x.dtype), mean
    return (*outputs, 1 / deviation) if num_outputs == 3 else outputs[:num_outputs]


@op("RMSNormalization")
def _rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    wide = widened(x)
    out = wide / ((wide * wide).mean(_from(axis, x), keepdims=True) + epsilon).sqrt()
    out *= widened(scale)
    return converted(out, x.dtype)


@op("LpNormalization")
def _lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise InvalidRequest(f"p must be 1 or 2, not {p}")
    wide = widened(x)
    total = (abs(wide) if p == 1 else wide * wide).sum(axis, keepdims=True)
    return converted(wide / select(total == 0, 1, total if p == 1 else total.sqrt()), x.dtype)
