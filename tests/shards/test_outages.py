"""These tests cover a cluster in which a shard is down, slow or full."""

import asyncio
import os
import re
import shutil
import signal
import socket

import numpy as np
import pytest
from shard_support import alone, command

import hotrows
from examples.local_server import LocalShards
from hotrows import SGD, NotFound, OutcomeUnknown, Unavailable, Update
from hotrows._shards import scans
from hotrows._shards.layouts import LayoutCache
from hotrows._wire.grpc_calls import CallFailed
from support import HoldableServer, T, connect, make, metric, rows_of, until

STEP = [Update("T", [0, 1, 2], np.ones((3, 2)))]
STEPPED = [[0, 1], [2, 3], [4, 5], [7, 8]]


@pytest.fixture(scope="module")
def kept(device, tmp_path_factory):
    data = tmp_path_factory.mktemp("shards")
    options = "--device", device, "--cluster", "ours", "--max-queue", "8"
    with LocalShards(3, *options, data=data, server=HoldableServer) as shards:
        shards.data = data
        yield shards


@pytest.fixture(params=["lane", "aio"])
def db(kept, request):
    db = connect(request.param, kept.address, timeout=60)
    make(db, optimizer=SGD(lr=1))
    yield db
    for name in db.tables():
        db.drop_table(name)
    db.close()


def test_calls_fail_cleanly_while_a_shard_is_down(kept, db):
    table = db.table("T")
    assert rows_of(table) == table[[0, 1, 2, 3]].tolist() == T
    kept.kill(1)
    try:
        down = f"shard 1 at {kept.address[1]} is unavailable"
        for call in (
            lambda: table.lookup([0, 1], missing="skip", timeout=0.3),
            lambda: table.pool([[0, 1]], timeout=0.3),
            lambda: table.search([1, 1], timeout=0.3),
            lambda: table.to_numpy(timeout=0.3),
            lambda: db.load("new", np.ones((3, 2)), timeout=0.3),
            lambda: db.create_table("new", dim=1, timeout=0.3),
            lambda: db.drop_table("T", timeout=0.3),
        ):
            with pytest.raises(Unavailable, match=down):
                call()
        with pytest.raises(Unavailable, match=f"{down}.*no shard applied the write"):
            db.write(STEP, timeout=0.3)
        new = hotrows.connect(kept.address, timeout=0.5)
        with new, pytest.raises(Unavailable, match=f"not to shard 1: {kept.address[1]} is unav"):
            new.tables()
    finally:
        kept.restart(1)
    assert db.tables() == ["T"] and rows_of(table) == T


def test_the_other_shards_keys_can_still_be_read(kept, db):
    table = db.table("T")
    version = table.lookup([0, 1, 2]).version
    kept.servers[1].process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(kept.servers[1].process.pid, os.WUNTRACED)
        with pytest.raises(hotrows.Timeout, match="shard 1 at"):
            table.lookup([0, 1], timeout=0.2)
        with pytest.raises(hotrows.Timeout, match="shard 1 at"):
            table.info(timeout=0.2)
        result = table.lookup([0, 2, 3])
    finally:
        kept.servers[1].process.send_signal(signal.SIGCONT)
    assert result.rows.tolist() == [T[0], T[2], T[3]] and result.version == version


def test_a_write_outlasts_a_kill_and_applies_once(kept, db, threads):
    kept.servers[2].hold()
    write = threads.submit(db.write, STEP)
    kept.servers[2].wait_for_queue(1)
    kept.kill(2)
    kept.restart(2)
    assert write.result() == db.table("T").lookup([]).version
    assert rows_of(db.table("T")) == STEPPED


def test_a_write_that_one_shard_lacks_is_named_and_can_be_finished(kept, db):
    kept.servers[2].hold()
    with pytest.raises(OutcomeUnknown, match="shards 0 and 1 applied the write, and shard 2") as no:
        db.write(STEP, timeout=0.6)
    kept.servers[2].release()
    assert no.value.applied_shards == (0, 1) and kept.address[2] in str(no.value)
    assert rows_of(db.table("T"))[:2] == STEPPED[:2]
    with pytest.raises(hotrows.Conflict, match="other ops or values, which is not settled"):
        db.write([Update("T", [0, 1, 3], np.ones((3, 2)))], write_id=no.value.write_id)
    db.write(STEP, write_id=no.value.write_id)
    assert rows_of(db.table("T")) == STEPPED and db.table("T").info().steps == 1


