"""These tests publish releases, whose tables switch in together, and roll them back."""

import asyncio
import gc
import threading
import uuid

import numpy as np
import pytest
from typer.testing import CliRunner

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import Conflict, InvalidRequest, Lookup, NotFound, Put
from hotrows_server._cli.main import app
from hotrows_server._cli.reshard.copying import reshard
from support import T, contents, engine_of, make, metric, rows_of, same_bits, until
from tiny_models import factors, times

pytestmark = pytest.mark.filterwarnings("ignore:table .* but what replaces it")


@pytest.fixture(params=["memory", "disk", "grpc"])
def db(request, device, tmp_path):
    if request.param == "grpc":
        yield request.getfixturevalue("remote")
        return
    with hotrows_server.open(tmp_path if request.param == "disk" else None, device=device) as db:
        yield db


@pytest.fixture
def name():
    """Return a release name that no other test has used on the shared server."""
    return uuid.uuid4().hex


def publish(db, name, **tables):
    with db.publish(name) as draft:
        for table, rows in tables.items():
            draft.load(table, rows)
    return draft.version


def test_tables_switch_together_at_the_end(db, name):
    users, items = make(db, name="users", optimizer=hotrows.Adam(0.5)), make(db, name="items")
    before = db._status().version
    with db.publish(name) as draft:
        draft.load("users", [[9, 9, 9]])
        draft.load("words", [[8]], keys=["sea"])
        assert (rows_of(users), db.tables(), draft.version) == (T, ["items", "users"], None)
    assert draft.version == db._status().version == before + 1
    assert (rows_of(users), rows_of(items)) == ([[9, 9, 9]], T)
    assert contents(db.table("words")) == {"sea": [8]}
    assert users.info().optimizer == hotrows.Adam(0.5)
    release = db.releases()[0]
    assert (release.name, release.version) == (name, draft.version)
    assert (release.tables, release.rolled_back) == (("users", "words"), False)
    with pytest.raises(InvalidRequest, match="not open"):
        draft.load("late", T)


def test_rollback_restores_what_was_replaced_as_it_was_just_before(db, name):
    def train(table):
        table.update(["a", "b", "c"], [[1, 2], [3, 4], [5, 6]])
        table.delete(["a"])

    settings = {"dim": 2, "key_type": "string", "optimizer": hotrows.Adam(0.1)}
    users, twin = (db.create_table(each, **settings) for each in ("users", "twin"))
    other = make(db, name="other")
    with db.publish(name) as draft:
        draft.load("users", T)
        draft.load("added", T)
        train(users), train(twin)
    users.put([0], [[0, 0]])
    written = other.put([0], [[0, 0]])
    assert db.rollback(name) == written + 1
    assert db.tables() == ["other", "twin", "users"]
    assert rows_of(other) == [[0, 0], *T[1:]]
    train(users), train(twin)
    assert users.info().steps == 2 and same_bits(users.to_numpy()[1], twin.to_numpy()[1])
    assert db.rollback(name) == written + 1
    assert users.info().steps == 2 and db.releases()[0].rolled_back


def test_only_the_newest_release_can_be_rolled_back(db, name):
    publish(db, name, t=[[1]])
    publish(db, f"{name}.2", t=[[2]])
    with pytest.raises(Conflict, match=f"the newest is '{name}.2'"):
        db.rollback(name)
    with pytest.raises(NotFound, match="no release 'never'; (the newest is|none has been)"):
        db.rollback("never")
    with pytest.raises(Conflict, match="choose another name"):
        publish(db, name, t=[[3]])
    with pytest.raises(InvalidRequest, match="bad release name"):
        publish(db, "a b", t=[[3]])
    db.rollback(f"{name}.2")
    assert rows_of(db.table("t")) == [[1]]
    publish(db, f"{name}.2", t=[[4]])  # The name is free again.
    assert rows_of(db.table("t")) == [[4]]


def test_a_draft_with_a_table_missing_is_not_published(db, name, tmp_path):
    table = make(db)
    for bad in ([[np.inf]], tmp_path / "absent.npy"):
        with (
            pytest.raises(InvalidRequest, match="'items' was not loaded"),
            db.publish(name) as draft,
        ):
            draft.load("T", [[0]])
            with pytest.raises(InvalidRequest):
                draft.load("items", bad)
    with pytest.raises(ZeroDivisionError), db.publish(name) as draft:
        draft.load("T", [[0]])
        raise ZeroDivisionError
    with pytest.raises(InvalidRequest, match="no tables"):
        publish(db, name)
    assert (db.tables(), rows_of(table)) == (["T"], T)
    assert not list(tmp_path.glob("*.safetensors"))
    with db.publish(name) as draft:
        with pytest.raises(InvalidRequest):
            draft.load("items", [[np.inf]])
        draft.load("items", [[1]])
    assert db.releases()[0].tables == ("items",)


