"""These tests check pooled reads: their bags, modes, weights and errors."""

import numpy as np
import pytest

from hotrows import InvalidRequest, Pool
from support import T, make, rows_of


@pytest.mark.parametrize(("mode", "middle"), [("mean", [4, 5]), ("sum", [8, 10]), ("max", [7, 8])])
def test_empty_bags_are_zeros(db, mode, middle):
    table = make(db)
    for bags in (
        {"ids": [0, 3], "offsets": [0, 0, 2, 2]},
        {"ids": [0, 3], "lengths": [0, 2, 0]},
        {"ids": [[], [0, 3], []]},
        {"ids": [np.int64([]), np.int32([0, 3]), ()]},
        {"ids": np.array([[], [0, 3], []], object)},
        {"ids": np.array([[-1, -1], [0, 3], [-1, -1]]), "padding_id": -1},
        {"ids": [[9], [0, 9, 3], [1]], "missing": "skip", "padding_id": 1},
    ):
        assert table.pool(**bags, mode=mode).rows.tolist() == [[0, 0], middle, [0, 0]]


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        ({"offsets": [0, 3, 1, 3]}, "offsets decrease at position 2"),
        ({"offsets": [0, 2]}, "last offset is 2, not 3"),
        ({"offsets": [1, 3]}, "first offset is 1, not 0"),
        ({"offsets": []}, "no offsets"),
        ({"offsets": [0, 2**32 + 3]}, "last offset is 4294967299, not 3"),
        ({"lengths": [1, 1]}, "lengths add up to 2, but there are 3 ids"),
        ({"lengths": [4, -1]}, "length -1 at position 1"),
        ({"lengths": [2**63 - 1, 2**63 - 1, 5]}, "lengths add up to"),
        ({"lengths": [[3]]}, "lengths must be flat"),
        ({"lengths": 3, "offsets": [0, 3]}, "not both"),
        ({"lengths": [1.5, 1.5]}, "lengths must be integers"),
        ({}, "give lengths or offsets"),
        ({"lengths": [3], "weights": [1, 2]}, "one weight for each id"),
        ({"lengths": [3], "weights": [1, 2, 3], "mode": "mean"}, "weights need mode 'sum'"),
        ({"lengths": [3], "mode": "avg"}, "mode must be one of"),
        ({"lengths": [3], "missing": "zero"}, "missing must be one of"),
        ({"lengths": [3], "padding_id": 0.0}, "padding_id must be an integer"),
    ],
    ids=str,
)
@pytest.mark.floats
def test_bad_bags_are_named(db, bags, message):
    table = make(db)
    with pytest.raises(InvalidRequest, match=message):
        table.pool([0, 1, 2], **bags)
    count = len(bags["offsets"][1:]) if "offsets" in bags else np.size(bags.get("lengths"))
    with pytest.raises(InvalidRequest, match=message):
        db.write([Pool("T", [0, 1, 2], **bags).backward(np.ones((count, 2)))])
    assert rows_of(table) == T


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("dim", "last"), [(1, 3), (3, 7), (1027, 2055)])
@pytest.mark.floats
def test_pools_work_with_any_dim(db, dim, last, dtype):
    table = make(db, np.add.outer(np.arange(4), np.arange(dim)), dtype=dtype)
    (row,) = table.pool([[1, 2]]).rows
    assert row.tolist() == [2 * c + 3 for c in range(dim)]
    assert row[-1] == last


def test_no_bags_and_no_ids(db):
    table = make(db)
    assert table.pool([]).rows.shape == (0, 2)
    assert table.pool([], offsets=[0]).rows.shape == (0, 2)
    assert table.pool(np.zeros((3, 0), int), mode="max").rows.tolist() == [[0, 0]] * 3


def test_weights_follow_their_bags(db):
    table = make(db)
    assert table.pool([[0], [1, 2]], weights=[[2], [1, -1]]).rows.tolist() == [[2, 4], [-2, -2]]
    with pytest.raises(InvalidRequest, match="same bags"):
        table.pool([[0], [1, 2]], weights=[[2, 1], [-1]])


def test_a_bag_that_is_missing_is_named(db):
    with pytest.raises(InvalidRequest, match="a list for each bag, but position 1 is None"):
        make(db).pool([[0], None])


def test_found_has_an_entry_for_each_id(db):
    result = make(db).pool([0, 7, 1], lengths=[2, 1], missing="skip", mode="mean")
    assert result.found.tolist() == [True, False, True]
    assert result.rows.tolist() == [[1, 2], [3, 4]]


def test_max_of_negative_rows(db):
    assert make(db, -np.float32(T)).pool([[1, 2]], mode="max").rows.tolist() == [[-3, -4]]


def test_16_bit_rows_are_summed_in_float32(db):
    table = make(db, [[1.0] * 8], dtype="float16")
    assert table.pool(np.zeros((1, 70_001), int)).rows.tolist() == [[70_001] * 8]


def test_max_has_no_backward(db):
    make(db)
    with pytest.raises(InvalidRequest, match="'max' has no backward"):
        db.write([Pool("T", [[0]], mode="max").backward([[1, 1]])])
