"""These tests check what survives a restart, and how a server behaves while it starts."""

import contextlib
import fcntl
import itertools
import os
import signal
import stat
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from simulated_disk import Action, Call, files_in
from storage_support import (
    KINDS,
    copy_of,
    create_all,
    differences,
    dump,
    dump_of,
    only,
    train,
    version_of,
)

import hotrows
import hotrows_server
from hotrows import SGD, Conflict, Update
from hotrows_server._store.disk.directory import Directory
from support import HoldableServer, contents, make, need_gpu, rows_of, until

SERVING, NOT_SERVING = 1, 2
DURABILITIES = "sync", "async", "snapshots"


@pytest.fixture
def killed(disk, device):
    """Leaves a snapshot and a log on the disk, and returns what they hold."""
    data = disk.path.with_name("source")
    with hotrows_server.open(data, device=device) as db:
        create_all(db)
        train(db, 0)
        db.snapshot()
        train(db, 1)
        copy_of(data).replace(disk.path)
        disk.settle()
        return dump(db)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_table_that_is_dropped_and_made_again(data, device, snapshot):
    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=2).put([1], [[1, 2]])
        if snapshot:
            db.snapshot()
        db.drop_table("t")
        db.create_table("t", dim=3)
        killed = copy_of(data)
    with hotrows_server.open(killed, device=device) as db:
        info = db.table("t").info()
        assert (db.tables(), info.dim, info.size, version_of(db)) == (["t"], 3, 0, 1)


def test_a_restart_after_a_fatal_error_has_every_acknowledged_write(data, device):
    with HoldableServer("--device", device, "--data", str(data)) as server:
        with hotrows.connect(server.address, timeout=60) as db:
            create_all(db)
            train(db, 0)
            make(db)
            held = dump(db)
        server.order("fault" if device == "cuda" else "fail")
        assert server.process.wait(60) == 1 and "illegal memory access" in server.log()
    assert not differences(dump_of(data, device), held)


def test_write_ids_outlast_kills_snapshots_and_stops(data, device):
    def send(db, name):
        return db.write([Update("T", [0], [[1, 1]])], write_id=name)

    with hotrows_server.open(data, device=device) as db:
        make(db, optimizer=SGD(lr=0.5))
        versions = {"saved": send(db, "saved")}
        db.snapshot()
        versions["logged"] = send(db, "logged")
        killed = copy_of(data)
    for _ in range(3):  # After the kill, and after each of two stops.
        with hotrows_server.open(killed, device=device) as db:
            assert {name: send(db, name) for name in versions} == versions
            assert rows_of(db.table("T"))[0] == [0, 1]
            with pytest.raises(Conflict, match="belongs to an earlier write"):
                db.write([Update("T", [1], [[1, 1]])], write_id="saved")
            db.snapshot()


def test_a_rejected_write_does_not_come_back(data, device):
    with hotrows_server.open(data, device=device) as db:
        table = make(db, optimizer=hotrows.Adam())
        for ids, grads in (([4], [[1, 1]]), ([0], [[np.nan, 1]])):
            with pytest.raises(hotrows.InvalidRequest):
                table.update(ids, grads)
        assert table.update([1], [[1, 1]]) == 2
        assert not differences(dump_of(copy_of(data), device), dump(db))


@pytest.mark.parametrize("clean", [True, False], ids=["stopped", "killed"])
def test_durability_may_change_between_starts(data, device, local, clean):
    create_all(local)
    pairs = itertools.chain(*itertools.permutations(DURABILITIES, 2))
    for seed, (durability, _) in enumerate(itertools.groupby(pairs)):
        with hotrows_server.open(data, device=device, durability=durability) as db:
            if not seed:
                create_all(db)
            assert db._status().durability == durability
            train(db, seed, writes=2)
            if clean or durability != "snapshots":
                train(local, seed, writes=2)
            data = data if clean else copy_of(data)
    assert not differences(dump_of(data, device), dump(local))


def test_async_loses_nothing_to_a_kill_and_a_suffix_to_a_power_cut(start, disk, device):
    server = start("--durability", "async", changes=["never_flushing"])
    db = server.connect()
    table = db.create_table("t", dim=100)
    for key in range(20):
        table.put([key], np.full((1, 100), 0.1))
        if key == 4:
            db.create_table("other", dim=1)  # Any change to the manifest syncs the log.
    server.kill()
    sizes = set()
    for seed in [None, *range(12)]:
        with hotrows_server.open(disk.after_cut(seed), device=device) as db:
            keys = list(contents(db.table("t")))
            assert keys == list(range(version_of(db)))
            sizes.add(len(keys))
    assert min(sizes) == 5 and len(sizes) > 2
    assert len(start("--durability", "async").connect().table("t")) == 20
    with hotrows_server.open(disk.after_cut(), device=device) as db:
        assert len(db.table("t")) == 20, "the restart showed writes that it had not synced"


def test_a_directory_has_one_user_at_a_time(start, disk, device):
    first = start()
    table = make(first.connect())
    second = start()
    assert second.wait() == 1 and f"{disk.path}' is in use by another hotrows" in second.log()
    with pytest.raises(Conflict, match="in use by another hotrows"):
        hotrows_server.open(disk.path, device=device)
    assert table.put([0], [[9, 9]]) == 2
    first.kill()
    with hotrows_server.open(disk.path, device=device) as db:
        with pytest.raises(Conflict, match="in use by another hotrows"):
            hotrows_server.open(disk.path, device=device)
        assert db.table("T")[0].tolist() == [9, 9]


