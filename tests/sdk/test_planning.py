"""These tests check the errors that the SDK raises by itself, and its encoding of string keys."""

import numpy as np
import pytest

from hotrows import Delete, InvalidRequest, Lookup, Pool, Put, Stack, Update
from hotrows._common.strings import strings
from hotrows.v1 import hotrows_pb2 as pb
from support import make
from tiny_models import times

GOOD = Lookup("T", [0])


def fields(call, *arguments, **options):
    with pytest.raises(InvalidRequest) as caught:
        call(*arguments, **options)
    return caught.value.table, caught.value.op, caught.value.position


@pytest.mark.parametrize(
    ("op", "position"),
    [
        (Lookup("U", [0, 1.5]), 1),
        (Lookup("U", [[0, 1], [2**64, 1]]), 2),
        (Lookup("U", ["a", "b", 1]), 2),
        (Lookup("U", ["a"] * 200 + ["\ud800"]), 200),
        (Lookup("U", ["a"] * 200 + ["b" * 1025]), 200),
        (Lookup("U", [0], missing="no"), None),
        (Lookup("U", [0], out=[]), None),
        (Pool("U", [[0, 1], [], [2, None]]), 3),
        (Pool("U", [[0, 1], 2]), 2),
        (Pool("U", [[0]], mode="no"), None),
    ],
)
def test_a_rejected_read_op_names_its_table_its_index_and_the_position(local, op, position):
    table, model = make(local), local.load_model("m", times(2))
    assert fields(local.read, [GOOD, GOOD, op]) == ("U", 2, position)
    assert fields(local.write, [Delete("T", [0]), op.backward([[1]])]) == ("U", 1, position)
    assert fields(table.search, op) == ("U", 0, position)
    # The read ops of all inputs are counted together, as the server counts them.
    assert fields(local.compute, "Sum", GOOD, [1], Stack([GOOD, op])) == ("U", 2, position)
    assert fields(model.run, {"input": op}) == ("U", 0, position)


def test_other_errors_have_the_fields_that_apply(db):
    table, rows = make(db), [[[1, 1], [1, 1]], [[1, 1], [1, None]]]
    assert fields(table.lookup, [0, "a"]) == ("T", 0, 1)
    assert fields(db.write, [Delete("T", [0]), Put("U", [[0, 1], [2, 3]], rows)]) == ("U", 1, 3)
    assert fields(table.put, 3, [1, None]) == ("T", 0, 0)
    assert fields(db.write, [Update("T", [0], [[1, 1]], lr=-1)]) == ("T", 0, None)
    assert fields(db.read, [GOOD, "T"]) == (None, 1, None)
    assert fields(db.read, [Lookup(5, [0])]) == (None, 0, None)
    assert fields(db.read, GOOD) == (None, None, None)
    assert fields(table.search, [1, 1], k=0) == ("T", None, None)
    assert fields(table.search, [1, 1], exclude=[1, 0.5]) == ("T", None, 1)


def test_a_rejected_torch_layer_names_its_table_and_its_index(local):
    layers = pytest.importorskip("hotrows.torch")
    first, second = layers.Embedding(make(local)), layers.EmbeddingBag(make(local, name="U"))
    assert fields(layers.fetch, [(first, [0]), (second, [0, 1], [0, 3])]) == ("U", 1, 1)


def test_a_list_that_holds_itself_is_rejected(local):
    table, endless = make(local), []
    endless += [endless, endless]
    assert fields(table.lookup, endless) == fields(table.put, [0], endless) == ("T", 0, None)


@pytest.mark.parametrize("odd", ["", "\0", "a\0b", "2", "é" * 63 + "a", "é" * 64, "a" * 1024, "🙂"])
@pytest.mark.parametrize("count", [1, 99, 100, 300])
def test_string_keys_are_encoded_as_protobuf_encodes_them(odd, count):
    keys = [f"key{n}" for n in range(count)]
    for at in (0, count // 2, count - 1):
        given = [*keys[:at], odd, *keys[at + 1 :]]
        expected = pb.Tensor(strings=given).SerializeToString()
        assert strings(given) == strings(np.array(given, object)) == ((count,), expected)