def test_a_retry_after_a_release_applies_once_to_the_tables_that_are_left(kept, db):
    other, ops = (
        make(db, name="other", optimizer=SGD(lr=1)),
        [*STEP, Update("other", [0, 1, 2], np.ones((3, 2)))],
    )
    kept.servers[1].hold()
    kept.servers[2].process.send_signal(signal.SIGSTOP)
    os.waitpid(kept.servers[2].process.pid, os.WUNTRACED)
    with pytest.raises(OutcomeUnknown) as caught:
        db.write(ops, timeout=0.6)
    kept.servers[2].process.send_signal(signal.SIGCONT)
    kept.servers[1].release()
    with hotrows.connect(kept.address, timeout=60) as publisher:
        publisher.load("T", np.array(T, "f4"), replace=True)
    db.write(ops, write_id=caught.value.write_id)
    assert rows_of(other) == STEPPED and rows_of(db.table("T")) == T


@pytest.mark.parametrize("write_id", [None, "named"])
@pytest.mark.parametrize("remade_by", ["create_table", "load"])
def test_the_rest_of_a_write_stays_out_of_a_table_that_was_made_again(
    kept, db, remade_by, write_id
):
    other = make(db, name="other", optimizer=SGD(lr=1))
    ops = [Update("other", [0, 1, 2], np.ones((3, 2))), *STEP]
    write_id = write_id and os.urandom(8).hex()
    kept.servers[2].hold()
    with pytest.raises(OutcomeUnknown) as caught:
        db.write(ops, write_id=write_id, timeout=0.6)
    kept.kill(2)  # Its part was only queued, and so is lost.
    kept.restart(2)
    with hotrows.connect(kept.address, timeout=60) as admin:
        if remade_by == "load":
            admin.load("T", np.array(T, "f4"), replace=True)
        else:
            admin.drop_table("T")
            make(admin, optimizer=SGD(lr=1))
    error = caught.value
    if write_id is None:
        db.write(ops, write_id=error.write_id)
    # The first call changes the other table as it completes the write. The second changes nothing.
    for kind_of_error in (OutcomeUnknown, hotrows.Conflict) if write_id else ():
        with pytest.raises(kind_of_error, match="replaced or made again") as refused:
            db.write(ops, write_id=error.write_id)
        error = refused.value
        assert (error.reason, error.table, error.op) == ("WRITE_ID_REUSED", "T", 1)
    assert rows_of(other) == STEPPED and rows_of(db.table("T")) == T


def test_retrying_a_named_write_whose_only_table_was_recreated_is_a_conflict(kept, db):
    kept.servers[2].hold()
    with pytest.raises(OutcomeUnknown) as caught:
        db.write(STEP, write_id=os.urandom(8).hex(), timeout=0.6)
    kept.kill(2)
    kept.restart(2)
    db.drop_table("T")
    table = make(db, optimizer=SGD(lr=1))
    with pytest.raises(hotrows.Conflict, match="replaced or made again"):
        db.write(STEP, write_id=caught.value.write_id)
    assert rows_of(table) == T


def test_an_older_table_of_the_same_settings_does_not_pass_for_a_part(kept, db, tmp_path):
    kept.kill(2)
    shutil.copytree(kept.data / "2", tmp_path / "backup")
    kept.restart(2)
    db.drop_table("T")
    table = make(db, optimizer=SGD(lr=1))
    kept.kill(2)
    shutil.rmtree(kept.data / "2")
    shutil.move(tmp_path / "backup", kept.data / "2")
    kept.restart(2)
    for call in lambda: table[[0, 2]], lambda: db.create_table("T", dim=2, exist_ok=True):
        with pytest.raises(hotrows.Conflict, match="on shard 2 is not the one on shard 0"):
            call()


