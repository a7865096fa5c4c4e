"""These tests send `Features` through generated stubs, and check how the metrics count it."""

import grpc
import numpy as np
import pytest

from hotrows import SGD, Features
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import connect, make, metric, on_lane, rows_of


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield HotrowsStub(channel)


def test_features_work_from_plain_messages(stub, remote):
    table = make(remote, optimizer=SGD(lr=1))
    op = {"tables": ["T", "T"], "ids": {"ints": [0, 3], "shape": [2, 1]}}
    update = op | {"gradients": {"floats": [1, 1, 2, 2]}}
    stub.Write(pb.WriteRequest(ops=[{"update_features": update}]), timeout=30)
    assert rows_of(table) == [[0, 1], [3, 4], [5, 6], [5, 6]]
    (result,) = stub.Read(pb.ReadRequest(ops=[{"features": op}]), timeout=30).results
    assert list(result.rows.shape) == [1, 2, 2]
    assert np.frombuffer(result.rows.data, "<f4").tolist() == [0, 1, 5, 6]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tables": []}, "at least one table"),
        ({"tables": ["T"] * 1025}, "limit of 1024 ops"),
        ({"stamps": [0, 0]}, "one stamp for each table"),
        ({"stamps": [12345]}, "another stamp"),
        ({"bags": {"offsets": {"ints": [0, 1]}}}, "lengths, not offsets"),
        ({"ids": None}, "ids are required"),
    ],
)
def test_a_bad_message_is_rejected(stub, remote, fields, message):
    make(remote)
    op = {"tables": ["T"], "ids": {"ints": [0], "shape": [1, 1]}} | fields
    with pytest.raises(grpc.RpcError, match=message):
        stub.Read(pb.ReadRequest(ops=[{"features": op}]), timeout=30)


def test_a_search_rejects_features(stub, remote):
    make(remote)
    queries = {"features": {"tables": ["T"], "ids": {"ints": [0], "shape": [1, 1]}}}
    with pytest.raises(grpc.RpcError, match="queries cannot be features"):
        stub.Search(pb.SearchRequest(table="T", k=1, queries=queries), timeout=30)


@pytest.mark.parametrize("way", ["grpc", "lane"])
def test_metrics_count_the_ids_of_each_table(server, way):
    with connect(way, server.address, timeout=60) as db:
        make(db), make(db, name="U")
        if way == "lane":
            on_lane(db)
        bags = Features(["T", "U", "T"], [0, 1, 2, 3], [[2], [1], [1]])
        db.read([bags])
        db.read([Features(["T", "U"], [[0, 1], [2, 3]])])
        db.write([bags.backward(np.ones((1, 3, 2)))])
    counts = {
        op: [metric(server, "hotrows_rows_total", table=table, op=op) for table in "TU"]
        for op in ("pool", "lookup", "update")
    }
    assert counts == {"pool": [3, 1], "lookup": [2, 2], "update": [3, 1]}
