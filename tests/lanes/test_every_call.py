"""These tests check that every kind of call behaves on a lane as it does on gRPC."""

import asyncio
import contextlib

import numpy as np
import pytest
from lane_support import both_clients, change_offers, lane_requests, start

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import Delete, Lookup, Pool, Put, Update
from support import HoldableServer, T, connect, make, metric, on_lane, rows_of, until
from tiny_models import times

TOKENS = {"HOTROWS_TOKEN": "full-0123456789ab", "HOTROWS_READ_TOKEN": "read-0123456789ab"}
DURATIONS, DENSE_TASKS = "hotrows_request_duration_seconds_count", "hotrows_compute_requests"
ONE = {"input": np.ones((1, 1), np.float32)}


@pytest.fixture
def client():
    """Yield a function that returns a new client once it has a lane."""
    with contextlib.ExitStack() as clients:

        def open_one(way, server, **options):
            db = connect(way, server.address, timeout=60, **options)
            return on_lane(clients.enter_context(contextlib.closing(db)))

        yield open_one


@both_clients
def test_every_kind_of_call_goes_by_lane_and_is_counted(server, way, client):
    db = client(way, server)
    table, keyed = make(db), db.create_table("K", dim=2)
    model = db.load_model("double", times(2))
    calls = {
        "lookup": lambda: table[1].tolist() == [3, 4],
        "pool": lambda: table.pool([[0, 1]]).rows.tolist() == [[4, 6]],
        "read": lambda: len(db.read([Lookup("T", 0), Pool("T", [[1]])])) == 2,
        "put": lambda: keyed.put([1], [[1, 1]]) == keyed.lookup([1]).version,
        "update": lambda: keyed.update([1], [[1, 1]]) == keyed.lookup([1]).version,
        "delete": lambda: keyed.delete([1]) == keyed.lookup([1]).version,
        "write": lambda: db.write([Put("K", [2], [[1, 1]]), Update("T", [0], [[0, 0]])]) > 0,
        "search": lambda: table.search([1, 1], k=2).keys.tolist() == [[3, 2]],
        "run_model": lambda: model.run(ONE)["output"].item() == 2,
        "compute": lambda: db.compute("Neg", Lookup("T", [1])).tolist() == [[-3, -4]],
    }
    for op, is_right in calls.items():
        by_lane, timed = lane_requests(server, op=op), metric(server, DURATIONS, op=op)
        assert is_right(), op
        assert lane_requests(server, op=op) == by_lane + 1, op
        assert metric(server, DURATIONS, op=op) == timed + 1, op


@both_clients
def test_errors_are_those_of_grpc_and_are_counted(server, way, client):
    db, by_grpc = client(way, server), connect("grpc", server.address, timeout=60)
    make(db)
    db.load_model("double", times(2))
    for call in (
        lambda db: db.write([Delete("absent", [1])]),
        lambda db: db.write([Put("T", [0, 4], [[9, 9], [9, 9]])]),
        lambda db: db.table("T").search([1, 2, 3]),
        lambda db: db.model("double").run({"wrong": ONE["input"]}),
        lambda db: db.compute("Nonsense", [1.0]),
    ):
        with pytest.raises(hotrows.Error) as expected:
            call(by_grpc)
        name = expected.type.__name__
        by_lane, errors = lane_requests(server), metric(server, "hotrows_errors_total", error=name)
        with pytest.raises(expected.type) as raised:
            call(db)
        assert (str(raised.value), vars(raised.value)) == (
            str(expected.value),
            vars(expected.value),
        )
        assert lane_requests(server) == by_lane + 1
        assert metric(server, "hotrows_errors_total", error=name) == errors + 1
    assert rows_of(db.table("T")) == T
    by_grpc.close()


@pytest.mark.parametrize("cause", ["read token", "read-only"])
def test_a_lane_that_may_only_read_cannot_write(cause, client, tmp_path):
    data = "--device", "cpu", "--data", str(tmp_path)
    with hotrows_server.open(tmp_path, device="cpu") as local:
        make(local)
    options = ["--read-only"] * (cause == "read-only")
    token = TOKENS["HOTROWS_TOKEN" if options else "HOTROWS_READ_TOKEN"]
    with LocalServer(*data, *options, **TOKENS) as server:
        denials = []
        for way in ("lane", "aio_lane"):
            table = client(way, server, token=token).table("T")
            version, lanes = table.lookup([0]).version, metric(server, "hotrows_lanes")
            for count in (1, 100_000):  # The server must skip the body of the larger one.
                before = lane_requests(server)
                with pytest.raises(hotrows.Denied, match=cause) as denied:
                    table.put(np.zeros(count, int), np.ones((count, 2), np.float32))
                denials.append(str(denied.value))
                assert table.search([1, 1], k=1).version == version
                assert lane_requests(server) == before + 2
            assert rows_of(table) == T and metric(server, "hotrows_lanes") == lanes
        assert metric(server, "hotrows_errors_total", error="Denied") == 4
        assert metric(server, "hotrows_disconnects_total") == 0
        server.wait_for(rf"denied \S+: .*{cause}", 30)
        by_grpc = hotrows.connect(server.address, token=token, lanes=False)
        with by_grpc, pytest.raises(hotrows.Denied) as denied:
            by_grpc.table("T").put([0], [[1, 1]])
        assert denials == [str(denied.value)] * 4


