"""These tests check creating arrays, taking views of them, and writing through the views."""

import pickle

import numpy as np
import pytest
from dense_support import BFLOAT16, DTYPES, assert_same, broadcastable, pair, some_shape

from hotrows import InvalidRequest, OutOfMemory, Unavailable
from hotrows_server import dense
from support import why_no_gpu


def some_key(rng, shape):
    key = []
    for extent in shape[: rng.integers(len(shape) + 1)]:
        if extent and rng.random() < 0.25:
            key.append(int(rng.integers(-extent, extent)))
        else:
            ends = [None if rng.random() < 0.4 else int(rng.integers(-9, extent + 3)) for _ in "ab"]
            key.append(slice(*ends, int(rng.choice([1, 1, 2, 3, -1, -2]))))
        if rng.random() < 0.1:
            key.append(None)
    return (*key, ...)


def some_reshape(rng, shape):
    extents = [factor for n in shape for factor in ([2, n // 2] if n and n % 2 == 0 else [n])]
    merged = [1]
    for extent in extents:
        merged += [merged.pop() * extent] if rng.random() < 0.5 else [extent]
    return tuple(merged)


def address(x):
    return x._view[0].address + x._view[1] * x.dtype.itemsize


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_chains_of_views_match_numpy(put, dtype):
    rng = np.random.default_rng(0)
    for _ in range(80):
        x, expected = pair(rng, put, some_shape(rng), dtype)
        for step in rng.integers(4, size=4):
            before = x
            if step == 0:
                x, expected = x[(key := some_key(rng, x.shape))], expected[key]
            elif step == 1:
                x, expected = x.permute(order := rng.permutation(x.ndim)), expected.transpose(order)
            elif step == 2:
                to = (2, *(3 if n == 1 else n for n in x.shape))
                x, expected = x.broadcast_to(to), np.broadcast_to(expected, to)
            else:
                x, expected = x.reshape(to := some_reshape(rng, x.shape)), expected.reshape(to)
            assert step == 3 or x._view[0] is before._view[0]
            assert_same(x, expected)


def test_reshape_is_a_view_whenever_numpys_is():
    rng = np.random.default_rng(1)
    outcomes = set()
    for _ in range(500):
        x, _ = pair(rng, lambda v: dense.array(v, device="cpu"), some_shape(rng, (1, 5)), "int32")
        if x.size:
            twin = np.lib.stride_tricks.as_strided(np.zeros(1, np.int32), x.shape, x.strides)
            to = some_reshape(rng, x.shape)
            try:
                twin.reshape(to, copy=False)
                view = True
            except ValueError:
                view = False
            assert (x.reshape(to)._view[0] is x._view[0]) == view
            outcomes.add(view)
    assert outcomes == {True, False}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_assignment_changes_only_the_slice(put, dtype):
    rng = np.random.default_rng(2)
    for _ in range(60):
        x, expected = pair(rng, put, some_shape(rng), dtype)
        key = some_key(rng, x.shape)
        if rng.random() < 0.3:
            x[key].fill(1)
            expected[key] = 1
        else:
            x[key], expected[key] = pair(rng, put, broadcastable(rng, expected[key].shape), dtype)
        assert_same(x, expected)


def test_overlapping_writes_read_the_old_values(put):
    values = np.arange(300 * 300, dtype=np.float32).reshape(300, 300)
    x = put(values)
    for each in (x, values):
        each[1:] = each[:-1]
        each[...] = each.T
        each += each[::-1]
        each[:, :5] *= 2
    assert_same(x, values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_transposes_of_full_and_partial_tiles(put, dtype):
    rng = np.random.default_rng(3)
    for shape, order in [
        ((128, 192), (1, 0)),
        ((131, 67), (1, 0)),
        ((132, 68), (1, 0)),
        ((3, 20, 2, 72), (2, 3, 0, 1)),
        ((2, 17, 9, 7), (0, 2, 3, 1)),
    ]:
        values = rng.integers(0, 100 if dtype.kind != "b" else 2, shape).astype(dtype)
        x = put(values)
        assert_same(x.permute(order).compact(), values.transpose(order))
        assert_same(x[..., 1:].permute(order).compact(), values[..., 1:].transpose(order))


def test_buffers_are_owned_aligned_and_reused(put):
    values = np.ones(5, np.float32)
    x = put(values)
    values[0] = 2
    x.numpy()[1] = 2
    put(x)[2] = 2
    assert x.tolist() == [1] * 5 and x.compact() is x and x.to(x.device) is x
    assert {address(put(np.ones(n, bool))) % 256 for n in (0, 1, 257, 5000, 3 << 20)} == {0}
    seen = {address(put(np.ones(70_000, bool))) for _ in range(50)}
    assert len(seen) < 5


def test_dtypes_of_data(put):
    given = [[1.5], [1], [True], np.ones(1), np.ones(1, np.uint8), np.ones(1, np.uint32), []]
    names = ["float32", "int64", "bool", "float32", "int32", "int64", "float32"]
    assert [put(each).dtype.name for each in given] == names
    assert put([1, 2], "bfloat16").dtype == BFLOAT16
    assert put([2**53 + 1]).item() == 2**53 + 1
    assert put([16_777_217.0], "int64").item() == 16_777_217
    assert put(np.ones((2, 3), ">f4")).tolist() == [[1] * 3] * 2
    assert put(3.0).shape == ()


def test_moving_between_devices(put):
    x = put([[1.0, 2], [3, 4]]).T
    for device in ("numpy", "cpu", x.device):
        moved = x.to(device)
        assert (moved.device, moved.tolist()) == (device, [[1, 3], [2, 4]])
        assert ((moved + x).device, (x @ moved).device) == (device, x.device)
    copy = pickle.loads(pickle.dumps(x))
    assert (copy.device, copy.tolist()) == (x.device, x.tolist())
    assert [row.tolist() for row in x] == x.tolist()
    assert repr(x[0]) == f"array([1., 3.], dtype=float32, device={x.device!r})"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x[2], "index 2 is out of range for axis 0 of 2"),
        (lambda x: x[0, 0, 0], "3 indices are too many"),
        (lambda x: x[::0], "step other than 0"),
        (lambda x: x[1.0], "must be an integer"),
        (lambda x: x[x > 0], "for a mask, use dense.where"),
        (lambda x: x[[0, -3]], "index -3 at position 1 is out of range for 2 rows"),
        (lambda x: x.reshape(4, -1), r"shape \(2, 3\) cannot be reshaped to \(4, -1\)"),
        (lambda x: x.reshape(-2, -3), "cannot be reshaped"),
        (lambda x: x.reshape((1,) * 16 + (6,)), "17 axes are over the limit of 16"),
        (lambda x: x.permute(0, 0), "name an axis twice"),
        (lambda x: x.permute(0), "are not all those"),
        (lambda x: x.broadcast_to(2, 4), "does not broadcast"),
        (lambda x: x.broadcast_to(2**40, 2**40, 2, 3), "over the limit of 2.56 values"),
        (lambda x: x[:1].broadcast_to(2, 3).fill(0), "a broadcast array"),
        (lambda x: x.__setitem__(0, [1, 2]), "does not broadcast"),
        (lambda x: x.__setitem__(0, x[0].astype("float16")), "float32 and float16"),
        (lambda x: x.astype("float64"), "dtype must be 'float32', "),
        (lambda x: x.to("tpu"), "device must be auto, numpy, cpu, cuda or cuda:N"),
        (lambda x: bool(x), "no single number"),
        (lambda x: dense.array([[1], [2, 3]]), "do not form an array"),
        (lambda x: dense.array(["a"]), "must be real numbers or booleans"),
        (lambda x: dense.array([2**63]), "must fit in int64"),
        (lambda x: dense.array([2**31], "int32"), "2147483648 does not fit in int32"),
    ],
)
def test_bad_arguments_give_clear_errors_and_change_nothing(put, wrong, message):
    x = put(np.ones((2, 3)))
    with pytest.raises(InvalidRequest, match=message):
        wrong(x)
    assert x.tolist() == [[1] * 3] * 2


def test_an_array_too_large_for_the_device(put, backend):
    with pytest.raises(OutOfMemory, match="no room for an array of"):
        dense.zeros(2**42, device=backend)
    assert put([1.0]).item() == 1


def test_a_missing_gpu_is_an_error():
    device = "cuda" if why_no_gpu() else "cuda:999"
    with pytest.raises(Unavailable, match="cannot use cuda"):
        dense.array([1], device=device)


@pytest.mark.slow
def test_past_two_billion_values(gpu):
    x = dense.zeros((65_537, 32_772), "bool", device=gpu)
    x[-1, -3:] = True
    assert x.sum().item() == 3 and x.T.compact()[-3:, -1].tolist() == [True] * 3
    assert (~x)[-1].sum().item() == 32_769 and x.sum(1)[-2:].tolist() == [0, 3]
    assert x[[-1]].sum().item() == 3 and x[:, 1:].copy().sum(0)[-4:].tolist() == [0, 1, 1, 1]
