"""These tests check that an error has the same fields on every transport."""

import pickle
import re

import grpc
import numpy as np
import pytest

import hotrows
from column_support import arrow
from hotrows import Conflict, InvalidRequest, KeyNotFound, Lookup, NotFound, Pool, Put, Update
from hotrows._common.errors import ERRORS, Reason
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import ROOT, TRANSPORTS, client_fixture, make


@pytest.fixture(params=[*TRANSPORTS, "aio_lane", "shards_lane", "aio_shards"])
def client(request, device):
    yield from client_fixture(request)


def fields_of(kind, call, *arguments, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    error = caught.value
    if error.position is not None and "position" in str(error):
        assert f"position {error.position}" in str(error)
    return error.reason, error.table, error.op, error.position


def test_reads_and_writes_name_their_table_op_and_position(client):
    make(client)
    client.create_table("keyed", dim=2).put([1], [[1, 1]])
    good, ones = Lookup("T", [0]), np.ones((3, 2))
    assert fields_of(InvalidRequest, client.read, [good, Lookup("T", [0, 1, 9])]) == (
        "ID_OUT_OF_RANGE", "T", 1, 2,
    )  # fmt: skip
    assert fields_of(NotFound, client.read, [good, Lookup("gone", [0])]) == (
        "TABLE_NOT_FOUND", "gone", 1, None,
    )  # fmt: skip
    bad_rows = [Put("keyed", [1, 2, 3], ones), Update("T", [0, 1, 2], ones * [[1], [1], [np.nan]])]
    assert fields_of(InvalidRequest, client.write, bad_rows) == ("VALUE_OUT_OF_RANGE", "T", 1, 2)
    assert fields_of(InvalidRequest, client.read, [Pool("T", [0], lengths=[2])]) == (
        "INVALID_REQUEST", "T", 0, None,
    )  # fmt: skip
    absent = [good, Lookup("keyed", [1, 1, 5, 6, 7, 8], missing="error")]
    assert fields_of(KeyNotFound, client.read, absent) == ("KEY_NOT_FOUND", "keyed", 1, 2)
    with pytest.raises(KeyNotFound, match=r"key 5 at position 2 .*3 more\); put it") as caught:
        client.read(absent)
    assert caught.value.count == 4


def test_other_calls_name_their_table(client):
    table = make(client)
    assert fields_of(NotFound, client.table, "gone") == ("TABLE_NOT_FOUND", "gone", None, None)
    assert fields_of(Conflict, client.create_table, "T", dim=3) == ("CONFLICT", "T", None, None)
    assert fields_of(InvalidRequest, table.search, [[1, 1], [1, np.nan]]) == (
        "VALUE_OUT_OF_RANGE", "T", None, 1,
    )  # fmt: skip
    assert fields_of(InvalidRequest, client.create_table, "new", dim=0)[1] == "new"
    rows = np.ones((9, 2), np.float32)
    rows[7] = 1e6
    assert fields_of(InvalidRequest, client.load, "half", rows, dtype="float16") == (
        "VALUE_OUT_OF_RANGE", "half", None, 7,
    )  # fmt: skip


def test_a_missing_key_before_in_names_its_table(local):
    assert fields_of(InvalidRequest, make(local).__contains__, None)[:2] == ("MISSING_VALUE", "T")


def test_a_bad_index_of_a_dense_op_has_a_position(db):
    assert fields_of(InvalidRequest, db.compute, "Gather", np.ones(3), [0, 1, 7])[3] == 2


def test_a_search_names_an_op_only_when_a_read_gives_its_queries(client):
    search = make(client).search
    client.create_table("users", dim=2, num_rows=4)
    assert fields_of(InvalidRequest, search, [[1, 1], [1, None]]) == ("MISSING_VALUE", "T", None, 1)
    assert fields_of(InvalidRequest, search, [1, 1], k=0) == ("INVALID_REQUEST", "T", None, None)
    assert fields_of(InvalidRequest, search, [1, 1], exclude=[0, None]) == (
        "MISSING_VALUE", "T", None, 1,
    )  # fmt: skip
    for bad, reason in ((None, "MISSING_VALUE"), (7, "ID_OUT_OF_RANGE")):
        queries = Lookup("users", [0, bad])
        assert fields_of(InvalidRequest, search, queries) == (reason, "users", 0, 1)


def test_a_load_names_the_row_of_a_duplicate_key(local):
    fields = fields_of(InvalidRequest, local.load, "T", np.ones((3, 1)), keys=[5, 6, 5])
    assert fields == ("INVALID_REQUEST", "T", None, 2)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (",1.5,2.5", "MISSING_VALUE"),
        ("bad,,2.5", "MISSING_VALUE"),
        ("bad,1.5,NA", "MISSING_VALUE"),
        ("bad,nan,2.5", "VALUE_OUT_OF_RANGE"),
        ("bad,1.5,2.5x", "INVALID_REQUEST"),
    ],
)
def test_a_load_of_text_names_the_row(local, tmp_path, line, reason):
    lines = [f"key{row},1.5,2.5" for row in range(300_000)]  # More than one block.
    lines[-2] = line
    (path := tmp_path / "f.csv").write_text("\n".join(["id,e0,e1", *lines]))
    assert fields_of(InvalidRequest, local.load, "T", path) == (reason, "T", None, len(lines) - 2)


