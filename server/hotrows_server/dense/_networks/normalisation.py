"""This module implements batch normalisation, by cuDNN or else by elementwise ops."""

import math
from typing import Any

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32
from hotrows._common.scalars import number
from hotrows_server.dense._array import Array
from hotrows_server.dense._operands import as_dtype, require_floats


def per_channel(what: str, x: Array, values: Any) -> Array:
    """Validate a per-channel parameter. Models of any dtype keep these in float32, as this does."""
    given = x._colocate(values)
    if given.shape != x.shape[1:2]:
        raise InvalidRequest(f"the {what} must have shape {x.shape[1:2]}, not {given.shape}")
    return as_dtype(given, FLOAT32).compact()


def normalise(
    x: Array, scale: Any, bias: Any, mean: Any, variance: Any, eps: float
) -> tuple[Array, Array, Array]:
    """Return the result, with the mean and the biased variance that were used."""
    if require_floats("batch normalisation", x).ndim < 2:
        raise InvalidRequest(f"batch normalisation takes [batch, channels, ...], not {x.shape}")
    if (mean is None) != (variance is None):
        raise InvalidRequest("give both the mean and the variance, or neither, for the batch's own")
    eps, batch_stats = number("epsilon", eps), mean is None
    scale, bias = per_channel("scale", x, scale), per_channel("bias", x, bias)
    if batch_stats:
        mean, variance = (scale._empty(scale.shape, FLOAT32) for _ in range(2))
        mean.fill(0)
        variance.fill(0)
    else:
        mean, variance = per_channel("mean", x, mean), per_channel("variance", x, variance)
    flat = x.compact().reshape(*x.shape[:2], math.prod(x.shape[2:]))
    count = flat.shape[0] * flat.shape[2]
    if x.size and count > 1:
        out = x._empty(flat.shape, x.dtype)
        views = [each._view for each in (out, flat, scale, bias, mean, variance)]
        if x._backend.kernels.normalise(views, eps, batch_stats):
            biased = variance * ((count - 1) / count) if batch_stats else variance
            return out.reshape(x.shape), mean, biased
        del out, views

    out = flat.astype(FLOAT32)
    if batch_stats:
        mean = out.mean((0, 2))
    out -= mean[:, None]
    if batch_stats:
        variance = (out * out).mean((0, 2))
    out *= (scale / (variance + eps).sqrt())[:, None]
    out += bias[:, None]
    return as_dtype(out, x.dtype).reshape(x.shape), mean, variance


def batch_norm(
    x: Array, scale: Any, bias: Any, mean: Any = None, variance: Any = None, *, eps: float = 1e-5
) -> Array:
    """Normalise [batch, channels, ...] by the given statistics, or else by the batch's own."""
    return normalise(x, scale, bias, mean, variance, eps)[0]
