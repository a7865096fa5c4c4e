"""These tests check that long work delays only the writes to its own tables, and can be stopped."""

import asyncio
import signal
import threading
import time

import numpy as np
import pytest
from sharing_support import WIDE_DIM, endless_pool, is_being_read, pooling, rows_read, wide_table

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import SGD, Lookup, Normal, Pool, Put, Update
from hotrows_server._engine.memory_cap import HEADROOM_BYTES
from support import connect, counts_of, engine_of, make, metric, on_lane, until

ONES = np.ones((1, WIDE_DIM), np.float32)


def test_every_kind_of_request_gets_its_turn_beside_four_long_pools(local, threads):
    wide, other = wide_table(local), make(local, [[1], [2]], "other")
    many = np.zeros(500_000, np.int64)
    with pooling(local, threads, wide, count=4, seconds=4):
        other.put([0], [[3]])
        other.put(many, np.full((len(many), 1), 4, np.float32))
        assert (other[many] == 4).all() and not wide[0].any()
        assert other.search([1], k=1).keys.tolist() == [[0]]
        assert local.compute("Neg", Lookup("other", [1])).tolist() == [[-2]]
        assert engine_of(local).failure() is None


def test_a_write_waits_for_a_long_read_of_its_table_but_holds_up_no_other(local, threads):
    wide, other, engine = wide_table(local), make(local, [[1]], "other"), engine_of(local)
    with pooling(local, threads, wide):
        both = threads.submit(local.write, [Put("wide", [0], ONES), Put("other", [0], [[7]])])
        until(lambda: engine.queued == 2)
        overtaking = other.put([0], [[2]])
        assert other.to_numpy()[1].tolist() == [[2]] and not wide[0].any()
        with pytest.raises(hotrows.Timeout, match="did not run"):
            wide.put([1], ONES, timeout=0.02)
        assert not both.done()
    assert both.result() == overtaking + 1
    assert other[0] == 7 and wide[0].all() and not wide[1].any()


def test_a_waiting_write_goes_before_the_next_long_read(local, threads):
    wide, engine = wide_table(local), engine_of(local)
    with pooling(local, threads, wide):
        write = threads.submit(wide.put, [0], ONES)
        until(lambda: engine.queued == 2)
        read = threads.submit(wide.pool, np.zeros((1, 40_000), np.int64))
        until(lambda: engine.queued == 3)
    assert read.result().version == write.result() and (read.result().rows == 40_000).all()


def test_a_long_read_gets_its_turn_among_writes_to_all_its_tables(local, threads):
    tables = [wide_table(local, name) for name in "ab"]
    stop = threading.Event()

    def write(table):
        while not stop.is_set():
            table.put(np.arange(200), ONES.repeat(200, 0))

    writers = [threads.submit(write, table) for table in tables * 2]
    try:
        until(lambda: all(table[0].all() for table in tables))
        results = local.read([Pool(name, np.zeros((1, 5000), int)) for name in "ab"], timeout=60)
    finally:
        stop.set()
    assert all((result.rows == 5000).all() for result in results)
    assert [writer.exception() for writer in writers] == [None] * 4


def test_writes_and_exports_pass_a_large_write_to_another_table(local, threads):
    keyed = local.create_table("keyed", dim=64, init=Normal(1), placement="host")
    other, engine = make(local, [[0]], "other"), engine_of(local)
    keys, gradients = np.arange(1_000_000).reshape(1000, -1), np.ones((1000, 64), np.float32)
    large = threads.submit(local.write, [Pool("keyed", keys).backward(gradients)])
    until(lambda: engine.queued or large.done())
    passed = 0
    while len(keyed) == 0 and not large.done():
        other.put([0], [[passed]])
        assert other.to_numpy()[1] == passed
        passed += 1
    assert passed > 3 and large.result() and len(keyed) == keys.size


def test_small_requests_pass_three_huge_writes_and_all_that_waits_for_those(device, local, threads):
    if device == "cuda":
        pytest.skip("a GPU applies any write within milliseconds")
    # A loaded table has no spare slot, so any put to it might make it grow.
    full = local.load("full", np.ones((10, 1), np.float32), keys=np.arange(10))
    tables = [local.create_table(name, dim=WIDE_DIM, num_rows=16) for name in "xyz"]
    bag = np.arange(2**19)[None] % 16
    huge = [threads.submit(local.write, [Pool(t.name, bag).backward(ONES)]) for t in tables]
    until(lambda: all(counts_of(local, table)["steps"] for table in tables))  # They are applying.
    waiting = [threads.submit(tables[0].to_numpy), threads.submit(local.load, "new", ONES)]
    until(lambda: engine_of(local).queued == 5)
    full.put([3], [[7]])
    assert full.to_numpy()[1][3] == 7
    assert not any(each.done() for each in huge)
    assert not any(each.exception() for each in huge + waiting)


