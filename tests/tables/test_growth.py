"""These tests check that tables grow during reads, and reject a whole write when they cannot."""

import contextlib
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import hotrows
from hotrows import Adagrad, Adam, Delete, Lookup, Normal, Pool, Put, Update
from support import contents, engine_of, need_whole_gpu, same_bits, until

MIB = 1 << 20


@pytest.mark.parametrize("placement", ["device", "host"])
def test_reads_see_whole_writes_while_a_table_grows(local, placement):
    table = local.create_table("t", dim=64, optimizer=Adagrad(1), placement=placement)
    each, writes, done = 5000, 50, threading.Event()  # Up to 64 MB: it moves, then grows in place.

    def read(seed):
        rng, versions = np.random.default_rng(seed), set()
        for _ in range(1_000_000):
            keys = rng.integers(each * writes, size=200)
            result = table.lookup(keys)
            assert (result.found == (keys < each * result.version)).all()
            assert (result.rows == result.found[:, None]).all()
            versions.add(result.version)
            if done.is_set():
                return versions

    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(read, seed) for seed in range(2)]
        try:
            for keys in np.arange(each * writes).reshape(writes, each):
                table.update(keys, -np.ones((each, 64), "f4"))
        finally:
            done.set()
        assert len(set.union(*(reader.result() for reader in readers))) > 2
    info = table.info()
    assert info.size == each * writes
    assert info.row_bytes == info.state_bytes <= 1.125 * info.size * 256
    assert info.index_bytes <= 48 * info.size
    table.update([0], [[-0.75] * 64])  # The first key's state came along: 1 + 0.75 / 1.25.
    np.testing.assert_allclose(table[0], 1.6, rtol=1e-6)


def draw_write(rng, spell):
    ids = spell(rng.integers(300, size=(rng.integers(1, 40), 3)))
    values = rng.normal(size=(len(ids), 5))
    return [
        Put("t", ids[:, 0], values),
        Update("t", ids[:, 0], values),
        Update("t", ids[:, 0], values),
        Pool("t", ids, mode="mean").backward(values),
        Pool("t", ids, mode="mean", missing="skip").backward(values),
        Lookup("t", ids[:1, 0], missing="error").backward(values[:1]),
        Delete("t", ids),
    ][rng.integers(7)]


@pytest.mark.parametrize("key_type", ["int64", "string"])
def test_queued_writes_give_the_same_bits_as_apart(local, key_type):
    settings = {"dim": 5, "dtype": "float16", "init": Normal(1), "optimizer": Adam(0.1)}
    table, engine = local.create_table("t", key_type=key_type, **settings), engine_of(local)
    rng = np.random.default_rng(0)
    writes = [draw_write(rng, lambda ids: ids.astype(key_type[:3])) for _ in range(80)]

    def write(op):
        with contextlib.suppress(hotrows.KeyNotFound):
            return local.write([op]) > 0

    engine.begin_write_barrier(60)
    with ThreadPoolExecutor(len(writes)) as threads:
        futures = []
        for op in writes:
            futures.append(threads.submit(write, op))
            until(lambda: engine.queued == len(futures))
        engine.end_write_barrier()
    together = table.to_numpy()
    if key_type == "int64":
        assert sum(engine.stats(True)["batch_requests"][1]) < len(writes)
    local.drop_table("t")
    local.create_table("t", key_type=key_type, **settings)
    assert [write(op) for op in writes] == [future.result() for future in futures]
    assert table.to_numpy()[0].tolist() == together[0].tolist()
    assert same_bits(table.to_numpy()[1], together[1])


@contextlib.contextmanager
def only_free(db, device, room):
    """Leave about this many bytes for tables."""
    if device == "cuda":
        need_whole_gpu()
        free = db._status().memory_free_bytes
        db.create_table("ballast", dim=256, num_rows=(free - room - 128 * MIB) // 1024)
        yield
        db.drop_table("ballast")
        return
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.slow
@pytest.mark.whole_gpu
def test_a_full_table_rejects_a_write_whole(local, device):
    table, other = local.create_table("t", dim=1024), local.create_table("other", dim=1)
    words = local.create_table("words", dim=1, key_type="string")
    each, room = 8000, 395 * MIB  # What is left over is too little for a write, but not for Python.

    def add(turn):
        # A bag's keys share one gradient, so the request takes no room to speak of.
        keys = np.arange(each)[None] + each * turn
        rows = Pool("t", keys).backward(np.full((1, 1024), -1, "f4"), lr=1)
        return local.write([Put("other", [turn], [[1]]), Put("words", [str(turn)], [[1]]), rows])

    add(0)
    threads, started = ThreadPoolExecutor(2), threading.Barrier(2)
    list(threads.map(started.wait, [60, 60]))  # Now, since their stacks take memory.
    with threads, only_free(local, device, room):
        with pytest.raises(hotrows.OutOfMemory, match="'t' does not fit.*more of.*delete keys"):
            for turn in range(1, 200):
                version, before = add(turn), table.info()
        assert table.info() == before and table.lookup([]).version == version
        assert len(table) == each * turn and len(other) == len(words) == turn
        assert len(table) * 4096 > 0.7 * room, "it needed room for a second copy"
        assert (table[[0, each * turn - 1]] == 1).all() and each * turn not in table

        # In one batch, the write that does not fit takes no other with it.
        engine = engine_of(local)
        engine.begin_write_barrier(60)
        refused, kept = threads.submit(add, turn), threads.submit(other.put, [-1], [[2]])
        until(lambda: engine.queued == 2)
        engine.end_write_barrier()
        assert isinstance(refused.exception(), hotrows.OutOfMemory)
        assert kept.result() == version + 1

        table.delete(np.arange(each))
        add(turn)
    add(turn + 1)
    assert len(table) == each * (turn + 1)
    assert contents(words) == {str(n): [1] for n in range(turn + 2)}
