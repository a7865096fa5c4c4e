"""These tests check that the SDK uses a lane when it can, and reports why when it cannot."""

import asyncio
import contextlib
import os
import pickle
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lane_support import OfferingProxy, Tunnel, lane_header, lane_reads, offer_of

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows import Lookup, Pool
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.lanes.connecting import lane_host
from hotrows._transport.lanes.pool import LanePool
from hotrows._wire import lane_frames
from hotrows_server import _native
from hotrows_server._grpc.lanes import _usable_cores
from support import T, connect, make, metric, on_lane, until


@pytest.fixture(params=["lane", "aio_lane"])
def way(request):
    return request.param


def first_row(db, key=1, **options):
    return db.read([Lookup("T", key)], **options)[0].rows.tolist()


@contextlib.contextmanager
def offered(server, way, header):
    with OfferingProxy(server.address, header) as proxy:
        db = connect(way, proxy.address, timeout=60)
        yield db
        db.close()


@contextlib.contextmanager
def tunnelled(server, way, **options):
    """Yield a client whose lanes pass through a tunnel, and the tunnel."""
    offer = offer_of(server)
    with (
        Tunnel(offer.port, **options) as tunnel,
        offered(server, way, offer._replace(port=tunnel.port).header(7)) as db,
    ):
        until(lambda: first_row(db) == [3, 4] and db.transport == "lane")
        yield db, tunnel


def test_both_ends_have_one_format():
    assert lane_frames.FORMAT == _native.LANE_FORMAT


def test_reads_go_by_lane_and_count_as_any_other(server, way):
    db = connect(way, server.address, timeout=60)
    assert db.transport == "grpc: no call has reached the server yet"
    table = make(on_lane(db))

    def counts():
        return np.array(
            [
                lane_reads(server),
                metric(server, "hotrows_request_duration_seconds_count", op="lookup"),
                metric(server, "hotrows_request_duration_seconds_count", op="pool"),
                metric(server, "hotrows_errors_total", error="InvalidRequest"),
            ]
        )

    before, sent = counts(), metric(server, "hotrows_send_seconds_count", kind="read")
    assert [table[i].tolist() for i in range(4)] == T
    assert table.pool([[0, 1]]).rows.tolist() == [[4, 6]]
    with pytest.raises(hotrows.InvalidRequest, match="id 4 at position 1"):
        table[[1, 4]]
    assert (counts() - before).tolist() == [6, 4, 1, 1]
    until(lambda: metric(server, "hotrows_send_seconds_count", kind="read") == sent + 5)
    lanes = metric(server, "hotrows_lanes")
    db.close()
    until(lambda: metric(server, "hotrows_lanes") < lanes)
    assert db.transport == "grpc: its connection is closed"


def test_lanes_false_asks_for_grpc(server, way, local):
    db, before = connect(way, server.address, lanes=False), lane_reads(server)
    db.wait_ready()
    assert make(db)[1].tolist() == [3, 4] and lane_reads(server) == before
    assert db.transport == "grpc: the client was made with lanes=False"
    assert local.transport == "in-process"
    with pytest.raises(hotrows.InvalidRequest, match="lanes must be True or False, not 'off'"):
        hotrows.connect(server.address, lanes="off")


def test_a_pickled_handle_keeps_the_choice(server):
    with hotrows.connect(server.address, lanes=False) as db:
        pickled = pickle.dumps(make(db))
    del db
    assert "lanes=False" in pickle.loads(pickled)._body._client.transport


def test_a_server_without_lanes_is_read_by_grpc(way):
    with LocalServer("--device", "cpu", "--lane-port", "off") as server:
        db = connect(way, server.address)
        assert make(db)[1].tolist() == [3, 4]
        assert db.transport == "grpc: the server has --lane-port off"


@pytest.mark.parametrize(
    ("header", "why"),
    [
        (None, "the server offers no lane"),
        ("9 a future format", "another format"),
        ("3 too few", "another format"),
    ],
)
def test_another_lane_format_falls_back_to_grpc(server, remote, way, header, why):
    make(remote)
    with offered(server, way, header) as db:
        assert first_row(db) == first_row(db) == [3, 4]
        assert db.transport.startswith("grpc: ") and why in db.transport


def test_a_closed_port_falls_back_to_grpc(server, remote, way):
    make(remote)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with offered(server, way, offer_of(server)._replace(port=port).header(7)) as db:
            until(lambda: first_row(db) == [3, 4] and "Connection refused" in db.transport)
            assert f"port {port} of 127.0.0.1" in db.transport


def test_a_silent_port_stalls_no_request(server, remote, way):
    make(remote)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        header = offer_of(server)._replace(port=silent.getsockname()[1]).header(7)
        with offered(server, way, header) as db:
            assert [first_row(db, key) for key in range(4)] == T
            assert db.transport == "grpc: a lane is being opened"
            until(lambda: first_row(db) == [3, 4] and "timed out" in db.transport)