def test_a_write_that_may_rebuild_a_dictionary_shares_no_batch_with_other_tables(local, threads):
    other, engine = make(local, [[0]]), engine_of(local)
    words = local.create_table("words", dim=1, key_type="string")
    batches_with_spare_slots = set()
    for first in range(0, 20_000, 100):
        before = counts_of(local, words), sum(engine.stats(True)["batch_requests"][1])
        keys = [str(n) for n in range(first, first + 100)]
        engine.begin_write_barrier(60)
        puts = [threads.submit(words.put, keys, np.ones((100, 1)))]
        puts.append(threads.submit(other.put, [0], [[1]]))
        until(lambda: engine.queued == 2)
        engine.end_write_barrier()
        assert all(put.result() for put in puts)
        if all(
            counts_of(local, words)[part] == before[0][part]
            for part in ("row_bytes", "index_bytes")
        ):
            batches_with_spare_slots.add(sum(engine.stats(True)["batch_requests"][1]) - before[1])
    assert batches_with_spare_slots == {1, 2}


def test_a_stopping_engine_grows_no_table(local):
    table = local.create_table("T", dim=8, num_rows=1000, optimizer=hotrows.Adam())
    engine_of(local).stop_growing()
    with pytest.raises(hotrows.Unavailable, match="stopping"):
        table.update([0], np.ones((1, 8)))
    assert table.info().state_bytes == 0 and table.put([0], np.ones((1, 8)))


def test_large_writes_that_fit_only_one_at_a_time_all_succeed(local, threads):
    tables = [local.create_table(name, dim=1, num_rows=10, optimizer=SGD(lr=1)) for name in "abc"]
    # A GPU needs about 90 MiB of scratch memory for each of these writes.
    engine_of(local).limit_memory(HEADROOM_BYTES + (32 << 20), 0)
    ids = np.zeros((1, 900_000), np.int64)

    def train(table):
        for _ in range(5):
            local.write([Pool(table.name, ids).backward([[-1]])])
        return table[0].item()

    assert list(threads.map(train, tables)) == [5 * ids.size] * 3


def test_a_long_read_stops_at_its_deadline(local):
    wide = wide_table(local)
    with pytest.raises(hotrows.Timeout, match="stopped at its deadline"):
        endless_pool(wide, timeout=0.5)
    assert rows_read(local, wide) < 2**22 and engine_of(local).queue_load == (0, 0)
    assert wide.put([0], ONES) and wide[0].all()


def test_a_long_read_of_absent_keys_stops_at_its_deadline(local):
    table = local.create_table("T", dim=WIDE_DIM, init=Normal(1))
    with pytest.raises(hotrows.Timeout, match="deadline"):
        table.pool(np.arange(2**22).reshape(-1, 4096), timeout=0.1)
    assert table.put([0], ONES) and table[0].all()


def test_a_large_write_that_times_out_while_it_is_prepared_changes_nothing(device, local):
    if device == "cuda":
        pytest.skip("a GPU prepares any write within milliseconds")
    table = local.create_table("T", dim=1)
    keys = np.arange(20_000_000).reshape(1, -1)
    with pytest.raises(hotrows.Timeout):
        local.write([Pool("T", keys).backward([[1]])], timeout=0.6)
    assert len(table) == 0 and table.put([1], [[1]]) and len(table) == 1