def test_a_cancelled_write_reaches_all_shards_or_none(shards, split):
    async def cancel_at_each_turn():
        async with hotrows.aio.connect(shards.address, timeout=60) as db:
            table = await db.table("T")
            for turns in range(40):
                write = asyncio.create_task(table.update([0, 1, 2], np.ones((3, 2))))
                for _ in range(turns):
                    await asyncio.sleep(0)
                write.cancel()
                await asyncio.gather(write, return_exceptions=True)

    make(split, optimizer=SGD(lr=1))
    asyncio.run(cancel_at_each_turn())
    (steps,) = {status.tables[0].steps for status in split._shard_statuses().values()}
    assert 0 < steps < 40 and rows_of(split.table("T"))[:3] == (np.array(T[:3]) - steps).tolist()


def test_a_cancelled_write_that_is_split_again_ignores_later_changes_to_its_arrays(shards, split):
    async def cancel_and_overwrite():
        async with hotrows.aio.connect(shards.address, timeout=60) as db:
            await db.read([hotrows.Lookup("T", [0, 1, 2])])
            # The client's layout is now out of date, so it will split the write a second time.
            split.drop_table("T")
            table, values = make(split), np.full((3, 2), 50, np.float32)
            write = asyncio.create_task(db.write([hotrows.Put("T", [0, 1, 2], values)]))
            await asyncio.sleep(0)
            write.cancel()
            await asyncio.gather(write, return_exceptions=True)
            values[:] = 777
            await asyncio.to_thread(until, lambda: (table[[0, 1, 2]] > 10).all())
            assert (table[[0, 1, 2]] == 50).all()

    make(split)
    asyncio.run(cancel_and_overwrite())


def test_a_write_waits_out_one_shards_overload(kept, db, threads):
    def refusals():
        return metric(kept.servers[1], "hotrows_errors_total", error="Overloaded")

    before = refusals()
    kept.servers[1].hold()
    try:
        writes = [threads.submit(db.write, STEP) for _ in range(12)]
        until(lambda: refusals() > before)
    finally:
        kept.servers[1].release()
    applied = sum(not isinstance(write.exception(), hotrows.Overloaded) for write in writes)
    assert applied >= 1 and rows_of(db.table("T"))[:3] == (np.array(T[:3]) - applied).tolist()


def test_a_shard_that_lost_its_data_is_not_filled_in_for(kept):
    with hotrows.connect(kept.address, timeout=60) as db:
        table = make(db, dtype="float16", optimizer=hotrows.Adam(0.5))
        kept.kill(2)
        shutil.rmtree(kept.data / "2")
        kept.restart(2)
        missing = "table 'T' is missing on shard 2; restore"
        for call in (lambda: table[[0, 2]], lambda: table.put([0], [[0, 0]]), table.to_numpy):
            with pytest.raises(NotFound, match=missing):
                call()
        with pytest.raises(hotrows.Conflict, match=missing):
            db.create_table("T", dim=2, num_rows=4, exist_ok=True)
        status = command("status", "--server", ",".join(kept.address), "--timeout", "60")
        assert "warning: T is missing on shard 2" in status.stdout
        assert rows_of(db.load("T", np.array(T, "f4"), replace=True)) == T
        assert (table.info().dtype, table.info().optimizer) == ("float16", hotrows.Adam(0.5))
        db.drop_table("T")


def test_a_part_of_another_table_is_named_and_a_load_repairs_it(shards, split):
    table = make(split)
    with alone(shards.address[1]) as one:
        one.drop_table("T")
        one.create_table("T", dim=2)
    with pytest.raises(hotrows.Conflict, match="on shard 1 is not the one on shard 0"):
        table[[0, 1]]
    assert rows_of(split.load("T", np.array(T, "f4"), replace=True)) == T


