"""These tests check that concurrent reads, writes and drops stay atomic and isolated."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hotrows import SGD, InvalidRequest, Lookup, NotFound, Pool, Update
from support import make, until

pytestmark = pytest.mark.heavy


def run_all(*tasks):
    with ThreadPoolExecutor(len(tasks)) as threads:
        return [future.result() for future in [threads.submit(task) for task in tasks]]


def run_beside(workers, watchers):
    """Run each watcher repeatedly until the workers finish, and return the workers' results."""
    done = threading.Event()

    def work():
        try:
            return run_all(*workers)
        finally:
            done.set()

    def watch(watcher):
        for _ in range(1_000_000):
            watcher()
            if done.is_set():
                return

    return run_all(work, *(lambda w=watcher: watch(w) for watcher in watchers))[0]


@pytest.mark.parametrize(("rows", "writes"), [(64, 100), (6000, 15)])
@pytest.mark.floats
def test_16_readers_see_whole_writes_and_4_writers_lose_none(db, owners, rows, writes):
    """With shards, this holds for each shard's own rows and version, as docs/scaling.md says."""
    a = db.create_table("a", dim=64, num_rows=rows, optimizer=SGD(lr=1))
    b = db.create_table("b", dim=5, num_rows=rows, dtype="float16", optimizer=SGD(lr=1))
    ids = np.arange(rows)
    step = [
        Update("a", ids, -np.ones((rows, 64), "f4")),
        Update("b", ids, -np.ones((rows, 5), "f4")),
    ]
    start, owner = np.atleast_1d(db.write([])), owners(ids)
    acknowledged, seen = [start], set()

    def writer():
        for turn in range(writes):
            # Wait for the readers in each third of the run. Otherwise the writers could finish
            # before any reader had started.
            until(lambda turn=turn: len(seen) > 3 * turn // writes)
            acknowledged.append(np.atleast_1d(db.write(step)))

    def reader():
        at_least = acknowledged[-1]
        *looked, pooled = db.read(
            [Lookup("a", ids), Lookup("b", ids), Pool("a", [[0, rows - 1]], mode="max")]
        )
        version = np.atleast_1d(pooled.version)
        assert (version >= at_least).all()
        expected = (version - start)[owner]
        for result in looked:
            assert (result.rows == expected[:, None]).all()
        assert (pooled.rows == expected[[0, -1]].max()).all()
        seen.add(pooled.version)

    def scanner():
        found = a.to_numpy()[1]
        assert all(len(np.unique(found[owner == shard])) == 1 for shard in set(owner))

    run_beside([writer] * 4, [reader] * 16 + [scanner])
    assert (np.sort(np.subtract(acknowledged, start).T) == np.arange(4 * writes + 1)).all()
    assert (a[ids] == 4 * writes).all() and (b[ids] == 4 * writes).all()
    assert len(seen) > 2, "reads and writes did not overlap"


@pytest.mark.floats
def test_bad_requests_hurt_no_others(db):
    table = make(db, optimizer=SGD(lr=1))

    def good():
        for _ in range(50):
            table.update([0], [[-1, -1]])
            assert table[1].tolist() == [3, 4]

    def bad():
        with pytest.raises(InvalidRequest):
            table.update([0, 1], [[9, 9], [np.nan, 9]])
        with pytest.raises((InvalidRequest, KeyError)):
            table[[1, 4]]

    run_beside([good] * 4, [bad] * 4)
    assert table[0].tolist() == [201, 202]


@pytest.mark.floats
def test_a_table_can_be_dropped_while_in_use(db, owners):
    table = make(db, np.ones((2000, 256)))
    ids = np.arange(2000)
    owner, served, refused = owners(ids), [], []

    def wait_for_another(outcomes):
        so_far = len(outcomes)
        until(lambda: len(outcomes) > so_far)

    def replace():
        for turn in range(8):
            # The waits ensure that the callers see the table both present and absent, however the
            # threads are scheduled.
            wait_for_another(served)
            db.drop_table("T")
            # In the other iterations, the table may be dropped and created again while one request
            # is in flight.
            if turn % 2:
                wait_for_another(refused)
            make(db, np.ones((2000, 256)))

    def use():
        try:
            rows = table.lookup(ids).rows
            for shard in set(owner):  # A new table is zeros until it has been filled.
                assert set(np.unique(rows[owner == shard])) in ({0}, {1})
            table.update(ids, np.zeros((2000, 256), "f4"))
        except NotFound:
            refused.append(True)
        else:
            if rows.all():
                served.append(True)

    run_beside([replace], [use] * 3)
    assert (table[ids] == 1).all()