def test_the_asyncio_client_publishes_a_release(server, name):
    async def main():
        async with hotrows.aio.connect(server.address) as db:
            table = await db.load("t", T)
            async with db.publish(name) as draft:
                await draft.load("t", [[1]])
            assert (await table[0]).tolist() == [1]
            assert (await db.releases())[0].version == draft.version
            await db.rollback(name)
            assert (await table[0]).tolist() == T[0]
            task = asyncio.create_task(db.load("large", np.ones((200_000, 64), np.float32)))
            while not metric(server, "hotrows_draft_bytes"):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            assert await db.tables() == ["t"]

    asyncio.run(main())
    until(lambda: metric(server, "hotrows_draft_bytes") == 0)


@pytest.mark.parametrize("how", ["raises", "closes", "forgets"])
def test_an_abandoned_draft_frees_its_memory(server, name, how):
    with hotrows.connect(server.address) as db:
        draft = db.publish(name).__enter__()
        draft.load("t", np.ones((1000, 100)))
        assert metric(server, "hotrows_draft_bytes") == 400_000
        if how == "raises":
            draft.__exit__(KeyboardInterrupt, None, None)
        elif how == "closes":
            db.close()
        else:
            del draft
            gc.collect()
        until(lambda: metric(server, "hotrows_draft_bytes") == 0)


def test_memory_is_needed_beside_the_live_tables_and_given_back(device, tmp_path):
    rows = np.broadcast_to(np.float32(1), (16, 1024))
    cap = "260MiB" if device == "cpu" else "1500MiB"  # CUDA itself takes much of it.
    with LocalServer("--device", device, "--data", str(tmp_path), "--memory", cap) as server:
        db = hotrows.connect(server.address, timeout=60)
        free = db._status().memory_free_bytes
        size = (free - (128 << 20)) * 6 // 10 // 4096
        db.create_table("t", dim=1024, num_rows=size)
        sizes = r"needs [\d.]+ .iB.* has [\d.]+ .iB free.*beside the live tables \([\d.]+ .iB\)"
        with pytest.raises(hotrows.OutOfMemory, match=sizes), db.publish("large") as draft:
            draft.load("t", np.broadcast_to(rows[0], (size, 1024)))
        assert metric(server, "hotrows_request_duration_seconds_count", op="load") <= 3
        publish(db, "small", t=rows)
        assert db._status().memory_free_bytes > free - (64 << 20)  # The previous set is on disk.
        db.rollback("small")
        assert len(db.table("t")) == size
        db.close()


@pytest.mark.parametrize("durability", ["sync", "snapshots"])
def test_releases_survive_a_restart(device, tmp_path, durability):
    def reopened():
        return hotrows_server.open(tmp_path, device=device, durability=durability)

    with reopened() as db:
        make(db)
        version = publish(db, "r", T=[[1]])
    with reopened() as db:
        assert (db.releases()[0].version, rows_of(db.table("T"))) == (version, [[1]])
        assert db.rollback("r") == version + 1
    with reopened() as db:
        assert (db.rollback("r"), rows_of(db.table("T"))) == (version + 1, T)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_readers_never_see_two_sets_mixed_nor_an_error(db, name, threads):
    def release(number):
        # Shapes and kinds change too, so a request that was checked against the old set is wrong.
        with db.publish(f"{name}-{number}") as draft:
            rows = np.full((8, 1 + number % 3), number)
            draft.load("users", rows, keys=range(8) if number % 2 else None)
            draft.load("items", rows)
        return draft.version

    stop, first = threading.Event(), release(0)

    def read():
        seen = set()
        while not stop.is_set():
            users, items = db.read([Lookup("users", [1, 7]), Lookup("items", [0, 3])])
            number = users.version - first
            assert users.rows.tolist() == items.rows.tolist() == [[number] * (1 + number % 3)] * 2
            assert not db.compute("Sub", Lookup("users", [1]), Lookup("items", [2])).any()
            assert len(np.unique(db.table("items").to_numpy()[1])) == 1
            seen.add(number)
        return seen

    readers = [threads.submit(read) for _ in range(2)]
    try:
        assert [release(number) - first for number in range(1, 101)] == list(range(1, 101))
    finally:
        stop.set()
    assert all(len(reader.result()) > 1 for reader in readers)


