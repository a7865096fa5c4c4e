"""These tests check the messages, the queue and the metrics of `compute` in a server."""

import grpc
import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import InvalidRequest, Lookup
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import engine_of, make, metric, until

ONES = np.ones((1, 1, 4, 4), np.float32)


def send_bad_ops_with_lookups(db):
    make(db)
    errors = []
    for op, other in [("Nonsense", [1.0]), ("MatMul", ONES), ("Add", np.ones(3))]:
        with pytest.raises(InvalidRequest) as caught:
            db.compute(op, Lookup("T", [0]), other)
        errors.append(caught.value)
    return errors


def test_a_rejected_op_leaves_the_servers_queue(server, remote):
    send_bad_ops_with_lookups(remote)
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def test_an_error_that_the_caller_keeps_holds_no_queue_slot(local):
    errors = send_bad_ops_with_lookups(local)
    assert errors and engine_of(local).queue_load == (0, 0)


def test_rows_that_stay_on_the_device_are_not_a_reply(device):
    with (
        LocalServer("--device", device, "--max-message-mib", "1") as server,
        hotrows.connect(server.address, timeout=60) as db,
    ):
        make(db, np.ones((2, 256)))
        rows = Lookup("T", np.zeros(4096, np.int64))
        assert db.compute("ReduceSum", rows, keepdims=0) == 4096 * 256
        with pytest.raises(InvalidRequest, match="4.0 MiB, over the limit of 1 MiB"):
            db.compute("Relu", rows)
        for size in (300_000, 2**40):
            with pytest.raises(InvalidRequest, match="over the limit of 1 MiB"):
                db.compute("ReduceSum", np.broadcast_to(np.float32(1), size))


def test_requests_written_by_hand(server):
    with grpc.insecure_channel(server.address) as channel:
        compute = HotrowsStub(channel).Compute

        def run(name, *arrays, **attributes):
            op = pb.Operator(name=name, attributes=attributes)
            return compute(pb.ComputeRequest(op=op, inputs=[pb.Input(array=a) for a in arrays]))

        row, half = pb.Tensor(floats=[2, 4]), pb.Tensor(floats=[0.5], scalar=True)
        (out,) = run("Mul", row, half).outputs
        assert (out.dtype, out.shape, out.data) == (
            pb.DTYPE_FLOAT32,
            [2],
            np.float32([1, 2]).tobytes(),
        )
        (out,) = run("ReduceSum", pb.Tensor(ints=[1, 2]), keepdims=pb.Attribute(integer=0)).outputs
        assert (out.scalar, out.shape, out.data) == (True, [], np.int64(3).tobytes())
        (out,) = run("Not", pb.Tensor(dtype=pb.DTYPE_BOOL, data=b"\0\7")).outputs
        assert out.data == b"\1\0"
        for array, message in [
            (pb.Tensor(floats=[1], shape=[2]), "need 8 bytes"),
            (pb.Tensor(floats=[1, 2], scalar=True), "need 4 bytes"),
            (pb.Tensor(floats=[1], shape=[-1, -1]), "negative shape"),
            (pb.Tensor(shape=[0, 2**62, 2**62]), "over the limit"),
            (pb.Tensor(dtype=pb.DTYPE_UINT32, shape=[0, 2**60]), "over the limit"),
            (pb.Tensor(floats=[1], dtype=pb.DTYPE_FLOAT16), "a list of float32, not of float16"),
            (pb.Tensor(data=b"abcd"), "no dtype"),
            (pb.Tensor(strings=["a"]), "not strings"),
        ]:
            with pytest.raises(grpc.RpcError, match=message) as caught:
                run("Neg", array)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(grpc.RpcError, match="axis must be an integer, not None"):
            run("Softmax", row, axis=pb.Attribute())

        raw = channel.unary_unary("/hotrows.v1.Hotrows/Compute")
        whole = pb.ComputeRequest(op={"name": "Neg"}, inputs=[{"array": row}]).SerializeToString()
        rng = np.random.default_rng(0)
        for _ in range(200):
            damaged = bytearray(whole)
            damaged[rng.integers(len(whole))] = rng.integers(256)
            try:
                raw(bytes(damaged[: rng.integers(len(whole) - 2, len(whole) + 9)]))
            except grpc.RpcError as error:
                assert error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)


def test_ops_are_counted(server, remote):
    remote.compute("Erf", ONES)
    before = metric(server, "hotrows_compute_seconds_count", op="Erf")
    requests = metric(server, "hotrows_request_duration_seconds_count", op="compute")
    remote.compute("Erf", ONES)
    with pytest.raises(InvalidRequest):
        remote.compute("Nonsense")
    assert metric(server, "hotrows_compute_seconds_count", op="Erf") == before + 1
    assert metric(server, "hotrows_request_duration_seconds_count", op="compute") == requests + 2
    assert "Nonsense" not in remote._metrics()
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def test_a_running_op_holds_up_only_other_ops(holdable, threads):
    with (
        hotrows.connect(holdable.address, timeout=60) as greedy,
        hotrows.connect(holdable.address, timeout=60) as modest,
    ):
        table = make(modest)
        holdable.order("hold-ops")
        many = [threads.submit(greedy.compute, "Neg", [1.0]) for _ in range(4)]
        until(lambda: metric(holdable, "hotrows_compute_requests") == 4)
        one = threads.submit(modest.compute, "Abs", [-1.0])
        until(lambda: metric(holdable, "hotrows_compute_requests") == 5)
        table.put([0], [[9, 9]])
        assert table[0].tolist() == [9, 9]
        with pytest.raises(hotrows.Timeout):
            modest.compute("Exp", [1.0], timeout=0.2)
        until(lambda: metric(holdable, "hotrows_compute_requests") == 5)
        more = [threads.submit(greedy.compute, "Neg", [1.0]) for _ in range(3)]
        until(lambda: any(each.done() for each in more))
        assert isinstance(next(e for e in more if e.done()).exception(), hotrows.Overloaded)

        holdable.order("release-ops")
        assert [each.result().item() for each in (*many, one)] == [-1] * 4 + [1]
        ran = [line.split()[1] for line in holdable.log().splitlines() if line.startswith("ran ")]
        assert ran[:2] == ["Neg", "Abs"] and "Exp" not in ran
        until(lambda: metric(holdable, "hotrows_queue_bytes") == 0)


@pytest.mark.parametrize("timeout", [0.5, None])
def test_an_op_whose_caller_has_gone_leaves_the_queue(holdable, threads, timeout):
    with hotrows.connect(holdable.address, timeout=60) as db:
        make(db)
        holdable.order("hold-ops")
        answer = threads.submit(db.compute, "Neg", Lookup("T", [0]), timeout=timeout)
        if timeout:
            assert isinstance(answer.exception(), hotrows.Timeout)
        else:
            until(lambda: metric(holdable, "hotrows_compute_requests") == 1)
    until(lambda: metric(holdable, "hotrows_compute_requests") == 0)
    holdable.order("release-ops")
    until(lambda: metric(holdable, "hotrows_queue_bytes") == 0)
