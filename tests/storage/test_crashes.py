"""This test kills a busy server at seeded points, and compares the recovery with a reference.

    HOTROWS_TEST_CRASH_ROUNDS=200 HOTROWS_TEST_CRASH_SEED=0 pytest tests/storage/test_crashes.py

A seed fixes a round's requests, its kills, its power cuts and the logs that it truncates, but not
how its threads interleave. With an odd seed, changes are appended to the manifest.
"""

import itertools
import os
import random
import signal
import struct

import pytest
from crash_workload import CHANGES, Workload
from simulated_disk import Action, Call
from storage_support import copy_of, create_all, differences, dump, last_log, open_error, version_of

import hotrows
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES
from support import on_lane, until

FIRST = int(os.environ.get("HOTROWS_TEST_CRASH_SEED", 0))
ROUNDS = int(os.environ.get("HOTROWS_TEST_CRASH_ROUNDS", 4))
LIVES = 3

# What to kill the server in, and about how many times that touches the disk.
TARGETS = [
    ("log", 14),
    ("snapshot", 55),
    ("publish", 22),
    ("load", 14),
    ("log", 14),
    ("rollback", 9),
    ("automatic snapshot", 55),
    ("create", 6),
    ("stop", 40),
    ("drop", 7),
    ("*", 100),
]
KILLS = Action.KILL_BEFORE, Action.KILL_MIDWAY, Action.KILL_AFTER


def send_again(db, writes, recovered):
    """Return the writes that the server had, by version, and those that it applied only now."""
    kept, late = {}, []
    for write in writes:
        try:
            version = write.apply(db)
        except hotrows.NotFound:
            continue
        except hotrows.Conflict as error:  # It applied, to a table that has been replaced since.
            assert error.table is not None
            version = error.version
        if version > recovered:
            late.append((version, write))
        else:
            assert write.version in (None, version) and version not in kept
            kept[version], write.version = write, version
    assert [version for version, _ in late] == list(range(recovered + 1, version_of(db) + 1))
    return kept, late


def in_order(kept, changes, taken, recovered):
    """Merge the writes and the other changes, of which there was one at a time."""
    places = [((version, 0), write) for version, write in kept.items()]
    for change, following in itertools.zip_longest(changes, changes[1:]):
        if change.kind == "create":
            place = change.after, 1
        elif change.kind == "drop":  # No write to its table applied from then until the next.
            place = following.after if following else recovered, 1
        else:
            free = (v for v in itertools.count(change.after + 1) if v not in taken)
            place = change.version or next(free), 0
            assert place[0] <= recovered
        places.append((place, change))
    return [change for _, change in sorted(places, key=lambda each: each[0])]


def check(db, reference, life, since, durability, cut, note):
    """Bring the reference up to the recovered version.

    Return that, and the writes that applied only when they were sent again.
    """
    recovered, found = version_of(db), dump(db)
    assert recovered >= max(since, life.saved), "what was read or saved has been lost"
    changes = [each for each in life.changes if each.acknowledged or each.shows_in(db)]
    acknowledged = {each.version for each in life.writes if each.version}
    kept, late = send_again(db, life.writes, recovered)
    if lost := acknowledged - kept.keys():
        may_lose = durability == "snapshots" or (durability == "async" and cut)
        assert may_lose, f"acknowledged writes are lost: versions {sorted(lost)}"
        assert min(lost) > max([life.saved, *kept]), "what is left is not a prefix"
        note("kills that left", "acknowledged writes lost, as async and snapshots allow")
    if kept.keys() - acknowledged:
        note("kills that left", "an unanswered write applied")
    history = in_order(kept, changes, acknowledged | kept.keys(), recovered)
    # Without a log, a load survives even if the writes before it do not.
    if durability != "snapshots":
        versioned = [each for each in changes if each.kind not in ("create", "drop")]
        assert len(kept) + len(versioned) == recovered - since, "a version is not accounted for"
    for each in history:
        each.apply(reference)
    assert not differences(found, dump(reference))
    for version, write in late:
        write.version = version
    return recovered, [write for _, write in late]