@pytest.mark.parametrize("dropped_first", [[0], [1, 2]])
def test_a_create_that_races_a_drop_leaves_a_whole_table_or_none(
    shards, split, monkeypatch, dropped_first
):
    def drop_on(indexes):
        for index in indexes:
            with alone(shards.address[index]) as one:
                one.drop_table("T")

    async def look_during_the_drop(*arguments, look=LayoutCache.parts):
        if looks:
            finish_the_drop()
        looks.append(await look(*arguments))
        if len(looks) == 1:
            drop_on(dropped_first)
        return looks[-1]

    def finish_the_drop():
        monkeypatch.undo()
        drop_on(list(remaining))
        remaining.clear()

    looks, remaining = [], {0, 1, 2} - set(dropped_first)
    split.create_table("T", dim=2, num_rows=4)
    monkeypatch.setattr(LayoutCache, "parts", look_during_the_drop)
    table = split.create_table("T", dim=2, num_rows=4, exist_ok=True)
    finish_the_drop()
    counts = [len(status.tables) for status in split._shard_statuses().values()]
    if dropped_first == [0]:  # The drop was decided before the create.
        table.put(range(4), T)
        assert rows_of(table) == T
    else:
        assert counts == [0, 0, 0]


def test_a_scan_that_breaks_starts_over(split, monkeypatch):
    async def break_once(feed, *rest, refill=scans._refill):
        if not broken:
            broken.append(feed.stream.cancel())
            feed.stream.receive = lost
        await refill(feed, *rest)

    async def lost(_):
        raise CallFailed("UNAVAILABLE")

    broken, rows = [], np.arange(30_000 * 256, dtype="f4").reshape(-1, 256)
    table = split.load("t", rows)
    monkeypatch.setattr(scans, "_refill", break_once)
    assert (table.to_numpy()[1] == rows).all() and broken


def test_a_creation_that_was_cut_short_can_be_finished(shards, split):
    with alone(shards.address[0]) as first:
        first.create_table("t", dim=2)
    with pytest.raises(NotFound, match="missing on shards 1 and 2; create it again with exist_ok"):
        split.table("t")
    split.create_table("t", dim=2, exist_ok=True).put(np.arange(9), np.ones((9, 2)))
    assert len(split.table("t")) == 9


def test_a_full_shard_is_reported():
    with LocalShards(2, "--device", "cpu", "--cluster", "ours") as shards:
        shards.restart(1, "--memory", "256MiB")
        with hotrows.connect(shards.address, timeout=60) as db:
            full = f"shard 1 at {shards.address[1]}: "
            with pytest.raises(hotrows.OutOfMemory, match=full):
                db.create_table("large", dim=1024, num_rows=150_000)
            assert db.tables() == []
            table = db.create_table("t", dim=1024, num_rows=50_000, optimizer=hotrows.Adam())
            with pytest.raises(OutcomeUnknown) as caught:
                table.update([0, 1], np.ones((2, 1024)))
            assert re.match(
                f"shard 0 applied the write, and shard 1 did not \\({full}", str(caught.value)
            )
            assert caught.value.applied_shards == (0,)


def test_a_local_shard_keeps_its_port_while_it_is_down():
    with LocalShards(2, "--device", "cpu") as shards:
        address = shards.address[1]
        shards.kill(1)
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", int(address.rpartition(":")[2])))
        shards.restart(1)
        assert shards.address[1] == address


def test_shards_that_swap_addresses_are_followed(device, tmp_path):
    with (
        LocalShards(2, "--device", device, data=tmp_path) as shards,
        hotrows.connect(addresses := shards.address, timeout=60) as db,
    ):
        table = make(db)
        for index in (0, 1):
            shards.kill(index)
        for index in (0, 1):
            shards.restart(index, "--listen", addresses[1 - index])
        assert table[[0, 1, 2, 3]].tolist() == T

        shards.kill(0)
        for shard, message in (
            ("1/2", "holds shard 0/2, not shard 1/2"),
            ("0/3", "hotrows reshard"),
        ):
            done = command("serve", "--device", "cpu", "--data", tmp_path / "0", "--shard", shard)
            assert done.returncode and message in done.stderr

        shutil.rmtree(tmp_path / "0")
        shards.restart(0)
        with pytest.raises(Unavailable, match="shard 0 at .* no name yet; .*--cluster NAME"):
            table.lookup([0], timeout=2)
