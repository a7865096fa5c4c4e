"""These tests check how a search runs alongside other requests."""

import asyncio
import contextlib
import signal
import threading

import numpy as np
import pytest

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import Lookup, Put
from hotrows_server._engine.memory_cap import HEADROOM_BYTES
from support import counts_of, engine_of, make, metric, until

ROWS = 4_000_000
DURATIONS, QUEUED = "hotrows_request_duration_seconds_count", "hotrows_queue_requests"


def endless(table, **options):
    """Far more work than any device does while a test runs."""
    return table.search(np.ones((1_500_000, 1), np.float32), k=1, metric="l2", **options)


def reads_of(db):
    return sum(engine_of(db).stats(writes=False)["batch_requests"][1])


@contextlib.contextmanager
def searching(db, threads, search=endless):
    """Yield a table that a search is holding. Dropping the table ends that search."""
    table, before = db.create_table("searched", dim=1, num_rows=ROWS), reads_of(db)
    running = threads.submit(search, table, timeout=60)
    until(lambda: reads_of(db) > before)
    try:
        yield table
        assert not running.done()
    finally:
        db.drop_table("searched")
    assert isinstance(running.exception(), hotrows.NotFound)


def test_lookups_pass_a_search_and_the_write_that_waits_for_it(server):
    def reads_run():
        return metric(server, "hotrows_batch_requests_count", kind="read")

    async def scenario():
        async with hotrows.aio.connect(server.address, timeout=120) as db:
            table = await db.create_table("t", dim=1, num_rows=ROWS)
            before, searches = reads_run(), metric(server, DURATIONS, op="search")
            search = asyncio.ensure_future(endless(table))
            await asyncio.to_thread(until, lambda: reads_run() > before)
            write = asyncio.ensure_future(table.put([0], [[1]]))
            await asyncio.to_thread(until, lambda: metric(server, QUEUED) >= 1)
            for ids in [[0]] * 20 + [np.zeros(1_000_000, np.int64)]:
                assert not (await table.lookup(ids)).rows.any()
            assert not search.done() and not write.done()
            search.cancel()  # This stops the search on the server too.
            assert await write == (await table.search([1], k=1)).version
            assert metric(server, DURATIONS, op="search") == searches + 2
            await asyncio.to_thread(until, lambda: metric(server, "hotrows_queue_bytes") == 0)

    asyncio.run(scenario())


def test_a_search_stops_at_its_deadline(local):
    table = local.create_table("t", dim=1, num_rows=ROWS)
    with pytest.raises(hotrows.Timeout, match="deadline"):
        endless(table, timeout=0.2)
    table.put([7], [[1]], timeout=30)
    assert table.search([1], k=1).keys.tolist() == [[7]]
    assert engine_of(local).queue_load == (0, 0)


def test_short_searches_pass_several_long_ones(local, threads):
    small = make(local, [[1], [2]], "small")
    with searching(local, threads) as table:
        before = reads_of(local)
        others = [threads.submit(endless, table, timeout=60) for _ in range(3)]
        until(lambda: reads_of(local) == before + 3)
        assert small.search([1], k=1).keys.tolist() == [[1]]
        assert table.search([1], k=1).keys.tolist() == [[0]]
    assert all(isinstance(each.exception(), hotrows.NotFound) for each in others)


def test_loads_pass_a_search(local, threads):
    rows = np.arange(6000, dtype=np.float32).reshape(-1, 2)
    with searching(local, threads):
        assert (local.load("dense", rows).lookup([2999]).rows == rows[-1]).all()
        with local.publish("release") as draft:
            draft.load("keyed", rows, keys=[f"k{n}" for n in range(3000)])
        assert (local.table("keyed").lookup(["k7"]).rows == rows[7]).all()


def test_a_cache_fills_during_a_search(local, threads):
    cached = local.create_table("c", dim=4, num_rows=1000, placement="host", cache_bytes=1 << 16)

    def hit():
        cached.lookup(np.tile(np.arange(50), 200))
        return counts_of(local, cached)["cache_hits"] > 0

    with searching(local, threads):
        until(hit)


@pytest.mark.parametrize("logged", [False, True])
def test_only_writes_to_the_searched_table_wait(device, threads, tmp_path, logged):
    with hotrows_server.open(tmp_path if logged else None, device=device) as db:
        other = db.create_table("other", dim=1)
        with searching(db, threads) as table:
            with pytest.raises(hotrows.Timeout, match="did not run"):
                db.write([Put("other", [1], [[1]]), Put("searched", [1], [[1]])], timeout=0.05)
            other.put([2], [[2]])
            assert not table[1].any()
        assert other.to_numpy()[0].tolist() == [2]
    if logged:
        with hotrows_server.open(tmp_path, device=device) as db:
            assert db.table("other").to_numpy()[0].tolist() == [2]