def test_a_write_that_waits_through_a_switch_goes_to_the_new_table(device, tmp_path, threads):
    with hotrows_server.open(tmp_path / "data", device=device) as db:
        make(db), make(db, name="other")
        old = db._body._transport.store.entry("T").table
        old.freeze(True)  # As a publish does, while it saves what it replaces.
        waiting = threads.submit(db.write, [Put("T", [0], [[5, 5]]), Put("other", [0], [[5, 5]])])
        until(lambda: engine_of(db).queued == 1)
        passing = db.table("other").put([1], [[6, 6]])
        db.load("T", np.zeros((2, 2)), replace=True)
        assert waiting.result() == passing + 2
        assert rows_of(db.table("T")) == [[5, 5], [0, 0]]


def test_loads_from_several_threads_are_all_published(db, name, threads):
    with db.publish(name) as draft:
        list(threads.map(lambda table: draft.load(table, np.ones((50_000, 16))), "abc"))
    assert db.releases()[0].tables == ("a", "b", "c")


def test_a_release_waits_for_loads_that_were_not_awaited(server, name):
    async def main():
        async with hotrows.aio.connect(server.address) as db:
            async with db.publish(name) as draft:
                await draft.load("a", T)
                tasks = [asyncio.create_task(draft.load(table, T)) for table in "bc"]
            assert (await db.releases())[0].tables == ("a", "b", "c")
            await asyncio.gather(*tasks)

    asyncio.run(main())


@pytest.mark.parametrize("added", [False, True], ids=["replaced by it", "added by it"])
def test_a_rollback_destroys_no_later_table_or_model_unless_forced(db, name, added):
    def create_again():
        db.drop_table("t")
        db.create_table("t", dim=1, num_rows=1).put([0], [[3]])

    def load_model_again():
        db.drop_model("m")
        db.load_model("m", times(3))

    changes = [
        ("table 't'", lambda: db.load("t", [[3]], replace=True)),
        ("model 'm'", lambda: db.load_model("m", times(3), replace=True)),
    ]
    if not added:
        changes += [("table 't'", create_again), ("model 'm'", load_model_again)]
        db.load("t", [[1]])
        db.load_model("m", times(1))
    for what, change in changes:
        with db.publish(name) as draft:
            draft.load("t", [[2]])
            draft.load_model("m", times(2))
        change()
        version = db._status().version
        with pytest.raises(Conflict, match=f"would destroy {what}, .*force=True"):
            db.rollback(name)
        assert db.rollback(name, force=True) == version + 1 == db.rollback(name)
        assert factors(db) == ({} if added else {"m": 1})
        assert [rows_of(db.table(each)) for each in db.tables()] == ([] if added else [[[1]]])


def test_rollback_spares_a_table_that_only_has_the_name_of_one_it_added(db, name):
    publish(db, name, T=[[1]])
    db.load("T", [[2]], replace=True)
    db.drop_table("T")
    table = make(db)
    db.rollback(name)
    assert rows_of(table) == T


def test_a_rollback_needs_no_force_where_it_destroys_nothing_later(db, name):
    db.load("t", [[1]])
    publish(db, f"{name}.older", t=[[2]], other=[[2]])
    db.load("t", [[3]], replace=True)
    publish(db, name, t=[[4]], added=[[4]])
    db.load("other", [[5]], replace=True)
    db.load("added", [[5]], replace=True)
    db.drop_table("added")
    db.rollback(name)
    assert {each: rows_of(db.table(each)) for each in db.tables()} == {"other": [[5]], "t": [[3]]}


def test_a_later_table_is_remembered_across_restarts_snapshots_and_reshards(device, tmp_path):
    data, *shards, whole = (str(tmp_path / each) for each in ("data", "0", "1", "whole"))
    with hotrows_server.open(data, device=device) as db:
        publish(db, "r", t=[[1]])
        db.load("t", [[2]], replace=True).put([0], [[3]])
    reshard([data], shards, None, print)
    reshard(shards, [whole], None, print)
    for each in (data, whole):
        with hotrows_server.open(each, device=device) as db, pytest.raises(Conflict) as caught:
            db.rollback("r")
        assert (caught.value.reason, caught.value.table) == ("REPLACED_SINCE_RELEASE", "t")


def test_asyncio_and_the_command_can_force_a_rollback(server, remote, name):
    async def roll_back(**options):
        async with hotrows.aio.connect(server.address) as db:
            await db.rollback(name, **options)

    def run_command(force=False):
        arguments = ["rollback", name, "--server", server.address, *["--force"] * force]
        CliRunner().invoke(app, arguments, catch_exceptions=False)

    for attempt in (lambda **options: asyncio.run(roll_back(**options)), run_command):
        publish(remote, name, t=[[1]])
        remote.load("t", [[2]], replace=True)
        with pytest.raises(Conflict, match="would destroy table 't'"):
            attempt()
        attempt(force=True)
        assert remote.tables() == []
