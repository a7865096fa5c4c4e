"""A search beside other requests."""

import asyncio
import threading

import numpy as np
import pytest

import hotrows
from hotrows import Lookup, Put
from support import engine_of, make, metric, until

ROWS = 4_000_000
DURATIONS, QUEUED = "hotrows_request_duration_seconds_count", "hotrows_queue_requests"


def endless(table, **options):
    """Far more work than any device does while a test runs."""
    return table.search(np.ones((1_500_000, 1), np.float32), k=1, metric="l2", **options)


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
            search.cancel()  # Which stops it on the server too.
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
            # More queries than one pass over the table takes.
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
