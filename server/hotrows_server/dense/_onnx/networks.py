"""This module implements ONNX's matmul, convolution, pooling and batch normalisation ops.

`tf32` is the only attribute here that ONNX does not define.
"""

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32
from hotrows._common.formatting import brief
from hotrows_server.dense._array import Array
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._networks import windows
from hotrows_server.dense._networks.convolution import conv
from hotrows_server.dense._networks.normalisation import normalise, per_channel
from hotrows_server.dense._networks.pooling import average_pool, max_pool
from hotrows_server.dense._onnx.registry import OFF, Flag, Ints, op
from hotrows_server.dense._operands import as_dtype, operand, require_floats

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@op("MatMul")
def _matmul(a: Array, b: Array, *, tf32: Flag = OFF) -> Array:
    return matmul(a, b, tf32=bool(tf32))


@op("Gemm")
def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = OFF,
    transB: Flag = OFF,
    tf32: Flag = OFF,
) -> Array:
    if not a.ndim or b.ndim != 2:
        raise InvalidRequest(f"A needs an axis and B two, not shapes {a.shape} and {b.shape}")
    if transA and a.ndim > 1:
        a = a.permute(*range(a.ndim - 2), -1, -2)
    b = operand(require_floats("it", a), b.T if transB else b)
    if c is not None:
        c = operand(a, c)
        c.broadcast_to(*a.shape[:-1], b.shape[1])
        c = c if beta else None
    by_column = c is None or (beta == 1 and set(c.shape[:-1]) <= {1})
    if alpha == 1 and by_column:
        bias = None if c is None else c.reshape(-1).broadcast_to(b.shape[1])
        return matmul(a, b, bias=bias, tf32=bool(tf32))
    # This uses float32, because the product may overflow 16 bits before alpha has scaled it.
    out = matmul(as_dtype(a, FLOAT32), as_dtype(b, FLOAT32), tf32=bool(tf32) or a.dtype != FLOAT32)
    out *= alpha
    if c is not None:
        out += as_dtype(c, FLOAT32) * beta
    return as_dtype(out, a.dtype)


def _geometry(
    x: Array,
    size: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> dict[str, object]:
    """Convert ONNX's window attributes to the keyword arguments of `conv` and the pooling ops."""
    rank = windows.spatial_rank("it", x.shape)
    if auto_pad not in _AUTO_PADS:
        raise InvalidRequest(
            f"auto_pad must be one of {', '.join(_AUTO_PADS)}, not {brief(auto_pad)}"
        )
    if pads is not None and len(pads) != 2 * rank:
        raise InvalidRequest(
            f"pads must be {2 * rank} integers, the starts and then the ends, not {brief(pads)}"
        )
    if pads is not None and any(pads) and auto_pad != "NOTSET":
        raise InvalidRequest("give pads or auto_pad, not both")
    window = windows.window(rank, size, strides or 1, dilations or 1, 0)
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank
    if auto_pad.startswith("SAME"):
        for axis, extent in enumerate(x.shape[2:]):
            span, stride = window.spans[axis], window.stride[axis]
            total = max((extent - 1) // stride * stride + span - extent, 0)
            less, more = total // 2, total - total // 2
            padding[axis] = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return {"stride": window.stride, "dilation": window.dilation, "padding": padding}


@op("Conv")
def _conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    tf32: Flag = OFF,
) -> Array:
    if w.ndim != x.ndim:
        raise InvalidRequest(
            f"X and W must have equally many axes, not shapes {x.shape} and {w.shape}"
        )
    if kernel_shape not in (None, w.shape[2:]):
        raise InvalidRequest(
            f"kernel_shape {brief(kernel_shape)} is not the weights', {w.shape[2:]}"
        )
    geometry = _geometry(x, w.shape[2:], strides, dilations, pads, auto_pad)
    return conv(x, w, b, groups=group, tf32=bool(tf32), **geometry)


@op("MaxPool")
def _max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: Flag = OFF,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: Flag = OFF,
    strides: Ints | None = None,
) -> Array:
    """Pool by maximum. `storage_order` affects only the output of indices, which is unsupported."""
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    return max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **geometry)


@op("AveragePool")
def _average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: Flag = OFF,
    count_include_pad: Flag = OFF,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    geometry = _geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    with_padding = bool(count_include_pad)
    return average_pool(
        x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=with_padding, **geometry
    )


@op("GlobalAveragePool")
def _global_average_pool(x: Array) -> Array:
    windows.spatial_rank("it", require_floats("it", x).shape)
    return x.mean(range(2, x.ndim), keepdims=True)


@op("GlobalMaxPool")
def _global_max_pool(x: Array) -> Array:
    windows.spatial_rank("it", x.shape)
    return x.max(range(2, x.ndim), keepdims=True)


@op("BatchNormalization", outputs=3)
def _batch_normalization(
    x: Array,
    scale: Array,
    b: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = OFF,
) -> Array | tuple[Array, ...]:
    if not training_mode:
        return normalise(x, scale, b, mean, variance, epsilon)[0]
    out, *measured = normalise(x, scale, b, None, None, epsilon)
    running = []
    for what, old, new in zip(("mean", "variance"), (mean, variance), measured, strict=True):
        wide = per_channel(what, x, require_floats("it", old))
        running.append(as_dtype(wide * momentum + new * (1 - momentum), old.dtype))
    return out, *running
