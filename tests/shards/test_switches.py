"""These tests check that a load, a release or a rollback switches all shards or none."""

import functools
import itertools
import os
import threading

import numpy as np
import pytest
from shard_support import alone, command, state_of

import hotrows
from examples.local_server import LocalServer, LocalShards
from hotrows import Lookup, OutcomeUnknown, Put, Unavailable
from hotrows._shards import loads, switching
from support import connect, metric, rows_of, until

IDS = np.arange(6)


def publish(db, value, names=("a", "b")):
    with db.publish(name := f"r{value}-{os.urandom(4).hex()}") as draft:
        for table in names:
            draft.load(table, np.full((6, 1), value, "f4"), keys=IDS if table == "b" else None)
    return name, draft.version


def values(db):
    results = db.read([Lookup("a", IDS), Lookup("b", IDS)])
    return set(np.concatenate([result.rows for result in results]).flat)


def staged(shards):
    return [len(state_of(address).staged) for address in shards.address[1:]]


@pytest.fixture
def cut_short(monkeypatch):
    """Returns a publish whose client is lost once shard 0 has switched."""

    async def lost(client, *_):
        raise Unavailable(f"{client} is out of reach")

    def run(db, value):
        with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown) as caught:
            patch.setattr(switching, "finish_switches", lost)
            publish(db, value)
        return caught.value

    return run


def test_a_release_and_its_rollback_reach_all_shards(split):
    publish(split, 1)
    split.table("a").put([4], [[9]])
    name, version = publish(split, 2, ("a", "b", "c"))
    assert values(split) == {2} and version == split.table("a").lookup([]).version
    newest = split.releases()[0]
    assert (newest.name, newest.version, newest.tables) == (name, version, ("a", "b", "c"))
    undone = split.rollback(name)
    assert undone == tuple(each + 1 for each in version) == split.rollback(name)
    assert rows_of(split.table("a")) == [[1], [1], [1], [1], [9], [1]]
    assert split.tables() == ["a", "b"] and split.releases()[0].rolled_back


def test_no_shard_rolls_back_over_a_later_table_unless_forced(shards, split):
    publish(split, 1)
    name, _ = publish(split, 2)
    split.load("a", np.full((6, 1), 3, "f4"), replace=True)
    with pytest.raises(hotrows.Conflict, match="would destroy table 'a'"):
        split.rollback(name)
    assert values(split) == {2, 3} and staged(shards) == [0, 0]
    split.rollback(name, force=True)
    assert values(split) == {1}


def test_no_read_mixes_two_sets(shards, split, threads):
    publish(split, 0)
    done, draw = threading.Event(), np.random.default_rng(0)

    def read(kind):
        db, seen = connect(kind, shards.address, timeout=60), set()
        for turn in itertools.takewhile(lambda _: not done.is_set(), range(10**6)):
            # Often each table is read on one shard alone, and those differ.
            a, b = (draw.choice(IDS, 1 + turn % 4) for _ in "ab")
            found = db.read([Lookup("a", a), Lookup("b", b)])
            (value,) = {*found[0].rows.flat, *found[1].rows.flat}
            seen.add(value)
            if turn % 10 == 0:
                assert len(set(db.table("a").to_numpy()[1].flat)) == 1
                assert len(set(db.table("a").search([1], k=6).scores.flat)) == 1
        db.close()
        return seen

    def write(first):
        with hotrows.connect(shards.address, timeout=60) as db:
            for value in range(first, first + 8):
                publish(db, value)

    readers = [threads.submit(read, kind) for kind in ("lane", "grpc", "aio_lane")]
    try:
        list(threads.map(write, (1, 11)))
    finally:
        done.set()
    assert len(set().union(*(reader.result() for reader in readers))) > 2
    assert values(split) in ({8}, {18}) and staged(shards) == [0, 0]


@pytest.mark.parametrize("finisher", ["the next read", "a new client", "the next publish"])
def test_any_client_finishes_a_switch_that_was_cut_short(shards, split, cut_short, finisher):
    publish(split, 1)
    assert values(split) == {1}
    with hotrows.connect(shards.address) as publisher:
        error = cut_short(publisher, 2)
    assert error.applied_shards == (0,) and "shard 0 applied the switch" in str(error)
    assert staged(shards) == [1, 1] and metric(shards.servers[1], "hotrows_staged_switches") == 1
    if finisher == "the next read":
        assert values(split) == {2}
    elif finisher == "a new client":
        assert command("status", "--server", ",".join(shards.address)).returncode == 0
    else:
        split.rollback(publish(split, 3)[0])
    assert staged(shards) == [0, 0] and values(split) == {2}


