"""These tests compare ScatterND with a Python loop."""

import numpy as np
import pytest

from hotrows import InvalidRequest
from hotrows_server.dense._onnx import OPS

REDUCTIONS = {
    "none": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_updates_apply_in_order_however_often_an_index_repeats(put, reduction, dtype):
    rng = np.random.default_rng(0)
    for depth, batch in [(1, (11,)), (2, (3, 7)), (3, (40,)), (2, ()), (1, (0,)), (0, (2,))]:
        x = rng.integers(-3, 4, (4, 2, 3)).astype(dtype)
        indices = rng.integers(-2, 2, (*batch, depth))
        updates = rng.choice([-2, -1, 1, 2], (*batch, *x.T.shape[depth:])).astype(dtype)
        expected, given = x.T.copy(), put(x)
        for at in np.ndindex(batch):
            target = tuple(indices[at])
            expected[target] = REDUCTIONS[reduction](expected[target], updates[at])
        (ours,) = OPS["ScatterND"].run([given.T, indices, put(updates)], {"reduction": reduction})
        np.testing.assert_array_equal(ours.numpy(), expected, strict=True)
        assert given.tolist() == x.tolist()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_mean_of_integers_is_rounded_down_and_does_not_wrap(put, dtype):
    top = int(np.iinfo(dtype).max)
    x, updates = put([top, -1, 5, -top], dtype), put([0, top, top - 1, -top], dtype)
    inputs = [x, np.array([[1], [0], [0], [3]]), updates]
    assert OPS["ScatterND"].run(inputs, {"reduction": "mean"})[0].tolist() == [top - 1, -1, 5, -top]


@pytest.mark.parametrize(
    ("indices", "updates", "attributes", "message"),
    [
        ([[3]], [1.0], {}, "index 3 at position 0 is out of range for 3 rows"),
        ([[0, 0]], [1.0], {}, r"indices of shape \(1, 2\) do not suit shape \(3,\)"),
        (0, 1.0, {}, r"indices of shape \(\) do not suit"),
        ([[0]], [1.0, 2.0], {}, r"the updates must have shape \(1,\), not \(2,\)"),
        ([[0]], [1], {}, "operands must share a dtype"),
        ([[0.0]], [1.0], {}, "input 1 must be integers"),
        (
            [[0]],
            [1.0],
            {"reduction": "or"},
            "must be one of none, add, .*, not 'or'",
        ),
    ],
)
def test_bad_arguments_give_clear_errors(local, indices, updates, attributes, message):
    with pytest.raises(InvalidRequest, match=message):
        local.compute("ScatterND", [1.0, 2.0, 3.0], indices, updates, **attributes)


def test_a_reduction_tells_apart_rows_whose_low_16_bits_are_equal(local):
    rng = np.random.default_rng(0)
    targets = rng.integers(3, size=500) * 2**16 + rng.integers(4, size=500)
    rows, updates = np.zeros(3 * 2**16, np.int64), rng.integers(99, size=500)
    result = local.compute("ScatterND", rows, targets[:, None], updates, reduction="add")
    np.add.at(rows, targets, updates)
    np.testing.assert_array_equal(result, rows)