def check_that_a_cut_log_is_refused(data, device, rng):
    """Cut a copy of a stopped server's log anywhere in what its header says was synced."""
    log = (copy := copy_of(data)) / last_log(data)
    # The lesser length, since a kill may have torn the other.
    synced = min(struct.unpack_from("<16xQ8xQ", log.read_bytes()))
    os.truncate(log, rng.choice([0, rng.randrange(FILE_HEADER_BYTES), rng.randrange(synced)]))
    assert f"{log.name}' is damaged" in open_error(copy, device)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
def test_a_crash_loses_nothing_acknowledged(
    seed, start, disk, local, device, threads, record_property
):
    rng = random.Random(seed)

    def note(group, what):
        record_property("crash", (group, what))

    def bury(server, cut=False):
        """Return whether the power was cut too."""
        assert server.wait() == -signal.SIGKILL, server.log()
        activity, call, name = disk.last_kill()
        file = {".": "directory", "manifest.json.new": "manifest"}.get(name, name.split(".")[-1])
        cut = cut or rng.random() < 0.65
        print(f"killed in {activity}, at {call.name} of {name}; power cut: {cut}")
        note("kills in", activity)
        note("kills at", f"{call.name.lower()} {file}")
        note("kills with", "a power cut" if cut else "no power cut")
        if cut:
            disk.cut_power(rng.random())
        return cut

    def restart(durability):
        """Return a server that is ready, and whether the power was cut on the way."""
        cut, doomed = False, rng.random() < 0.4
        while True:
            calls = Call.CHANGE | rng.choice([0, 0, Call.OPEN])
            kill = rng.choice(KILLS) if doomed else Action.PASS
            disk.rule(kill, calls, during="recovery", skip=rng.randrange(8))
            changes = ["hurried", "small_logs", *["appending"] * (seed % 2)]
            server = start("--durability", durability, changes=changes)
            if server.reaches(r"INFO.* ready\n"):
                return server, cut
            assert doomed, server.log()
            cut, doomed = bury(server) or cut, False

    life, since, was, cut = None, 0, None, False
    for number in range(LIVES + 1):
        turn = (seed * LIVES + number) % len(TARGETS)
        target, calls = TARGETS[turn]
        # Even a short test includes this case: only writes, `sync`, and a power cut.
        plain = turn == 0
        logless = [] if target in ("log", "automatic snapshot") else ["snapshots"]
        durability = "sync" if plain else rng.choice(["sync", "sync", "sync", "async", *logless])
        server, cut_in_recovery = restart(durability)
        db, late = server.connect(), []
        if life is None:
            create_all(db)
            create_all(local)
        else:
            since, late = check(db, local, life, since, was, cut or cut_in_recovery, note)
        if number == LIVES:
            for write in late:
                write.apply(local)
            assert not differences(dump(db), dump(local))
            return

        print(f"life {number}: {durability}, from version {since}")
        note("lives with durability", durability)
        # Changes and snapshots sync the log, which would hide a write that did not wait for that.
        alone = plain or (target == "log" and rng.random() < 0.5)
        grows = target == "automatic snapshot" or (target != "snapshot" and rng.random() < 0.2)
        life = Workload([seed, number], device, changes=not alone, snapshots=not (alone or grows))
        life.writes += late
        clients = life.start(on_lane(db), threads)
        busy = len(late) + rng.randrange(60)
        until(lambda: len(life.writes) >= busy or any(c.done() for c in clients))  # noqa: B023
        cuts_log = durability != "snapshots" and not plain and rng.random() < 0.3
        if cuts_log and (log := life.cut_log(disk, rng)):
            # Until a snapshot replaces the cut log, a crash leaves a directory that does not open.
            until(lambda: not log.exists())
            note("logs cut", "under a running server")
        life.favoured = target if target in CHANGES else None
        disk.rule(rng.choice(KILLS), during=target, skip=rng.randrange(calls))
        # The stop made too few calls to reach the kill.
        if target == "stop" and server.stop() == 0:
            disk.cut_power(rng.random())
            was, cut = "sync", True  # A clean stop keeps everything, under any durability.
        else:
            until(lambda: server.poll() is not None or any(c.done() for c in clients), 120)  # noqa: B023
            for client in clients:
                if client.done():
                    client.result()
            was, cut = durability, bury(server, plain)
        for client in clients:
            client.result()
        if last_log(disk.path) and rng.random() < 0.5:
            check_that_a_cut_log_is_refused(disk.path, device, rng)
            note("logs cut", "of a stopped server")
