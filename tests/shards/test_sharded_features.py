"""These tests check `Features` on shards when a client's idea of a table is out of date."""

import numpy as np
import pytest

import hotrows
from hotrows import SGD, Conflict, Features, InvalidRequest, Lookup
from support import make, rows_of


def test_any_table_of_the_op_may_have_been_replaced(shards, split):
    make(split, optimizer=SGD(lr=1)), make(split, name="U")
    op = Features(["T", "U"], [[0], [1]])
    assert split.read([op])[0].rows.tolist() == [[[1, 2], [3, 4]]]
    with hotrows.connect(shards.address, timeout=60) as other:
        other.drop_table("U")
        keyed = other.create_table("U", dim=2, optimizer=SGD(lr=1))
        split.write([op.backward([[[1, 1], [2, 2]]])], write_id=str(np.random.random()))
        assert (rows_of(other.table("T"))[0], rows_of(keyed)) == ([0, 1], [[-2, -2]])
        other.load("U", np.ones((2, 3), np.float32), replace=True, num_rows=2)
    with pytest.raises(InvalidRequest, match="its dim is 3"):
        split.read([op])


def test_a_reused_write_id_names_the_op_whose_table_was_replaced(split):
    make(split), make(split, name="U")
    ops = [
        Features(["T", "T"], [[0], [1]]).backward(np.ones((1, 2, 2))),
        Lookup("U", [0]).backward([[1, 1]]),
    ]
    write_id = str(np.random.random())
    split.write(ops, write_id=write_id)
    split.load("U", np.ones((4, 2), np.float32), replace=True)
    with pytest.raises(Conflict) as caught:
        split.write(ops, write_id=write_id)
    assert (caught.value.op, caught.value.table) == (1, "U")