def test_a_waiting_write_goes_before_the_next_search(local, threads):
    table, engine = local.create_table("t", dim=1, num_rows=ROWS), engine_of(local)
    before = reads_of(local)
    first = threads.submit(endless, table, timeout=2)
    until(lambda: reads_of(local) > before)
    write = threads.submit(table.put, [9], [[5]])
    until(lambda: engine.queued == 1)
    second = table.search([1], k=1)
    assert isinstance(first.exception(), hotrows.Timeout)
    assert (second.version, second.scores) == (write.result(), [[5]])


def test_a_dropped_table_is_freed_though_it_was_being_searched(local, threads):
    # The cap has room for one such table, but not for two.
    engine_of(local).limit_memory(HEADROOM_BYTES + (110 << 20), 0)
    shape = {"dim": 1, "num_rows": 4 * ROWS}
    table = local.create_table("t", **shape)
    for _ in range(3):
        before = reads_of(local)
        search = threads.submit(table.search, np.ones((100_000, 1)), k=1, timeout=60)
        until(lambda before=before: reads_of(local) > before)
        with pytest.raises(hotrows.OutOfMemory):
            local.create_table("second", **shape)
        local.drop_table("t")
        local.create_table("second", **shape)
        assert isinstance(search.exception(), hotrows.NotFound)
        local.drop_table("second")
        table = local.create_table("t", **shape)


def test_a_search_outlives_the_table_of_its_queries(local, threads):
    def of_users(table, **options):
        return table.search(Lookup("users", np.zeros(1_500_000, np.int64)), k=1, **options)

    make(local, [[1]], "users")
    with searching(local, threads, of_users) as table:
        local.drop_table("users")
        with pytest.raises(hotrows.Timeout):  # The search still holds its own table.
            table.put([0], [[1]], timeout=0.05)


def test_a_running_search_starts_over_on_a_new_table(local, threads):
    table, before = local.create_table("t", dim=1, num_rows=ROWS), reads_of(local)
    search = threads.submit(endless, table, timeout=60)
    until(lambda: reads_of(local) > before)
    local.load("t", np.array([[5], [1]], np.float32), replace=True)
    assert (search.result().keys == 1).all()


def test_ctrl_c_stops_a_search_before_its_handler_runs(local, threads):
    table, versions = local.create_table("t", dim=1, num_rows=ROWS), []

    def handler(*_):
        versions.append(table.put([0], [[1]], timeout=10))
        if len(versions) == 2:  # The first time, the search starts over.
            raise KeyboardInterrupt

    def press_twice(before):
        for tries in (1, 2):
            until(lambda tries=tries: reads_of(local) >= before + tries)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    try:
        threads.submit(press_twice, reads_of(local))
        with pytest.raises(KeyboardInterrupt):
            endless(table, timeout=60)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert engine_of(local).queue_load == (0, 0)


def test_workers_cut_a_search_off_without_an_error_in_the_log(device):
    async def scenario(server):
        async with hotrows.aio.connect(server.address, timeout=60) as db:
            table = await db.create_table("t", dim=1, num_rows=ROWS)
            search = asyncio.ensure_future(endless(table))
            await asyncio.to_thread(until, lambda: metric(server, "hotrows_queue_bytes") > 0)
            await asyncio.to_thread(server.stop)
            search.cancel()

    with LocalServer("--device", device, "--workers", "2", "--drain-seconds", "0.1") as server:
        asyncio.run(scenario(server))
        log = server.log()
    assert "cutting off 1 unfinished" in log and "ERROR" not in log and "Traceback" not in log


def test_queries_and_rows_are_of_one_version(local, threads):
    items, users = make(local, np.zeros((3000, 1)), "items"), make(local, [[0]], "users")
    first, stop = users.put([0], [[0]]), threading.Event()

    def write():
        step = 0
        while not stop.is_set():
            step += 1
            rows = np.full((3000, 1), step)
            local.write([Put("items", np.arange(3000), rows), Put("users", [0], [[step]])])

    writer, versions = threads.submit(write), set()
    try:
        while len(versions) < 30 and not writer.done():
            # There are more queries than one pass over the table can take.
            hits = items.search(Lookup("users", [0] * 130), k=3)
            assert (hits.scores == np.float32(hits.version - first) ** 2).all()
            versions.add(hits.version)
    finally:
        stop.set()
    writer.result()


def test_a_search_follows_a_table_that_is_replaced(local, threads):
    def load(step):
        return local.load("t", np.full((50, 1), step, np.float32), replace=True)

    table = load(1)
    loader = threads.submit(lambda: [load(step) for step in range(2, 30)])
    while not loader.done():
        hits = table.search(Lookup("t", [0]), k=50, metric="l2")
        assert hits.counts == [50] and not hits.scores.any()
    loader.result()
    assert table.search([1], k=1).scores == [[29]]