def test_a_second_host_is_rejected_on_nfs(tmp_path, monkeypatch):
    def flock(fd, operation, real=fcntl.flock):
        """As on NFS, no other host sees a directory's lock, and a file's needs the right mode."""
        if stat.S_ISREG(os.fstat(fd).st_mode):
            writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            assert writable or not operation & fcntl.LOCK_EX
            real(fd, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with hotrows_server.open(tmp_path, device="cpu") as db:
        make(db)
        for read_only in (False, True):
            with pytest.raises(Conflict, match="in use by another hotrows"):
                Directory(tmp_path, read_only=read_only)
    with contextlib.closing(Directory(tmp_path, read_only=True)), pytest.raises(Conflict):
        hotrows_server.open(tmp_path, device="cpu")
    with hotrows_server.open(tmp_path, device="cpu") as db:
        assert db.tables() == ["T"]


def test_removing_the_lock_file_lets_no_second_server_in(tmp_path):
    with hotrows_server.open(tmp_path, device="cpu"):
        (tmp_path / "lock").unlink()
        with pytest.raises(Conflict, match="in use by another hotrows"):
            hotrows_server.open(tmp_path, device="cpu")


def test_nothing_is_served_until_recovery_ends(start, disk, killed):
    disk.rule(Action.HOLD, Call.OPEN, "*.log")
    server = start()
    until(disk.hits, 120)
    request = health_pb2.HealthCheckRequest()
    with (
        grpc.insecure_channel(server.address) as channel,
        hotrows.connect(server.address, token=server.token, timeout=60) as db,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(request, timeout=60)
        assert next(watch).status == health.Check(request, timeout=60).status == NOT_SERVING
        for method in ("Read", "Write", "GetStatus", "Snapshot"):  # The SDK would try again.
            call = channel.unary_unary(f"/hotrows.v1.Hotrows/{method}")
            with pytest.raises(grpc.RpcError, match="recovering") as caught:
                call(b"", timeout=60, metadata=[("authorization", f"Bearer {server.token}")])
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        with pytest.raises(hotrows.Unavailable):
            db.wait_ready(timeout=0.2)
        disk.heal()
        assert not differences(dump(db), killed)
        assert next(watch).status == health.Check(request, timeout=60).status == SERVING


@pytest.mark.parametrize("files", ["*.safetensors", "*.log"])
def test_sigterm_during_recovery_stops_it_and_changes_nothing(start, disk, killed, files):
    before = files_in(disk.path)
    disk.rule(Action.HOLD, Call.OPEN, files)
    server = start()
    until(disk.hits, 120)
    server.send(signal.SIGTERM)
    assert server.reaches("draining")
    with grpc.insecure_channel(server.address) as channel:

        def refuses():
            try:
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 60)
            except grpc.RpcError:
                return True

        until(refuses)  # By then it has told the recovery to stop.
    disk.heal()
    assert server.wait() == 0 and "recovered" not in server.log()
    assert not differences(files_in(disk.path), before)


def test_a_server_that_cannot_recover_exits_and_names_the_file(start, disk, killed):
    disk.rule(Action.FAIL, Call.OPEN, name := only(disk.path, "*-half.safetensors").name)
    server = start()
    assert server.wait() == 1 and f"cannot read {name}: input/output error" in server.log()
    assert [record.name for record in disk.records()] == ["lock"]


def test_read_only_writes_nothing(start, disk, killed):
    with open(only(disk.path, "*.log"), "ab") as log:
        log.write(b"HRW1 and the rest of a write that was cut short")
    (disk.path / "000000000099.ids").touch()
    before = files_in(disk.path)
    server = start("--read-only", changes=["hurried", "small_logs"])
    db = server.connect()
    assert not differences(dump(db), killed)
    for change in (db.snapshot, lambda: train(db, 2), lambda: db.drop_table("dense")):
        with pytest.raises(hotrows.Denied):
            change()
    db.close()
    assert server.stop() == 0
    assert not list(disk.records()) and not differences(files_in(disk.path), before)


@pytest.mark.parametrize(("writer", "reader"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_directory_moves_between_devices(data, writer, reader):
    need_gpu()
    with hotrows_server.open(data, device=writer) as db:
        create_all(db)
        train(db, 0)
        db.snapshot()
        saved, snapshot = dump(db), copy_of(data)
        train(db, 1)
        tables = {name: (*db.table(name).to_numpy(), db.table(name).info()) for name in KINDS}
        log = copy_of(data)
    assert not differences(dump_of(snapshot, reader), saved)
    # The other device takes the logged steps itself, and may sum gradients in another order.
    with hotrows_server.open(log, device=reader) as db:
        for name, (keys, rows, info) in tables.items():
            table = db.table(name)
            assert (table.to_numpy()[0].tolist(), table.info().steps) == (keys.tolist(), info.steps)
            tolerance = 4e-3 if name == "half" else 1e-5
            np.testing.assert_allclose(table.to_numpy()[1], rows, tolerance, tolerance)


def test_a_client_that_is_never_closed_is_saved_as_python_exits(data, device):
    code = (
        "import sys, hotrows_server\n"
        "db = hotrows_server.open(sys.argv[1], device=sys.argv[2], durability='snapshots')\n"
        "db.create_table('t', dim=1, key_type='string').put(['sea'], [[7]])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, data, device], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")
    with hotrows_server.open(data, device=device) as db:
        assert db.table("t")["sea"].tolist() == [7]
