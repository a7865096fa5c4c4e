"""These tests give `Features` to models, to `compute` and to a search."""

import numpy as np
import pytest
from run_support import SCORER

from hotrows import Features, InvalidRequest, Lookup, Pool, Stack
from support import make, same_bits


@pytest.fixture
def tables(db):
    return make(db), make(db, [[10, 20], [30, 40]], "U")


# The server validates the ids of a large run later than their shapes.
@pytest.mark.parametrize("batch", [1, 3, 20_000])
def test_a_model_sees_the_same_input_as_from_a_stack(db, tables, batch):
    model, rng = db.load_model("m", SCORER), np.random.default_rng(0)
    ids, dense = rng.integers(0, 2, (3, batch)), np.ones((max(batch, 3), 2), np.float32)
    names = ["T", "U", "T"]
    stack = Stack([Lookup(*op) for op in zip(names, ids, strict=True)])
    expected = model.run({"dense": dense, "sparse": stack})
    for sparse in Features(names, ids), Features(names, ids.ravel(), np.ones_like(ids)):
        result = model.run({"dense": dense, "sparse": sparse})
        assert all(same_bits(result[name], expected[name]) for name in expected)
    ids[1, -1] = 2
    with pytest.raises(InvalidRequest, match="out of range") as caught:
        model.run({"dense": dense, "sparse": Features(names, ids)})
    assert (caught.value.table, caught.value.position) == ("U", 2 * batch - 1)


def test_compute_takes_features_beside_other_reads(db, tables):
    features = Features(["U", "T"], [0, 1, 3], [[2, 0], [0, 1]])
    stack = Stack([Pool("T", [[0, 1], []]), Lookup("T", [1, 2], padding_id=2)])
    total = db.compute("Sum", features, stack, Lookup("U", 0))
    assert total.tolist() == [[[54, 86], [13, 24]], [[10, 20], [17, 28]]]


def test_features_go_neither_in_a_stack_nor_in_a_search(db, tables):
    features = Features(["T", "U"], [[0], [1]])
    with pytest.raises(InvalidRequest, match="Stack takes Lookup and Pool ops, not Features"):
        db.compute("Identity", Stack([features]))
    with pytest.raises(InvalidRequest, match="a list of Features ops"):
        db.compute("Identity", [features])
    with pytest.raises(InvalidRequest, match="queries cannot be Features"):
        tables[0].search(features)
