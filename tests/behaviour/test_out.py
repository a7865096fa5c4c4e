"""These tests check reads that write their rows into the caller's arrays with `out=`."""

import ml_dtypes
import numpy as np
import pytest

from hotrows import InvalidRequest, Lookup, Pool
from support import T, make, rows_of

pytestmark = pytest.mark.floats


def blank(*shape, dtype=np.float32):
    return np.full(shape, -1, dtype)


def test_rows_go_into_out(db):
    table, batch = make(db), blank(3, 2, 2)
    result = table.lookup([3, 0], out=(part := batch[1]))
    assert result.rows is part and result.found.all()
    assert batch.tolist() == [[[-1, -1]] * 2, [T[3], T[0]], [[-1, -1]] * 2]
    assert table.lookup(2, out=blank(2)).rows.tolist() == T[2]
    assert table.lookup([], out=blank(0, 2)).rows.shape == (0, 2)
    for bags in ({"lengths": [2, 0, 1]}, {"offsets": [0, 2, 2, 3]}):
        table.pool([0, 1, 2], out=(out := blank(3, 2)), **bags)
        assert out.tolist() == [[4, 6], [0, 0], [5, 6]]


def test_one_read_mixes_ops_with_and_without_out(db):
    make(db)
    half, pooled = blank(2, 2, dtype=ml_dtypes.bfloat16), blank(1, 2)
    ops = [
        Lookup("T", [9, 1], missing="skip", dtype="bfloat16", out=half),
        Lookup("T", [0]),
        Pool("T", [[0, 3]], mode="mean", out=pooled),
    ]
    first, second, _ = db.read(ops)
    assert (half.astype(int).tolist(), first.found.tolist()) == ([[0, 0], [3, 4]], [False, True])
    assert (second.rows.tolist(), pooled.tolist()) == ([[1, 2]], [[4, 5]])
    db.write([ops[2].backward([[2, 2]], lr=1)])
    assert rows_of(db.table("T"))[0] == [0, 1] and pooled.tolist() == [[4, 5]]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (blank(2, 3), r"out has shape \(2, 3\), but the rows have shape \(2, 2\)"),
        (blank(4), r"out has shape \(4,\)"),
        (blank(2, 2, dtype=np.float64), "out has dtype float64, but the rows are read as float32"),
        (blank(2, 2, dtype=">f4"), "out has dtype >f4"),
        (blank(2, 4)[:, ::2], "contiguous"),
        (np.frombuffer(bytes(16), np.float32).reshape(2, 2), "writable"),
        ([[0, 0], [0, 0]], "out must be a NumPy array, not list"),
    ],
    ids=range(7),
)
def test_a_wrong_out_is_rejected_and_none_is_written(db, out, message):
    table, good = make(db), blank(2)
    with pytest.raises(InvalidRequest, match=message):
        db.read([Lookup("T", 0, out=good), Lookup("T", [0, 1], out=out)])
    assert good.tolist() == [-1, -1] and table[1].tolist() == [3, 4]
