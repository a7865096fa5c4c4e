"""These tests check a lookup's `padding_id`, which reads as zeros and gets no gradient."""

import numpy as np
import pytest

from hotrows import SGD, Adam, InvalidRequest, Lookup
from support import T, make, rows_of


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_reads_as_zeros_whether_or_not_it_has_a_row(db, dtype):
    table = make(db)
    stored = table.lookup([[1, 2], [2, 0]], padding_id=2, dtype=dtype)
    assert stored.rows.tolist() == [[[3, 4], [0, 0]], [[0, 0], [1, 2]]]
    assert stored.found.all()
    (absent,) = db.read([Lookup("T", [-1, 3], padding_id=-1, missing="error", dtype=dtype)])
    assert (absent.rows.tolist(), absent.found.tolist()) == ([[0, 0], [7, 8]], [False, True])
    assert table.lookup(2, padding_id=2).rows.tolist() == [0, 0]


@pytest.mark.floats
def test_padding_gets_no_gradient(db):
    table = make(db, optimizer=SGD(lr=1))
    db.write([Lookup("T", [[1, 2], [2, 1]], padding_id=2).backward(np.ones((2, 2, 2)))])
    db.write([Lookup("T", [-1, 0], padding_id=-1).backward([[9, 9], [1, 1]])])
    assert rows_of(table) == [[0, 1], [1, 2], *T[2:]]


@pytest.mark.floats
def test_momentum_does_not_move_the_padding_row(db):
    table = make(db, optimizer=Adam(lr=1))
    table.update([2], [[1, 1]])
    before = rows_of(table)
    db.write([Lookup("T", [2], padding_id=2).backward([[1, 1]])])
    assert rows_of(table) == before


@pytest.mark.only("dense")
def test_padding_excuses_no_other_id_and_has_the_type_of_the_keys(db):
    table = make(db)
    with pytest.raises(InvalidRequest, match="id 4 at position 1 is out of range"):
        table.lookup([-1, 4], padding_id=-1)
    with pytest.raises(InvalidRequest, match="padding id must be an integer"):
        table.lookup([0], padding_id="pad")
