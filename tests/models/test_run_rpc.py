"""These tests check models through a server: handles, generated stubs, the stream and metrics."""

import pickle

import grpc
import numpy as np
import pytest
from run_support import DOUBLER, SCORER, parsed

import hotrows
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from hotrows_server.dense import nn
from support import T, make, metric, scrape


def test_a_handle_describes_its_model_and_can_be_pickled(remote):
    model = pickle.loads(pickle.dumps(remote.load_model("m", SCORER)))
    info = model.info()
    assert (model.name, info.name, info.dtype) == ("m", "m", None)
    assert info.inputs["sparse"] == ("float32", ("batch", "ops", 2))
    assert list(info.outputs) == ["score", "sum"] and info.ops == {"Mul": 1, "ReduceSum": 2}


def test_a_client_of_the_generated_stubs_runs_a_model(server, remote):
    make(remote)
    remote.load_model("m", SCORER)
    ops = [{"lookup": {"table": "T", "ids": {"ints": ids}}} for ids in ([0, 1], [3])]
    inputs = {
        "dense": {"array": {"shape": [1, 2], "floats": [1, 0]}},
        "sparse": {"stack": {"ops": ops}},
    }
    request = pb.RunModelRequest(model="m", inputs=inputs)
    with grpc.insecure_channel(server.address) as channel:
        reply = HotrowsStub(channel).RunModel(request, timeout=30)
        with pytest.raises(grpc.RpcError, match="names an input twice"):
            raw = channel.unary_unary("/hotrows.v1.Hotrows/RunModel")
            raw(request.SerializeToString() * 2, timeout=30)
    assert reply.names == ["score", "sum"] and reply.version == remote._status().version
    assert np.frombuffer(reply.outputs[0].data, np.float32).tolist() == [8, 10]


def test_metrics_follow_the_models_that_exist(server, remote, device):
    how = "graph" if device == "cuda" else "kernels"
    before = metric(server, "hotrows_model_runs_total", how=how)
    model = remote.load_model("counted", nn.Sequential(nn.Linear(np.float32(T))))
    for _ in range(3):
        model.run({"input": T})
    assert metric(server, "hotrows_model_seconds_count", model="counted") == 3
    assert metric(server, "hotrows_model_runs_total", how=how) == before + 2
    assert metric(server, "hotrows_model_bytes", model="counted") == 32
    assert metric(server, "hotrows_model_cache_shapes") == 1
    remote.drop_model("counted")
    assert not [sample for sample in scrape(server) if "model" in sample.labels]
    assert metric(server, "hotrows_model_cache_bytes") == 0


@pytest.mark.parametrize("which", ["server", "worker_server"])
def test_runs_share_a_stream_with_reads_and_an_error_is_counted_once(request, device, which):
    server = request.getfixturevalue(which)
    good = {"model": "m", "inputs": {"x": {"lookup": {"table": "T", "ids": {"ints": [1]}}}}}
    requests = [
        pb.StreamRequest(id=1, run_model=good),
        pb.StreamRequest(id=2, run_model={"model": "gone"}),
        pb.StreamRequest(id=3, run_model=good, timeout=-1),
        pb.StreamRequest(id=4, read={}),
        pb.StreamRequest(id=2**64 - 1, run_model=good, timeout=30),
    ]
    with hotrows.connect(server.address) as db, grpc.insecure_channel(server.address) as channel:
        make(db)
        db.load_model("m", DOUBLER)
        before = metric(server, "hotrows_errors_total", error="NotFound")
        replies = {r.id: r for r in HotrowsStub(channel).Stream(iter(requests), timeout=30)}
    for number in (1, 2**64 - 1):
        assert np.frombuffer(replies[number].run_model.outputs[0].data, "f").tolist() == [6, 8]
    assert [replies[n].error.name for n in (2, 3, 4)] == ["NotFound", "InvalidRequest", ""]
    assert metric(server, "hotrows_errors_total", error="NotFound") == before + 1


def test_ints_of_0_and_1_suit_an_input_of_bool(server, remote):
    remote.load_model("m", parsed("(bool[n] x) => (bool[n] y) { y = Not(x) }"))

    def request(*ints):
        return pb.RunModelRequest(model="m", inputs={"x": {"array": {"ints": ints}}})

    with grpc.insecure_channel(server.address) as channel:
        run = HotrowsStub(channel).RunModel
        assert run(request(0, 1), timeout=30).outputs[0].data == bytes([1, 0])
        with pytest.raises(grpc.RpcError, match="takes bool, which cannot hold 2"):
            run(request(0, 2), timeout=30)