def test_another_server_on_the_lanes_port_is_sent_nothing(server, remote, way):
    make(remote)
    with LocalServer("--device", "cpu") as other, Tunnel(offer_of(other).port) as tunnel:
        make(hotrows.connect(other.address), [[9, 9]] * 4)
        with offered(server, way, offer_of(server)._replace(port=tunnel.port).header(7)) as db:
            until(lambda: first_row(db) == [3, 4] and "other than this server" in db.transport)
        assert not tunnel.received


def test_an_address_that_moves_takes_its_reads_along(server, remote, way):
    """Reads follow the address although the old server and its lane are still running."""
    make(remote)
    with (
        LocalServer("--device", "cpu") as other,
        Tunnel(int(server.address.split(":")[1])) as balancer,
    ):
        make(hotrows.connect(other.address), [[9, 9]] * 4)
        db = on_lane(connect(way, f"127.0.0.1:{balancer.port}", timeout=60))
        assert first_row(db) == [3, 4]
        balancer._target = "127.0.0.1", int(other.address.split(":")[1])
        balancer.cut()
        until(lambda: first_row(db) == [9, 9] and db.transport == "lane")
        db.close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_lane_that_an_interrupted_call_never_returned_is_closed_and_forgotten(server):
    offer = offer_of(server)
    with Tunnel(offer.port) as tunnel:
        pool = LanePool(Endpoint(server.address, "", None, True))
        pool.set_offer(offer._replace(port=tunnel.port).header(7), max_request_bytes=100)
        until(lambda: pool.why_not is None and tunnel.relaying())
        assert pool.take_idle(0) is not None
        until(lambda: not tunnel.relaying())
        assert not pool._lanes


def test_a_timed_out_reply_reaches_nobody(server, remote, way):
    make(remote)
    with tunnelled(server, way) as (db, tunnel):
        for key in range(3):
            tunnel.flowing.clear()
            out = np.zeros(2, np.float32)
            with pytest.raises(hotrows.Timeout, match="did not answer in time"):
                db.read([Lookup("T", key, out=out)], timeout=0.1)
            tunnel.flowing.set()
            until(lambda: first_row(db, 3) == [7, 8] and db.transport == "lane")
            assert first_row(db, 3) == [7, 8] and not out.any()


def test_a_cancelled_tasks_reply_reaches_nobody(server, remote):
    make(remote)

    async def cancel(proxy, tunnel):
        async with hotrows.aio.connect(proxy.address, timeout=60) as db:
            for _ in range(2000):
                if await db.read([Lookup("T", 1)]) and db.transport == "lane":
                    break
            tunnel.flowing.clear()
            reads = [asyncio.create_task(db.read([Lookup("T", 0)])) for _ in range(5)]
            await asyncio.sleep(0.05)
            for read in reads:
                read.cancel()
            tunnel.flowing.set()
            await asyncio.gather(*reads, return_exceptions=True)
            return [(await db.read([Lookup("T", 3)]))[0].rows.tolist() for _ in range(50)]

    offer = offer_of(server)
    with (
        Tunnel(offer.port) as tunnel,
        OfferingProxy(server.address, offer._replace(port=tunnel.port).header(7)) as proxy,
    ):
        assert asyncio.run(cancel(proxy, tunnel)) == [[7, 8]] * 50


def test_a_lane_that_breaks_under_a_read_gives_way_to_grpc(server, remote, way, threads):
    make(remote)
    with tunnelled(server, way) as (db, tunnel):
        tunnel.flowing.clear()
        sent, read = len(tunnel.received), threads.submit(first_row, db, 2)
        until(lambda: len(tunnel.received) > sent)
        tunnel.cut()
        assert read.result(30) == [5, 6]
        tunnel.flowing.set()
        until(lambda: first_row(db) == [3, 4] and db.transport == "lane")


def test_closing_a_client_ends_a_read_on_its_lane(server, remote, way, threads):
    make(remote)
    with tunnelled(server, way) as (db, tunnel):
        tunnel.flowing.clear()
        sent, read = len(tunnel.received), threads.submit(first_row, db)
        until(lambda: len(tunnel.received) > sent)
        db.close()
        with pytest.raises(hotrows.Unavailable, match="closed"):
            read.result(30)


def test_replies_may_come_a_byte_at_a_time(server, remote, way):
    make(remote)
    with tunnelled(server, way, piece=1) as (db, _):
        ops = [Lookup("T", [9, 3], missing="skip", dtype="float16"), Pool("T", [[0, 1]])]
        skipped, pooled = db.read(ops)
        assert (skipped.rows.tolist(), skipped.found.tolist()) == ([[0, 0], [7, 8]], [False, True])
        assert pooled.rows.tolist() == [[4, 6]] and first_row(db, [0, 2]) == [T[0], T[2]]
        with pytest.raises(hotrows.NotFound, match="no table 'U'; create it first"):
            db.read([Lookup("U", 0)] * 40)
        assert db.transport == "lane"


