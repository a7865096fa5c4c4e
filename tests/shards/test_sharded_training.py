"""These tests train on three shards, through a kill and through a reshard to two shards."""

import contextlib

import numpy as np
import pytest
from shard_support import command, everything

import hotrows
from examples.local_server import LocalShards
from hotrows import Adam, Normal, Update
from movielens_support import check_against_reference, train
from support import same_bits


@pytest.fixture
def eventful(device, tmp_path, threads):
    """Yields a client, and makes `between`s that kill a shard at one step, and reshard at one."""
    with contextlib.ExitStack() as stack:
        three = stack.enter_context(LocalShards(3, "--device", device, data=tmp_path / "3"))
        happened = []

        def kill():
            three.kill(1)
            three.restart(1)

        def plan(kill_at, reshard_at):
            def between(step, db):
                if step == kill_at:  # While training goes on.
                    happened.append(threads.submit(kill))
                if step != reshard_at:
                    return db
                happened[0].result()
                three.kill(0)  # So that one has a log to replay.
                for server in three.servers:
                    server.stop()
                targets = (f"--to={tmp_path}/2/{index}" for index in range(2))
                done = command("reshard", *(tmp_path / "3").iterdir(), *targets)
                assert done.returncode == 0, done.stderr
                two = stack.enter_context(LocalShards(2, "--device", device, data=tmp_path / "2"))
                happened.append(two)
                return stack.enter_context(hotrows.connect(two.address, timeout=120))

            return between

        yield stack.enter_context(hotrows.connect(three.address, timeout=120)), plan
        assert len(happened) in (0, 2)  # None if the data is absent.


def test_movielens_trains_on_shards(split, device):
    check_against_reference(f"three shards, {device}", *train(split))


def test_movielens_trains_through_a_kill_and_a_reshard(eventful, local, device):
    db, plan = eventful
    user, item, rmse = train(db, plan(200, 500))
    check_against_reference(f"three shards and then two, {device}", user, item, rmse)
    one = train(local)
    assert same_bits(user, one[0]) and same_bits(item, one[1])


def adam(db, folder, between=lambda step, db: db):
    rng = np.random.default_rng(0)
    db.create_table("dense", dim=8, num_rows=90, init=Normal(1), optimizer=Adam(lr=0.1))
    db.create_table("keyed", dim=8, init=Normal(1), optimizer=Adam(lr=0.1))
    for step in range(150):
        db = between(step, db)
        # Two steps in three touch one shard alone, and the first ten never reach the others.
        wide = step >= 10 and step % 3 == 0
        dense = rng.integers(90, size=20) if wide else 3 * rng.integers(30, size=5)
        keyed = rng.integers(90, size=20) if wide else np.array([7, 7])
        db.write(
            [
                Update("dense", dense, rng.normal(size=(len(dense), 8))),
                Update("keyed", keyed, rng.normal(size=(len(keyed), 8))),
            ]
        )
    assert db.table("dense").info().steps == 150
    return everything(db, folder)


def test_adam_matches_one_server(split, local, tmp_path):
    assert adam(split, tmp_path) == adam(local, tmp_path)


def test_adam_matches_through_a_kill_and_a_reshard(eventful, local, tmp_path):
    db, plan = eventful
    assert adam(db, tmp_path, plan(30, 100)) == adam(local, tmp_path)
