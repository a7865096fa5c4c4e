"""These tests check deadlines, restarts and the drain against real server processes."""

import asyncio
import itertools
import socket
import subprocess
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows import OutcomeUnknown
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import HoldableServer, T, connect, make, metric, rows_of, until
from wiretap import END_STREAM, GOAWAY, HEADERS, Wiretap

PUT = pb.WriteRequest(
    ops=[{"put": {"table": "T", "ids": {"ints": [0]}, "rows": {"floats": [9, 9]}}}]
)


def test_a_write_past_its_deadline_is_dropped(holdable, kind):
    table = make(connect(kind, holdable.address, timeout=60))
    holdable.hold()
    # The error depends on whether the server's reply arrives before the client gives up.
    with pytest.raises((OutcomeUnknown, hotrows.Timeout)):
        table.put([0], [[9, 9]], timeout=0.2)
    with grpc.insecure_channel(holdable.address) as channel, pytest.raises(grpc.RpcError) as caught:
        HotrowsStub(channel).Write(PUT, timeout=0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    with pytest.raises(hotrows.Timeout):
        table.to_numpy(timeout=0.2)
    holdable.wait_for_queue(0)
    holdable.release()
    table.put([], [])
    assert rows_of(table) == T


def test_a_cancelled_write_is_dropped(holdable):
    table = make(hotrows.connect(holdable.address))
    holdable.hold()

    async def cancel():
        async with hotrows.aio.connect(holdable.address, timeout=None) as db:
            write = asyncio.create_task(db.write([hotrows.Put("T", [0], [[9, 9]])]))
            await asyncio.to_thread(holdable.wait_for_queue, 1)
            write.cancel()
            with pytest.raises(asyncio.CancelledError):
                await write
            await asyncio.to_thread(holdable.wait_for_queue, 0)
            assert await db.tables() == ["T"]

    asyncio.run(cancel())
    holdable.release()
    assert rows_of(table) == T


def test_the_message_limit_is_an_option(holdable, kind):
    table = connect(kind, holdable.address).create_table("t", dim=256, num_rows=5000)
    for count in (1100, 5000):  # The server refuses the first, and the SDK the second.
        with pytest.raises(hotrows.InvalidRequest, match="over the limit of 1 MiB"):
            table.put(np.arange(count), np.ones((count, 256)))
        with pytest.raises(hotrows.InvalidRequest, match="over the limit of 1 MiB"):
            table[np.arange(count)]
    assert not table.to_numpy()[1].any()


def test_sigterm_drains(holdable, kind, threads):
    db = connect(kind, holdable.address, timeout=60)
    table, idle = make(db), connect(kind, holdable.address)
    idle.wait_ready()
    holdable.hold()
    write = threads.submit(table.put, [0], [[9, 9]])
    holdable.wait_for_queue(1)
    holdable.process.terminate()
    with grpc.insecure_channel(holdable.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        until(lambda: health.Check(health_pb2.HealthCheckRequest()).status != 1)
        with pytest.raises(grpc.RpcError, match="stopping") as caught:
            HotrowsStub(channel).Write(PUT)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(hotrows.Unavailable, match="stopping"):
        idle.write([hotrows.Put("T", [1], [[9, 9]])], timeout=1)
    holdable.release()
    assert write.result() == 2
    assert holdable.process.wait(30) == 0
    assert "cutting off" not in holdable.log()


@pytest.mark.parametrize("lanes", [True, False])
def test_after_a_clean_stop_every_writer_knows_its_outcome(lanes):
    async def write(db, server):
        for _ in range(100_000):
            if await db.write([]) == 500:
                server.process.terminate()

    async def writers(server):
        async with hotrows.aio.connect(server.address, timeout=5, lanes=lanes) as db:
            return await asyncio.gather(
                *(write(db, server) for _ in range(50)), return_exceptions=True
            )

    with LocalServer("--device", "cpu") as server:
        errors = {type(error) for error in asyncio.run(writers(server))}
    assert errors <= {hotrows.Unavailable, hotrows.Timeout}


def test_calls_are_refused_before_their_connection_begins_to_close():
    """If the errors were sent later, a reset of a busy client's socket could discard them."""

    async def stop_under_idle_streams(server, address):
        async with grpc.aio.insecure_channel(address) as channel:
            streams = [HotrowsStub(channel).Stream() for _ in range(50)]
            for stream in streams:
                await stream.initial_metadata()
            server.process.terminate()
            for stream in streams:
                assert "did not run this request" in await stream.details()

    with LocalServer("--device", "cpu") as server:
        tap = Wiretap(server.address)
        asyncio.run(stop_under_idle_streams(server, tap.address))
        before = itertools.takewhile(lambda frame: frame[0] != GOAWAY, tap.frames())
        assert sum(kind == HEADERS and flags & END_STREAM for kind, flags in before) == 50


def test_a_refusal_that_meets_the_deadline_keeps_its_reason(kind, threads):
    with HoldableServer("--device", "cpu", "--drain-seconds", "60") as server:
        table, db = make(hotrows.connect(server.address, timeout=60)), connect(kind, server.address)
        server.hold()
        write = threads.submit(table.put, [0], [[9, 9]])
        server.wait_for_queue(1)
        db.wait_ready()
        server.process.terminate()
        server.wait_for("draining")
        until(lambda: metric(server, "hotrows_lanes") <= 1)  # Only the write keeps its lane.
        with pytest.raises(hotrows.Unavailable, match="stopping"):
            db.read([hotrows.Lookup("T", [0])], timeout=2)
        # The deadlines are spread over the first retry, so some expire just as the error arrives.
        for timeout in np.linspace(0.005, 0.008, 400):
            with pytest.raises((hotrows.Unavailable, hotrows.Timeout), match=r"stopping|in time"):
                db.write([], timeout=timeout)
        server.release()
        assert write.result() == 2


def test_a_drain_cuts_off_requests_after_drain_seconds(threads):
    with HoldableServer("--device", "cpu", "--drain-seconds", "0.2") as server:
        table = make(hotrows.connect(server.address, timeout=60))
        server.hold()
        write = threads.submit(table.put, [0], [[9, 9]], timeout=4)
        server.wait_for_queue(1)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "cutting off 1 unfinished" in server.log()
        assert isinstance(write.exception(), OutcomeUnknown)


def test_a_client_outlives_a_restart(holdable, device, kind, threads):
    db = connect(kind, holdable.address, timeout=60)
    table = make(db)
    holdable.hold()
    write = threads.submit(table.put, [0], [[9, 9]])
    holdable.wait_for_queue(1)
    assert table[0].tolist() == [1, 2]  # This leaves an idle stream, which the restart breaks.
    holdable.process.kill()
    holdable.process.wait(30)  # Until the process exits, its port is silent rather than closed.
    with pytest.raises(hotrows.Unavailable, match="hotrows serve"):
        table.lookup([0], timeout=0.5)
    with pytest.raises(hotrows.Unavailable):  # The write is never sent, so its outcome is known.
        table.put([0], [[9, 9]], timeout=0.5)
    read = threads.submit(db.read, [])
    with LocalServer("--device", device, "--listen", holdable.address):
        assert read.result() == []
        with pytest.raises(OutcomeUnknown, match="restarted"):
            write.result()
        make(db)
        assert table[1].tolist() == [3, 4]


def test_a_silent_peer_costs_only_the_timeout(kind):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        db = connect(kind, f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with pytest.raises(hotrows.Timeout, match="nothing changed"):
            db.write([hotrows.Put("T", [0], [[1]])])
        with pytest.raises(hotrows.Unavailable):
            db.wait_ready()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("option", ["--listen", "--metrics"])
def test_a_second_server_names_the_port_that_is_in_use(server, option, host):
    port = server.address.rpartition(":")[2]
    addresses = {"--listen": "127.0.0.1:0", "--metrics": "off", option: f"{host}:{port}"}
    command = [
        *HOTROWS,
        "serve",
        "--in-memory",
        "--device",
        "cpu",
        *(word for pair in addresses.items() for word in pair),
    ]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert f"port {port} is already in use" in second.stderr
    assert "Traceback" not in second.stderr


@pytest.mark.slow
@pytest.mark.sleeps
def test_keepalive_pings_do_not_end_a_long_call(holdable):
    make(hotrows.connect(holdable.address))
    options = [
        ("grpc.keepalive_time_ms", 10_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    with (
        grpc.insecure_channel(holdable.address, options) as busy,
        grpc.insecure_channel(
            holdable.address, [*options, ("grpc.use_local_subchannel_pool", 1)]
        ) as idle,
    ):
        states = []
        for channel in (busy, idle):
            HotrowsStub(channel).Read(pb.ReadRequest())
            channel.subscribe(states.append)
        holdable.hold()
        call = HotrowsStub(busy).Write.future(PUT)
        time.sleep(60)
        holdable.release()
        assert call.result(30).version == 2
        assert states == [grpc.ChannelConnectivity.READY] * 2
