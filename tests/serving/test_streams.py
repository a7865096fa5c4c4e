"""These tests check concurrent requests on one stream, and how the SDK drives its streams."""

import contextlib
import queue
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows._wire.grpc_calls import OPTIONS
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import HoldableServer, T, connect, make, metric, until

STEP = {"ops": [{"update": {"table": "T", "ids": {"ints": [0]}, "gradients": {"floats": [1, 1]}}}]}


def read(number, key, table="T"):
    ops = [{"lookup": {"table": table, "ids": {"ints": [key]}}}]
    return pb.StreamRequest(id=number, read={"ops": ops})


def row_in(reply):
    return np.frombuffer(reply.read.results[0].rows.data, np.float32).tolist()


@contextlib.contextmanager
def stream(server):
    """Yield a function that sends, with None to finish, and the call."""
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(server.address, OPTIONS) as channel:
        yield requests.put, HotrowsStub(channel).Stream(iter(requests.get, None), timeout=120)
        requests.put(None)


@pytest.fixture(params=["1", "2"], ids=["alone", "workers"])
def held(request):
    with HoldableServer("--device", "cpu", "--workers", request.param) as server:
        table = make(hotrows.connect(server.address, timeout=60), optimizer=hotrows.SGD(lr=1))
        server.hold()
        yield server, table
        assert "Traceback" not in server.log(), server.log()


@pytest.mark.parametrize("which", ["server", "worker_server"])
def test_thousands_in_flight_each_get_their_reply(request, device, which):
    server = request.getfixturevalue(which)
    make(hotrows.connect(server.address))
    with stream(server) as (send, call):
        for number in range(1, 3001):
            send(read(number, number % 5))
        send(None)
        replies = {reply.id: reply for reply in call}
    assert sorted(replies) == list(range(1, 3001))
    for number, reply in replies.items():
        if number % 5 == 4:
            assert reply.error.name == "InvalidRequest"
        else:
            assert row_in(reply) == T[number % 5]
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


@pytest.mark.parametrize("which", ["server", "worker_server"])
def test_a_large_read_holds_up_no_small_one(request, device, which):
    server = request.getfixturevalue(which)
    make(db := hotrows.connect(server.address))
    db.create_table("wide", dim=4096, num_rows=1)
    ids = {"dtype": "DTYPE_INT64", "shape": [1, 2_000_000], "data": bytes(16_000_000)}
    with stream(server) as (send, call):
        send(pb.StreamRequest(id=1, read={"ops": [{"pool": {"table": "wide", "ids": ids}}]}))
        send(read(2, 1))
        assert [next(call).id, next(call).id] == [2, 1]


def test_a_drain_answers_what_is_in_flight_before_it_ends_the_call(held):
    server, _ = held
    with stream(server) as (send, call):
        send(pb.StreamRequest(id=1, write=STEP))
        send(pb.StreamRequest(id=2, write=STEP))
        send(read(3, 1))
        assert row_in(next(call)) == [3, 4]
        server.wait_for_queue(2)
        server.process.terminate()
        server.wait_for("draining")
        server.release()
        assert sorted(next(call).write.version for _ in range(2)) == [2, 3]
        with pytest.raises(grpc.RpcError, match="stopping"):
            next(call)
    assert server.process.wait(30) == 0


def test_a_cancelled_stream_withdraws_all_that_it_had_in_flight(held):
    server, table = held
    with stream(server) as (send, call):
        for number in range(1, 301):
            send(pb.StreamRequest(id=number, write=STEP))
        server.wait_for_queue(256)
        call.cancel()
        server.wait_for_queue(0)
    server.release()
    assert table.put([], []) == 2 and table[0].tolist() == [1, 2]


def test_a_stopped_server_costs_only_the_timeout(kind):
    """The timeout holds even when a request is stuck half sent."""
    with LocalServer("--device", "cpu") as server:
        db = connect(kind, server.address, timeout=60)
        table, ids = make(db), np.zeros((1, 8_000_000), int)
        for _ in range(3):  # This lets gRPC's flow-control windows outgrow the sockets' buffers.
            table.pool(ids)
        (process := psutil.Process(server.process.pid)).suspend()
        try:
            for asked in (ids, ids[:, :400_000], ids[:, :1]):
                with pytest.raises(hotrows.Timeout):
                    table.pool(asked, timeout=0.3)
        finally:
            process.resume()
        assert table[1].tolist() == [3, 4]
        db.close()


INTERRUPTED = """
import signal, sys, hotrows

def interrupt(*_):
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
with hotrows.connect(sys.argv[1], timeout=60, lanes=False) as db:
    table = db.table("T")
    for _ in range(3):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            table.put([0], [[9, 9]])
        except KeyboardInterrupt:
            print(table[1].tolist())
"""


def test_ctrl_c_ends_a_call_and_the_client_goes_on(held):
    server, table = held
    command = [sys.executable, "-c", INTERRUPTED, server.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[3.0, 4.0]\n" * 3, "")
    server.wait_for_queue(0)
    server.release()
    assert table.put([], []) == 2
