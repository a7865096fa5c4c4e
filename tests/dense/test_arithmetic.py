"""These tests compare elementwise ops, reductions and gathers with NumPy."""

import math
import operator

import numpy as np
import pytest
from dense_support import (
    DTYPES,
    FLOATS,
    INTEGERS,
    assert_near,
    assert_same,
    broadcastable,
    pair,
    some_shape,
    wide,
)

from hotrows import InvalidRequest
from hotrows_server import dense
from hotrows_server.dense._onnx import OPS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "__neg__": np.negative,
    "__abs__": np.abs,
}
ARITHMETIC = [operator.add, operator.sub, operator.mul]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 1e-38, 1, -1, 88.7, 89, -103, 3e38]


def operands(rng, put, dtype):
    """Return two arrays that broadcast, or an array and a number in either order."""
    shape = some_shape(rng)
    both = [pair(rng, put, broadcastable(rng, shape), dtype) for _ in range(2)]
    if rng.random() < 0.3:
        number = True if dtype.kind == "b" else 3 if dtype.kind == "i" else -1.5
        both[rng.integers(2)] = number, np.asarray(number, dtype)
    return zip(*both, strict=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unary_functions_match_numpy(put, dtype):
    rng = np.random.default_rng(0)
    for name, exact in list(UNARY.items()) * 8:
        x, values = pair(rng, put, some_shape(rng), dtype)
        assert_near(getattr(x, name)(), exact(wide(values)), dtype, 3 if dtype == "float32" else 1)


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_accurate_over_all_of_float32(put, name):
    bits = np.random.default_rng(1).integers(2**32, size=100_000, dtype=np.uint32)
    values = np.concatenate([bits.view(np.float32), np.linspace(-20, 20, 50_001), SPECIAL])
    values = values.astype(np.float32)
    # A subnormal sigmoid becomes 0, because its denominator overflows.
    atol = 3e-39 if name == "sigmoid" else 0
    assert_near(getattr(put(values), name)(), UNARY[name](wide(values)), np.float32, 3, atol)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_arithmetic_is_exactly_rounded(put, dtype):
    rng = np.random.default_rng(2)
    for function in (ARITHMETIC + [operator.truediv] * (dtype in FLOATS)) * 25:
        ours, theirs = operands(rng, put, dtype)
        assert_same(function(*ours), function(*theirs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_comparisons_min_max_and_where_match_numpy(put, dtype):
    rng = np.random.default_rng(3)
    for function in COMPARISONS * 10:
        (a, b), theirs = operands(rng, put, dtype)
        mask, expected = function(a, b), function(*theirs)
        assert_same(mask, expected)
        assert_same(dense.where(mask, a, b), np.where(expected, *theirs))
        a, b = (a, b) if isinstance(a, dense.Array) else (b, a)
        assert_same(a.maximum(b), np.maximum(*theirs))
        assert_same(a.minimum(b), np.minimum(*theirs))


def test_logical_ops_match_numpy(put):
    rng = np.random.default_rng(4)
    for function in [operator.and_, operator.or_, operator.xor] * 10:
        ours, theirs = operands(rng, put, np.dtype(bool))
        assert_same(~function(*ours), ~function(*theirs))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_powers_match_numpy(put, dtype):
    rng = np.random.default_rng(5)
    for _ in range(30):
        ours, theirs = operands(rng, put, dtype)
        assert_near(operator.pow(*ours), np.power(*map(wide, theirs)), dtype, 4)
    x, values = pair(rng, put, (33, 5), dtype)
    for exponent in (2, 0.5, 3, -1, 0):
        assert_near(x**exponent, wide(values) ** exponent, dtype, 4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_propagate(put, dtype):
    values = np.array(SPECIAL, np.float32).astype(dtype)
    x, column = put(values), values[:, None]
    for function in [*ARITHMETIC, operator.truediv, *COMPARISONS]:
        assert_same(function(x[:, None], x), function(column, values))
    assert_same(x[:, None].maximum(x), np.maximum(column, values))
    assert math.isnan(x.max()) and math.isnan(x.min()) and x[:3].max().item() == math.inf


def test_integer_ops_match_numpy(put):
    x = put([7, -7, 2**31 - 1], "int32")
    assert (x + 1).tolist() == [8, -6, -(2**31)]
    assert (abs(x).tolist(), (-x).tolist()[0], x.relu().tolist()[1]) == ([7, 7, 2**31 - 1], -7, 0)
    assert_same(x[:2] / 2, np.float32([3.5, -3.5]))
    assert_same(x[:2] * 0.5, np.float32([3.5, -3.5]))
    assert (x[:2] ** 3).tolist() == [343, -343]
    assert (put([2, 1, -1]) ** -3).tolist() == [0, 1, -1]
    assert (x == 2.0**31 - 1).tolist() == [False, False, True]
    assert x.sum().item() == 2**31 - 1 and (x.sum().dtype, x.mean().dtype) == ("int64", "float32")


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_compared_with_floats_exactly(put, dtype):
    values = np.array([-3, -2, 0, 1_700_000_000, 1_700_000_001], dtype)
    for number in (1_700_000_000.5, 1_700_000_001.0, -2.5, 3e10, 1e30, math.nan, -math.inf):
        for function in COMPARISONS:
            assert_same(function(put(values), number), function(values, number))


def test_numbers_that_float16_cannot_hold(put):
    x = put([1000, 0], "float16")
    assert_same(x / 1e5, np.float16([0.01, 0]))
    assert_same(x / 2**20 * 2**17, np.float16([125, 0]))
    x *= 1e-7
    assert_same(x, np.float16([1e-4, 0]))
    assert (x < 1e-9).tolist() == [False, True]


def test_every_operator_in_place_writes_through_a_view(put):
    def changed(x, mask):
        view, flags = x[1:], mask[0]
        view **= 2
        view @= np.float32([[0, 1], [1, 0]])
        view /= 2
        view -= 1
        flags |= [True, False]
        flags &= [True, True]
        flags ^= [False, True]
        return x.tolist(), mask.tolist()

    values, mask = np.float32([[1, 2], [3, 4]]), np.zeros((2, 2), bool)
    assert changed(put(values), put(mask)) == changed(values, mask)


def test_casts_match_numpy(put):
    rng = np.random.default_rng(6)
    for source in DTYPES:
        for target in DTYPES:
            for shape in (some_shape(rng), (40, 16), (1001,)):
                x, values = pair(rng, put, shape, source)
                assert_same(x.astype(target), values.astype(target))
    edges = put([2.0**31 - 128, -2.9, -(2.0**31)])
    assert edges.astype("int32").tolist() == [2**31 - 128, -2, -(2**31)]
    assert put([2.0**31, -(2.0**63)]).astype("int64").tolist() == [2**31, -(2**63)]
    bits = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    values = np.concatenate([bits, np.float32([65519.9, 65520, 2.0**-25, 3e-8, *SPECIAL])])
    for dtype in FLOATS[1:]:
        assert_same(put(values).astype(dtype), values.astype(dtype))
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        assert_same(put(every).astype("float32"), every.astype(np.float32))


def check_reductions(x, values, axes, keepdims):
    dtype, options = values.dtype, {"axis": axes, "keepdims": keepdims}
    count = math.prod(values.shape if axes is None else [values.shape[a] for a in axes])
    if dtype in FLOATS:
        slack = 1e-6 * math.sqrt(count)
        assert_near(x.sum(**options), wide(values).sum(**options), dtype, 2, 4 * slack)
        assert_near(x.mean(**options), wide(values).mean(**options), dtype, 2, 1e-6)
    else:
        assert_same(x.sum(**options), values.sum(**options))
    if count:
        assert_same(x.max(**options), values.max(**options))
        assert_same(x.min(**options), values.min(**options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_match_numpy(put, dtype):
    rng = np.random.default_rng(7)
    for _ in range(80):
        x, values = pair(rng, put, some_shape(rng), dtype)
        axes = tuple(a - x.ndim * int(rng.integers(2)) for a in range(x.ndim) if rng.random() < 0.5)
        check_reductions(x, values, None if rng.random() < 0.2 else axes, rng.random() < 0.5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_reductions_split_across_many_blocks(put, dtype):
    rng = np.random.default_rng(8)
    for shape in [(100_003,), (2, 50_000), (50_000, 3), (3000, 40), (40, 8, 520), (1030, 131)]:
        x, values = pair(rng, put, shape, dtype)
        for axes in [None, (0,), (-1,), *[(0, 2), (1,)] * (len(shape) == 3)]:
            check_reductions(x, values, axes, False)


def test_sums_do_not_stall_or_overflow(put):
    ones = put(np.ones(1, np.float16)).broadcast_to(100_000)
    assert (ones.mean().item(), ones.sum().item(), ones[:4000].sum().item()) == (1, math.inf, 4000)
    assert put([0.1]).broadcast_to(3_000_000).sum().item() == pytest.approx(300_000, rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_take_matches_numpy(put, dtype):
    rng = np.random.default_rng(9)
    for _ in range(40):
        x, values = pair(rng, put, some_shape(rng, (1, 4), 3000), dtype)
        axis = int(rng.integers(x.ndim))
        rows = x.shape[axis]
        low = -rows * int(rng.integers(2))
        indices = rng.integers(low, rows, some_shape(rng, (0, 3), 50)) if rows else np.int64([])
        given = put(indices, "int32") if rng.random() < 0.5 else indices
        assert_same(x.take(given, axis), values.take(indices, axis))
    assert put([[1, 2], [3, 4]])[[1, 1, 0]].tolist() == [[3, 4], [3, 4], [1, 2]]


def test_lists_and_numpy_arrays_are_operands(put):
    x = put([1, 2], "float16")
    assert_same(np.array([1.0, 2]) - x * [2, 3] + np.float32(1), np.float16([0, -3]))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x + x.astype("float16"), "share a dtype, not float32 and float16"),
        (lambda x: x * (x > 0), "select by a mask with where"),
        (lambda x: x + x.T, r"shapes \(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: x + "a", "must be real numbers or booleans"),
        (lambda x: (x > 0) + (x > 0), "add takes numbers, not bool"),
        (lambda x: x & x, "logical ops take bool, not float32"),
        (lambda x: x.astype("int32").exp(), "exp takes floats, not int32"),
        (lambda x: x.astype("int32") + 2**31, "2147483648 does not fit in int32"),
        (lambda x: x.astype("int32").fill(0.5), "0.5 does not fit in int32"),
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: x[:0].max(0), "has no values to take the max of"),
        (lambda x: x.take(x.astype("int64") + 5, 1), "index 6 at position 0 is out of range"),
        (lambda x: dense.where(x, 1, 2), "the mask must be a dense array of bool"),
    ],
)
def test_bad_arguments_give_clear_errors(put, wrong, message):
    with pytest.raises(InvalidRequest, match=message):
        wrong(put(np.ones((2, 3))))


def test_threads_share_a_device(put, threads):
    def work(seed):
        x = put(np.full((64, 64), float(seed)))
        for _ in range(40):
            x = (x @ put(np.eye(64))).T + 1
        return x.mean().item()

    assert list(threads.map(work, range(8))) == [seed + 40 for seed in range(8)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("name", "exact"), [("Sin", np.sin), ("Cos", np.cos)])
def test_sines_and_cosines_of_angles_of_any_size(put, name, exact, dtype):
    bits = np.random.default_rng(1).integers(2**32, size=20_000, dtype=np.uint32)
    near_zeros = np.arange(5000) * (np.pi / 2)
    values = np.concatenate([bits.view(np.float32), near_zeros, SPECIAL]).astype(np.float32)
    values = values.astype(dtype)
    (ours,) = OPS[name].run([put(values)], {})
    assert_near(ours, exact(wide(values)), dtype, 3 if dtype == "float32" else 1)
