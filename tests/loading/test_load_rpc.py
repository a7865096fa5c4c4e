"""These tests call the Load RPC directly, as a client in another language would."""

import queue

import grpc
import numpy as np
import pytest

import hotrows
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1 import hotrows_pb2_grpc
from support import T, make, metric, rows_of, until

END, COMMIT = {"end": {}}, {"commit": {}}


def tensor(values, dtype=np.float32):
    array = np.array(values, dtype)
    code = pb.DTYPE_FLOAT32 if dtype is np.float32 else pb.DTYPE_INT64
    return {"dtype": code, "shape": array.shape, "data": array.tobytes()}


def begin(size, state=False, **settings):
    fields = {"table": "T", "size": size, "replace": True, "state": state}
    return {"begin": fields | {"settings": {"dim": 2, **settings}}}


def rows(values, keys=None, state=None):
    keys = keys and tensor(keys, np.int64)
    return {"rows": {"rows": tensor(values), "keys": keys, "state": state and tensor(state)}}


def begin_model(size, **fields):
    return {"begin_model": {"model": "m", "size": size, **fields}}


class Load:
    def __init__(self, channel):
        self.requests = queue.SimpleQueue()
        self.call = hotrows_pb2_grpc.HotrowsStub(channel).Load(iter(self.requests.get, None))

    def ask(self, step):
        self.requests.put(pb.LoadRequest(**step))
        return next(self.call)


@pytest.fixture
def load(server):
    with grpc.insecure_channel(server.address) as channel:
        yield (load := Load(channel))
        load.requests.put(None)


def test_a_load_keeps_the_optimizer_that_it_leaves_out(remote, load):
    table = make(remote, optimizer=hotrows.Adam(0.5))
    replies = [load.ask(step) for step in (begin(3), rows(T[:3], [4, 9, 4]), END, COMMIT)]
    assert (replies[1].repeats, replies[2].table.size) == (1, 2)
    assert replies[3].version == table.lookup(4).version
    assert (rows_of(table), table.info().optimizer) == ([T[2], T[1]], hotrows.Adam(0.5))
    assert list(load.call) == []


@pytest.mark.parametrize("ending", ["cancel", "close"])
@pytest.mark.parametrize("sent", [2, 4])
def test_an_upload_with_no_commit_changes_nothing(server, remote, load, ending, sent):
    table = make(remote)
    for step in [begin(3, num_rows=3), *[*[rows([[0, 0]])] * 3, END][:sent]]:
        assert not load.ask(step).HasField("error")
    assert metric(server, "hotrows_draft_bytes") == 24
    load.call.cancel() if ending == "cancel" else load.requests.put(None)
    until(lambda: metric(server, "hotrows_draft_bytes") == 0)
    assert rows_of(table) == T


ADAGRAD = {"state": True, "optimizer": {"adagrad": {}}}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([rows(T)], "no table is being filled"),
        ([begin(-1)], "size and steps"),
        ([begin(2**62)], "over the limit of"),
        ([begin(3, num_rows=3), rows(T[:2]), END], "2 rows came, of 3"),
        ([begin(3, num_rows=3), rows(T)], "more rows came"),
        ([begin(4), rows(T)], "need keys"),
        ([begin(4), rows(T, [1, 2])], "keys of shape"),
        ([begin(1), rows([[1, 2, 3]], [1])], "of shape (n, 2)"),
        ([begin(1, key_type=pb.DTYPE_STRING), rows(T[:1], [1])], "string"),
        ([begin(1), {"rows": {"rows": tensor(T) | {"shape": [-4, -2]}}}], "do not match"),
        ([begin(1), {"rows": {"rows": {"floats": [1, 2]}}}], "in `data`"),
        ([begin(1), rows(T[:1], [1], T[:1])], "not announced"),
        ([begin(1, state=True)], "has no state"),
        ([begin(1, **ADAGRAD), rows(T[:1], [1])], "needs 2 float32s"),
        ([begin(1, **ADAGRAD), rows(T[:1], [1], [[1, -1]])], "negative"),
        ([begin(1, **ADAGRAD), rows(T[:1], [1], [[1, np.inf]])], "non-finite optimizer state"),
        ([begin(1, **ADAGRAD), rows([[np.nan, 1]], [1], T[:1])], "non-finite value"),
        ([begin(2, **ADAGRAD), rows(T[:2], [7, 7], T[:2]), END], "key 7 comes twice"),
        ([begin(1), {"release": "late"}], "named first"),
        ([begin(1), {}], "a step is empty"),
        ([{"model_data": b"x"}], "no model is being sent"),
        ([begin_model(2**30 + 1)], "over the limit of 1 GiB"),
        ([begin_model(1, dtype=pb.DTYPE_INT8)], "a model's dtype"),
        ([begin_model(1), {"model_data": b"xy"}], "more bytes came than the 1"),
        ([begin_model(3), {"model_data": b"xy"}, END], "2 bytes came, of 3"),
        ([begin_model(2), {"model_data": b"xy"}, END], "ONNX"),
        ([begin_model(1), rows(T)], "no table is being filled"),
        ([begin(1), begin_model(1)], "name a release first"),
    ],
)
def test_a_bad_step_is_rejected_and_nothing_can_be_committed(remote, load, steps, message):
    table = make(remote)
    *good, bad = (load.ask(step).error for step in steps)
    assert not any(error.name for error in good)
    assert message in bad.message
    assert load.ask(COMMIT).error.name == "InvalidRequest"
    assert rows_of(table) == T
