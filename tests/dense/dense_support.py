"""This module makes seeded arrays with awkward shapes and strides, each with a NumPy copy."""

import functools

import ml_dtypes
import numpy as np

from hotrows_server.dense._backends import open_backend

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float32"), np.dtype("float16"), BFLOAT16]
INTEGERS = [np.dtype("int32"), np.dtype("int64")]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
# The extents are empty, odd, whole 16-byte vectors, or larger than a tile.
EXTENTS = [0, 1, 1, 2, 3, 5, 7, 8, 8, 16, 24, 33, 64, 70]


@functools.cache
def bare_gpu():
    return open_backend(0, libraries=())


def some_shape(rng, ranks=(0, 5), most=20_000):
    while True:
        shape = tuple(rng.choice(EXTENTS, rng.integers(*ranks)).tolist())
        if np.prod([max(extent, 1) for extent in shape]) <= most:
            return shape


def some_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "bi":
        return np.asarray(rng.integers(*((0, 2) if dtype.kind == "b" else (-9, 10)), shape), dtype)
    return np.asarray(rng.standard_normal(shape), np.float32).astype(dtype)


def strided(rng, put, values):
    """Return an array of these values: compact, or permuted, offset, spaced out and reversed."""
    if rng.random() < 0.3:
        return put(values)
    order = rng.permutation(values.ndim) if rng.random() < 0.5 else np.arange(values.ndim)
    inner = values.transpose(order)
    shape, key = [], []
    for extent in inner.shape:
        step, margin = int(rng.choice([1, 1, 1, 1, 2, -1])), int(rng.choice([0, 0, 0, 1, 8]))
        shape.append(extent * abs(step) + margin)
        key.append(
            slice(margin, None, step) if step > 0 else slice(extent - 1, None if extent else -1, -1)
        )
    # The gaps hold a conspicuous value, so that a kernel that reads them gives a wrong result.
    base = np.full(shape, np.nan if values.dtype in FLOATS else 1, values.dtype)
    base[tuple(key)] = inner
    return put(base)[tuple(key)].permute(np.argsort(order))


def pair(rng, put, shape, dtype):
    values = some_values(rng, shape, dtype)
    return strided(rng, put, values), values


def broadcastable(rng, shape):
    kept = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else shape
    return tuple(1 if rng.random() < 0.2 else extent for extent in kept)


def wide(values):
    return values.astype(np.float64) if values.dtype in FLOATS else values


def assert_same(ours, expected):
    expected, got = np.asarray(expected), np.asarray(ours)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(wide(got), wide(expected))


def assert_near(ours, exact, dtype, ulps=1, atol=0.0):
    """`exact` is in float64, and `ulps` is in units of the last place of the dtype."""
    got, exact, info = np.asarray(ours), np.asarray(exact), ml_dtypes.finfo(dtype)
    assert (got.shape, got.dtype) == (exact.shape, dtype)
    with np.errstate(over="ignore"):
        rounded = wide(exact.astype(dtype))
    exact = np.where(np.isinf(rounded), rounded, exact)
    least = ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(wide(got), exact, rtol=ulps * float(info.eps), atol=atol + least)


def calls(x, kernel):
    return x._backend.kernels.calls().get(kernel, 0)
