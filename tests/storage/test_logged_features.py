"""These tests replay the backward passes of `Features` and of padded lookups from the log."""

import numpy as np
import pytest
from storage_support import copy_of, differences, dump

import hotrows_server
from hotrows import Adam, Features, Lookup


@pytest.mark.parametrize("gone", [None, "a", "b"])
def test_a_replay_gives_the_same_bits_and_skips_replaced_tables(data, device, gone):
    grads = np.random.default_rng(0).normal(size=(2, 4, 3))
    names = ["a", "b", "c", "b"]
    bags = Features(names, [0, 1, 2, 3, 4, 0, 1], [[2, 0], [1, 1], [0, 2], [1, 0]], mode="mean")
    ops = [
        bags.backward(grads),
        Features(names, [[0, 1], [2, 3], [4, 0], [1, 2]], padding_id=2).backward(grads),
        Lookup("c", [5, 6], padding_id=6).backward(grads[:, 0]),
    ]
    with hotrows_server.open(data, device=device) as db:
        for name, num_rows in ("a", 5), ("b", None), ("c", None):
            db.create_table(name, dim=3, num_rows=num_rows, optimizer=Adam(lr=0.1))
        version = db.write(ops, write_id="first")
        if gone:
            db.drop_table(gone)
            db.create_table(gone, dim=7)
        killed, expected = copy_of(data), dump(db)
    with hotrows_server.open(killed, device=device) as db:
        if not gone:
            assert db.write(ops, write_id="first") == version
        assert not differences(dump(db), expected)
        assert db.table("c").to_numpy()[0].tolist() == [0, 4, 5]