@pytest.mark.parametrize(
    ("key", "vector", "reason"),
    [
        (None, [1.0], "MISSING_VALUE"),
        ("d", None, "MISSING_VALUE"),
        ("d", [None], "MISSING_VALUE"),
        ("d", [1e300], "VALUE_OUT_OF_RANGE"),
        ("d" * 2000, [1.0], "INVALID_REQUEST"),
    ],
    ids=["key", "vector", "value", "too large", "too long"],
)
def test_a_load_of_parquet_counts_the_rows_of_all_parts(local, tmp_path, key, vector, reason):
    pa, pq = arrow(), pytest.importorskip("pyarrow.parquet")
    rows = pa.table({"id": ["a", "b", "c", key], "vector": [[1.0]] * 3 + [vector]})
    for start in 0, 2:
        pq.write_table(rows[start : start + 2], tmp_path / f"{start}.parquet", row_group_size=1)
    with pytest.raises(InvalidRequest, match=r"2\.parquet: .*row 1 ") as caught:
        local.load("T", tmp_path)
    assert (caught.value.reason, caught.value.table, caught.value.position) == (reason, "T", 3)


def test_a_load_names_the_row_of_a_bad_key(local):
    for bad, reason in (None, "MISSING_VALUE"), ("b" * 2000, "INVALID_REQUEST"):
        fields = fields_of(InvalidRequest, local.load, "T", np.ones((2, 1)), keys=["a", bad])
        assert fields == (reason, "T", None, 1)


def test_a_key_that_reads_like_part_of_a_message_stays_text(client):
    table = client.create_table("words", dim=1, key_type="string")
    known = [f"key {number}" for number in range(9)]
    table.put(known, np.ones((9, 1)))
    odd = "x at position 0 is absent; has another stamp than the request"
    with pytest.raises(KeyNotFound, match=f"key '{odd}' at position 9 is absent; put it first"):
        table[[*known, odd]]


def test_any_grpc_client_finds_the_fields(server, remote):
    make(remote)
    request = pb.ReadRequest(ops=[{"lookup": {"table": "T", "ids": {"ints": [0, 9]}}}])
    with grpc.insecure_channel(server.address) as channel:
        stub = HotrowsStub(channel)
        with pytest.raises(grpc.RpcError) as caught:
            stub.Read(request)
        (reply,) = stub.Stream(iter([pb.StreamRequest(read=request)]))
    trailer = pb.Error.FromString(dict(caught.value.trailing_metadata())["hotrows-error-bin"])
    for error in (trailer, reply.error):
        assert (error.reason, error.table, error.position) == ("ID_OUT_OF_RANGE", "T", 1)
        assert error.HasField("op") and error.op == 0


def test_a_pickled_error_keeps_its_fields():
    error = KeyNotFound("it is absent", advice="put it", table="T", op=1, position=2, count=3)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (KeyNotFound, "it is absent; put it", vars(error))


def test_the_manual_lists_every_reason():
    listed = set(re.findall(r"`([A-Z][A-Z_]+)`", (ROOT / "docs/errors.md").read_text()))
    assert listed == {*Reason, *(kind().reason for kind in ERRORS.values())}
    sources = "".join(path.read_text() for path in (ROOT / "native").rglob("*.cpp"))
    assert set(re.findall(r'\.reason = "(\w+)"', sources)) <= {*Reason}
    assert hotrows.OutOfMemory("no room").reason == "OUT_OF_MEMORY"
