"""This module implements layer, RMS and Lp normalisation, in float32 whatever `stash_type` is."""

from hotrows import InvalidRequest
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._onnx.arithmetic import to_float32
from hotrows_server.dense._onnx.registry import op
from hotrows_server.dense._operands import as_dtype


def _axes_from(axis: int, x: Array) -> range:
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
    over, wide = _axes_from(axis, x), to_float32(x)
    mean = wide.mean(over, keepdims=True)
    out = wide - mean
    deviation = ((out * out).mean(over, keepdims=True) + epsilon).sqrt()
    out /= deviation
    out *= to_float32(scale)
    if bias is not None:
        out += to_float32(bias)
    outputs = as_dtype(out, x.dtype), mean
    return (*outputs, 1 / deviation) if num_outputs == 3 else outputs[:num_outputs]


@op("RMSNormalization")
def _rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    wide = to_float32(x)
    out = wide / ((wide * wide).mean(_axes_from(axis, x), keepdims=True) + epsilon).sqrt()
    out *= to_float32(scale)
    return as_dtype(out, x.dtype)


@op("LpNormalization")
def _lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise InvalidRequest(f"p must be 1 or 2, not {p}")
    wide = to_float32(x)
    total = (abs(wide) if p == 1 else wide * wide).sum(axis, keepdims=True)
    return as_dtype(wide / select(total == 0, 1, total if p == 1 else total.sqrt()), x.dtype)