def test_a_switch_that_shard_0_never_made_is_dropped(shards, split, monkeypatch):
    async def die(*_):
        assert staged(shards) == [1, 1] and values(split) == {1}
        raise KeyboardInterrupt

    publish(split, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loads.ShardedLoad, "_commit_on_leader", die)
        publish(split, 2)
    dropped = metric(shards.servers[2], "hotrows_switches_total", outcome="dropped")
    until(lambda: not state_of(shards.address[0]).staged)
    with hotrows.connect(shards.address) as other:
        assert values(other) == {1}
    assert staged(shards) == [0, 0]
    assert metric(shards.servers[2], "hotrows_switches_total", outcome="dropped") == dropped + 1


def test_a_write_that_straddles_a_switch_comes_before_it(shards, split, cut_short):
    publish(split, 1)
    other = split.create_table("other", dim=1, num_rows=6)
    other.put(IDS, np.zeros((6, 1)))
    assert values(split) == {1}
    with hotrows.connect(shards.address) as publisher:
        cut_short(publisher, 2)
    split.write([Put("a", IDS, np.full((6, 1), 7)), Put("other", IDS, np.full((6, 1), 7))])
    assert values(split) == {2} and rows_of(other) == [[7]] * 6


def test_a_write_after_a_switch_goes_to_the_new_tables(shards, split):
    publish(split, 1)
    assert values(split) == {1}
    with hotrows.connect(shards.address) as publisher:
        publish(publisher, 2)
    split.write([Put("a", IDS, np.full((6, 1), 7))])
    assert values(split) == {2, 7}


def test_a_drop_comes_after_a_switch_that_was_cut_short(shards, split, cut_short):
    publish(split, 1)
    cut_short(split, 2)
    split.drop_table("a")
    split.create_table("a", dim=1, num_rows=6).put(IDS, np.full((6, 1), 7))
    with hotrows.connect(shards.address) as other:
        assert values(other) == {2, 7} and staged(shards) == [0, 0]


def test_a_drop_that_races_a_load_leaves_all_of_a_table_or_none(shards, split, threads):
    for _ in range(10):
        split.load("a", np.ones((6, 1)), replace=True)
        load = threads.submit(split.load, "a", np.zeros((6, 1)), replace=True)
        split.drop_table("a")
        load.result()
        assert len({len(status.tables) for status in split._shard_statuses().values()}) == 1


def test_a_draft_that_raises_changes_nothing(shards, split):
    publish(split, 1)
    with (
        pytest.raises(hotrows.InvalidRequest, match="not loaded whole"),
        split.publish("x") as draft,
    ):
        draft.load("a", np.zeros((6, 1)))
        with pytest.raises(hotrows.InvalidRequest, match="non-finite"):
            draft.load("b", np.full((6, 1), np.nan), keys=IDS)
    assert values(split) == {1} and staged(shards) == [0, 0]


def test_one_shard_cannot_be_loaded_alone(shards):
    with alone(shards.address[0]) as one, pytest.raises(hotrows.InvalidRequest, match="together"):
        one.load("a", np.ones((2, 2)))


def test_a_staged_switch_outlives_kills_and_a_reader_can_finish_it(device, tmp_path, cut_short):
    server = functools.partial(
        LocalServer, HOTROWS_TOKEN="write" * 8, HOTROWS_READ_TOKEN="read" * 8
    )
    with LocalShards(2, "--device", device, data=tmp_path, server=server) as shards:
        with hotrows.connect(shards.address, token="write" * 8, timeout=60) as db:
            publish(db, 1)
            cut_short(db, 2)
        for index in (0, 1):
            shards.kill(index)
        done = command("reshard", tmp_path / "0", tmp_path / "1", "--to", tmp_path / "new")
        assert "has yet to finish a switch" in done.stderr and done.returncode
        for index in (0, 1):
            shards.restart(index)
        with hotrows.connect(shards.address, token="read" * 8, timeout=60) as db:
            assert values(db) == {2}
            with pytest.raises(hotrows.Denied):
                db.table("a").put([0], [[0]])


def test_a_shard_that_dies_or_cannot_stage_stops_the_switch(device, tmp_path):
    with (
        LocalShards(2, "--device", device, data=tmp_path) as shards,
        hotrows.connect(shards.address, timeout=3) as db,
    ):
        db.wait_ready(timeout=60)
        publish(db, 1)
        for index in (0, 1):
            failure = pytest.raises(hotrows.Error, match=f"shard {index} at")
            with failure as caught, db.publish("next") as draft:
                draft.load("a", np.zeros((6, 1)))
                shards.kill(index)
            assert type(caught.value) in (Unavailable, *([OutcomeUnknown] * (index == 0)))
            shards.restart(index)
            db.wait_ready(timeout=60)
            assert values(db) == {1} and len(db.releases()) == 1
        assert staged(shards) == [0]

        kept = next((tmp_path / "1").glob("*-a.safetensors"))
        name, _ = publish(db, 2)
        kept.write_bytes(kept.read_bytes()[:-1] + b"\xff")
        with pytest.raises(
            hotrows.StorageError, match="shard 1 at .*damaged.*no shard has switched"
        ):
            db.rollback(name)
        assert values(db) == {2} and staged(shards) == [0]