def test_a_lane_carries_the_most_ops_of_every_size_and_dtype(server, way):
    db = on_lane(connect(way, server.address, timeout=60))
    rows = np.arange(12).reshape(4, 3)
    make(db, rows)
    dtypes = "float16", "float32", "bfloat16"
    ops = [Lookup("T", np.arange(i % 6), missing="skip", dtype=dtypes[i % 3]) for i in range(1024)]
    for op, result in zip(ops, db.read(ops), strict=True):
        assert result.rows.flags.aligned and result.rows.flags.writeable
        assert result.rows.astype(int).tolist() == [*rows.tolist(), [0, 0, 0]][: len(op.ids)]
        assert result.found.tolist() == (op.ids < 4).tolist()
    assert db.transport == "lane"


def test_threads_and_tasks_each_get_their_own_rows(server, remote):
    table, before = make(on_lane(remote), np.arange(6000).reshape(-1, 2)), lane_reads(server)

    async def tasks():
        async with hotrows.aio.connect(server.address, timeout=60) as db:
            await db.wait_ready()
            own = await db.table("T")
            return await asyncio.gather(*(own[key] for key in range(3000)))

    with ThreadPoolExecutor(32) as threads:
        for rows in (asyncio.run(tasks()), list(threads.map(table.__getitem__, range(3000)))):
            assert np.array_equal(rows, np.arange(6000).reshape(-1, 2))
    assert lane_reads(server) > before + 3000


def test_a_restart_brings_a_new_lane(device, way, tmp_path, listen):
    options = "--device", device, "--data", str(tmp_path), *listen
    with LocalServer(*options) as first:
        table = make(db := on_lane(connect(way, first.address, timeout=60)))
        assert table[1].tolist() == [3, 4]
    with LocalServer(*options) as second:
        until(lambda: table[1].tolist() == [3, 4] and db.transport == "lane")
        assert table[2].tolist() == [5, 6] and lane_reads(second)


def test_a_lane_needs_what_a_read_needs(way):
    tokens = {"HOTROWS_TOKEN": "full-0123456789ab", "HOTROWS_READ_TOKEN": "read-0123456789ab"}
    with LocalServer("--device", "cpu", **tokens) as server:
        make(hotrows.connect(server.address, token=tokens["HOTROWS_TOKEN"]))
        assert lane_header(server) is None
        stranger = connect(way, server.address, token="wrong")
        for _ in range(3):
            with pytest.raises(hotrows.Denied):
                first_row(stranger)
            time.sleep(0.02)
        reader = on_lane(connect(way, server.address, token=tokens["HOTROWS_READ_TOKEN"]))
        assert first_row(reader) == [3, 4] and lane_reads(server) == 1


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("localhost:50051", "localhost"),
        ("dns:///db.internal:1", "db.internal"),
        ("dns:db:1", "db"),
        ("dns:1", "dns"),
        ("[::1]:1", "::1"),
        ("ipv4:10.0.0.1:1", "10.0.0.1"),
        ("ipv4:10.0.0.1:1,10.0.0.2:1", None),
        ("unix:/run/hotrows", None),
        ("dns://10.0.0.53/db:1", None),
    ],
)
def test_the_lane_host_comes_from_the_address(address, host):
    with (
        pytest.raises(lane_frames.NoLane, match="not one host")
        if not host
        else contextlib.nullcontext()
    ):
        assert lane_host(Endpoint(address, "", None, True)) == host


@pytest.mark.parametrize(("listen", "dialled"), [("localhost", "[::1]"), ("[::1]", "localhost")])
def test_localhost_is_both_loopbacks_as_it_is_to_grpc(listen, dialled):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6")
    with LocalServer("--device", "cpu", "--listen", f"{listen}:0") as server:
        db = on_lane(hotrows.connect(server.address.replace(listen, dialled)))
        assert make(db)[1].tolist() == [3, 4] and lane_reads(server) == 1


def test_the_port_can_be_chosen():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for options, refusal in {
            ("--lane-port", port): f"port {port} is already in use on 127.0.0.1; .* --lane-port",
            ("--lane-port", "65536"): "--lane-port must be a port, 0 for any, or off, not '65536'",
        }.items():
            command = [*HOTROWS, "serve", "--in-memory", "--listen", "127.0.0.1:0", *options]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert done.returncode == 1 and re.search(refusal, done.stderr), done.stderr
    with LocalServer("--device", "cpu", HOTROWS_LANE_PORT=port) as server:
        assert offer_of(server).port == int(port)
        assert on_lane(hotrows.connect(server.address.replace("127.0.0.1", "localhost")))


@pytest.mark.parametrize(
    ("limit", "cores"), [("250000 100000\n", 2), ("max 100000\n", 64), ("9000000 100000\n", 64)]
)
def test_a_containers_cpu_limit_bounds_the_threads(tmp_path, monkeypatch, limit, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu.max").write_text(limit)
    assert _usable_cores(tmp_path / "cpu.max") == cores
    assert _usable_cores(tmp_path / "absent") == 64