def test_ctrl_c_stops_a_long_read(local, threads):
    wide = wide_table(local)
    threads.submit(lambda: (is_being_read(local, wide), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        endless_pool(wide, timeout=60)
    assert rows_read(local, wide) < 2**22 and engine_of(local).queue_load == (0, 0)


def misses(server):
    return metric(server, "hotrows_cache_reads_total", table="wide", result="miss")


@pytest.mark.parametrize("call", ["pool", "search", "compute"])
@pytest.mark.parametrize("lanes", [False, True])
def test_a_long_read_stops_when_its_caller_goes(server, lanes, call):
    bag = Pool("wide", np.arange(2**22)[None] % 1024)

    async def scenario():
        async with hotrows.aio.connect(server.address, timeout=120, lanes=lanes) as db:
            wide = await wide_table(db)
            calls = {
                "pool": lambda: db.read([bag]),
                "search": lambda: wide.search(bag),
                "compute": lambda: db.compute("Neg", bag),
            }
            running = asyncio.ensure_future(calls[call]())
            await asyncio.to_thread(until, lambda: misses(server) > 0)
            running.cancel()
            await wide.put([0], ONES)  # This waits until the read has ended.

    asyncio.run(scenario())
    assert misses(server) < 2**22


@pytest.mark.parametrize("transport", ["grpc", "lane", "workers"])
def test_a_drain_ends_a_long_read_and_the_write_that_waits_for_it(device, threads, transport):
    workers = "2" if transport == "workers" else "1"
    with LocalServer("--device", device, "--drain-seconds", "0.1", "--workers", workers) as server:
        db = connect(transport, server.address, timeout=3)
        wide = wide_table(on_lane(db) if transport == "lane" else db)
        threads.submit(endless_pool, wide, timeout=600)
        until(lambda: misses(server) > 0)
        threads.submit(wide.put, [0], ONES)
        until(lambda: metric(server, "hotrows_queue_requests") == 2)
        server.stop()
        log = server.log()
        db.close()
    assert server.process.returncode == 0 and "Traceback" not in log
    assert "cutting off" in log


@pytest.mark.parametrize("transport", ["lane", "grpc", "workers"])
def test_a_request_that_a_drain_cuts_off_is_logged_as_slow(device, threads, transport):
    workers = "2" if transport == "workers" else "1"
    options = "--drain-seconds", "0.1", "--slow-request-seconds", "0.1", "--workers", workers
    with LocalServer("--device", device, *options) as server:
        db = connect(transport, server.address, timeout=3)
        wide = wide_table(on_lane(db) if transport == "lane" else db)
        threads.submit(endless_pool, wide, timeout=600)
        until(lambda: misses(server) > 0)
        server.stop()
        log = server.log()
        db.close()
    assert log.count("slow request: op=pool") == 1, log


@pytest.mark.parametrize("logged", [False, True])
def test_every_read_sees_exactly_the_writes_up_to_its_version(device, threads, tmp_path, logged):
    """Small and large writes apply out of order here, beside all kinds of reads."""
    sizes = {"a": 4, "b": 4, "large": 3000, "larger": 6000}
    groups = [["a"], ["b"], ["large"], ["larger"], ["a", "large"], ["b", "a"]]
    writes, reads, stop = [], [], threading.Event()

    def add_one(name):
        return Update(name, np.arange(sizes[name]), np.full((sizes[name], 512), -1, np.float32))

    def write(names):
        ops = [add_one(name) for name in names]
        while not stop.is_set():
            writes.append((db.write(ops), names))
            time.sleep(0.001)

    def read(seed):
        rng = np.random.default_rng(seed)
        while not stop.is_set():
            names = rng.permutation(list(sizes))[: rng.integers(1, 4)].tolist()
            acknowledged = writes[-1][0] if writes else 0
            if seed % 4 == 0:  # Each of these ops takes several slices.
                results = db.read([Pool(n, np.arange(65_536)[None] % sizes[n]) for n in names])
                values = [result.rows / 65_536 for result in results]
            elif seed % 4 == 1:
                names, query = names[:1], np.eye(1, 512, dtype=np.float32)
                results = [db.table(names[0]).search(query.repeat(70, 0), k=4)]
                values = [results[0].scores]
            else:
                results = db.read([Lookup(name, [0, sizes[name] - 1]) for name in names])
                values = [result.rows for result in results]
            assert results[0].version >= acknowledged
            for name, value in zip(names, values, strict=True):
                reads.append((seed % 4, name, results[0].version, np.unique(value).tolist()))
            time.sleep(0.001)

    with hotrows_server.open(tmp_path if logged else None, device=device) as db:
        for name, rows in sizes.items():
            db.create_table(name, dim=512, num_rows=rows, placement="host", optimizer=SGD(lr=1))
        clients = [threads.submit(write, names) for names in groups]
        clients += [threads.submit(read, seed) for seed in range(8)]

        def enough():
            long_reads = sum(kind == 0 for kind, *_ in list(reads))
            return (long_reads >= 30 and len(writes) >= 150) or any(c.done() for c in clients)

        try:
            until(enough, 120)
        finally:
            stop.set()
        for client in clients:
            client.result()
    first = min(writes)[0]
    assert sorted(version for version, _ in writes) == list(range(first, first + len(writes)))
    versions = {name: sorted(v for v, names in writes if name in names) for name in sizes}
    for _, name, version, values in reads:
        assert values == [np.searchsorted(versions[name], version, side="right")]
    if logged:
        with hotrows_server.open(tmp_path, device=device) as db:
            for name in sizes:
                assert (db.table(name).to_numpy()[1] == len(versions[name])).all()