def endless_search(db):
    """Return a table, and queries for it that take far longer than any test."""
    return db.create_table("big", dim=1, num_rows=4_000_000), np.ones((1_500_000, 1), np.float32)


def reads_run(server):
    return metric(server, "hotrows_batch_requests_count", kind="read")


@pytest.mark.parametrize("ending", ["lane", "aio_lane", "cancel"])
def test_a_search_stops_when_its_caller_gives_up(server, client, ending):
    db = client("aio_lane" if ending == "cancel" else ending, server)
    (table, queries), before = endless_search(db), reads_run(server)
    if ending == "cancel":
        cancelled = metric(server, "hotrows_errors_total", error="Cancelled")
        search = start(table._inner.search(queries, k=1))
        until(lambda: reads_run(server) > before)
        search.cancel()
        until(lambda: metric(server, "hotrows_errors_total", error="Cancelled") == cancelled + 1)
    else:
        with pytest.raises(hotrows.Timeout):
            table.search(queries, k=1, timeout=0.2)
    # A search that still ran would hold this write back.
    assert table.put([7], [[1]]) == table.search([1], k=1).version
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def test_a_run_whose_caller_gives_up_leaves_the_queue(holdable, client, threads):
    db = client("lane", holdable)
    db.load_model("double", times(2))
    holdable.order("hold-ops")
    ahead = threads.submit(db.compute, "Neg", [1.0])
    until(lambda: metric(holdable, DENSE_TASKS) == 1)
    for way in ("lane", "aio_lane"):
        with pytest.raises(hotrows.Timeout):
            client(way, holdable).model("double").run(ONE, timeout=0.1)
        until(lambda: metric(holdable, DENSE_TASKS) == 1)
    run = start(client("aio_lane", holdable).model("double")._inner.run(ONE))
    until(lambda: metric(holdable, DENSE_TASKS) == 2)
    run.cancel()
    until(lambda: metric(holdable, DENSE_TASKS) == 1)
    holdable.order("release-ops")
    assert ahead.result().item() == -1 and db.model("double").run(ONE)["output"].item() == 2
    assert metric(holdable, "hotrows_model_seconds_count") == 1
    until(lambda: metric(holdable, "hotrows_queue_bytes") == 0)


def test_a_drain_finishes_the_calls_that_have_begun(client, threads, monkeypatch):
    change_offers(monkeypatch, max_parts=1)  # Otherwise the large search would open more lanes.
    with HoldableServer("--device", "cpu", "--drain-seconds", "120") as server:
        first = client("lane", server)
        first.load_model("double", times(2))
        # The writes wait for this search, the other searches wait for the writes, and the runs wait
        # for the held op.
        (big, queries), before = endless_search(first), reads_run(server)
        threads.submit(big.search, queries, k=1)
        until(lambda: reads_run(server) > before)
        server.order("hold-ops")

        def begin(call, *arguments, **options):
            queued = metric(server, "hotrows_queue_bytes")
            future = threads.submit(call, *arguments, **options)
            until(lambda: metric(server, "hotrows_queue_bytes") > queued)
            return future

        op = begin(client("lane", server).compute, "Neg", [1.0])
        calls = [
            [
                begin(client(way, server).table("big").put, [3], [[5]]),
                begin(client(way, server).table("big").search, [1], k=1),
                begin(client(way, server).model("double").run, ONE),
            ]
            for way in ("lane", "aio_lane")
        ]
        client("lane", server)
        until(lambda: metric(server, "hotrows_lanes") == 9)
        server.process.terminate()
        until(lambda: metric(server, "hotrows_lanes") == 8)  # The idle lane is closed at once.
        first.close()
        server.order("release-ops")
        assert op.result().item() == -1
        for write, search, run in calls:
            assert write.result() and search.result().keys.tolist() == [[3]]
            assert run.result()["output"].item() == 2
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()


def test_slow_asyncio_writes_do_not_hold_up_reads():
    writes = 200  # This is more than the lanes that one client may have.

    async def scenario(server):
        async with hotrows.aio.connect(server.address, timeout=120) as db:
            table = await db.create_table("T", dim=1, num_rows=1, optimizer=hotrows.SGD(lr=1))
            await asyncio.to_thread(until, lambda: db.transport == "lane")
            await asyncio.to_thread(server.hold)
            waiting = asyncio.gather(*(table.update([0], [[-1]]) for _ in range(writes)))
            await asyncio.to_thread(server.wait_for_queue, writes)
            before = lane_requests(server, op="lookup")
            assert not np.any(await asyncio.gather(*(table[0] for _ in range(300))))
            assert lane_requests(server, op="lookup") == before + 300
            await asyncio.to_thread(server.release)
            assert len(set(await waiting)) == writes == (await table[0]).item()
            assert lane_requests(server, op="update") > 0

    with HoldableServer("--device", "cpu") as server:
        asyncio.run(scenario(server))
