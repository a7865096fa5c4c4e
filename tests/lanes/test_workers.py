"""These tests check that several worker processes on one port behave as one server."""

import os
import queue
import re
import signal
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import hotrows
from benchmarks.serving import soak
from examples.local_server import HOTROWS, LocalServer
from hotrows import SGD, Lookup, Update
from hotrows._wire.grpc_calls import OPTIONS
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from hotrows_server._grpc.addresses import Address
from hotrows_server._workers.supervisor import SharedPort
from support import HoldableServer, T, make, metric, on_lane, rows_of, scrape, until

READ = pb.ReadRequest(ops=[{"lookup": {"table": "T", "ids": {"ints": [1]}}}])


def by_grpc(server, **options):
    return hotrows.connect(server.address, timeout=60, lanes=False, **options)


def workers_of(server):
    return psutil.Process(server.process.pid).children()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lookups(server):
    return metric(server, "hotrows_request_duration_seconds_count", op="lookup")


def test_metrics_sum_all_workers_and_survive_their_deaths(device, tmp_path):
    options = "--device", device, "--workers", "3", "--data", str(tmp_path)
    with LocalServer(*options) as server:
        with by_grpc(server) as db:
            make(db)
        clients = [by_grpc(server) for _ in range(10)]
        assert [db.read([Lookup("T", 1)])[0].rows.tolist() for db in clients] == [[3, 4]] * 10
        with pytest.raises(hotrows.NotFound):
            clients[0].read([Lookup("U", 1)])
        until(lambda: metric(server, "hotrows_streams") == 10)
        with pytest.raises(hotrows.NotFound):
            clients[0].table("U")
        assert lookups(server) == 10 and metric(server, "hotrows_workers") == 3

        first = workers_of(server)
        for worker in first:
            worker.kill()
        until(lambda: metric(server, "hotrows_worker_deaths_total") == 3)
        until(lambda: metric(server, "hotrows_workers") == 3)
        assert (lookups(server), metric(server, "hotrows_streams")) == (10, 0)
        assert metric(server, "hotrows_errors_total", error="NotFound") == 2
        series = [(sample.name, *sample.labels.items()) for sample in scrape(server)]
        assert len(series) == len(set(series))
        assert metric(server, "hotrows_table_rows") == 4
        assert metric(server, "hotrows_table_memory_bytes") == 32
        assert [db.table("T")[2].tolist() for db in clients] == [[5, 6]] * 10
        assert f"worker {first[0].pid} was ended by 'Killed'; starting another" in server.log()
        second = workers_of(server)
    assert server.process.returncode == 0 and all(map(gone, second))
    with LocalServer(*options) as server:
        assert (lookups(server), metric(server, "hotrows_table_rows")) == (0, 4)


def test_no_worker_outlives_a_killed_owner():
    with LocalServer("--device", "cpu", "--workers", "2") as server:
        workers = workers_of(server)
        workers[0].suspend()
        server.process.kill()
        until(lambda: all(map(gone, workers)))


def test_every_worker_takes_calls_and_none_opens_the_gpu(worker_server):
    clients = [by_grpc(worker_server) for _ in range(40)]
    for db in clients:
        db.wait_ready()
    port = int(worker_server.address.split(":")[1])
    for worker in workers_of(worker_server):
        assert any(each.raddr and each.laddr.port == port for each in worker.net_connections("tcp"))
        assert not [m.path for m in worker.memory_maps() if "/dev/nvidia" in m.path]
    assert on_lane(hotrows.connect(worker_server.address))


@pytest.mark.parametrize(("first", "second"), [("2", "1"), ("2", "2"), ("1", "2")])
def test_a_second_server_cannot_join_the_port(first, second):
    with LocalServer("--device", "cpu", "--workers", first) as server:
        command = [*HOTROWS, "serve", "--in-memory", "--device", "cpu", "--metrics", "off"]
        command += ["--listen", server.address, "--workers", second]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"port {server.address.split(':')[1]} is already in use" in done.stderr


def test_the_port_stays_reserved_while_no_worker_listens():
    held = SharedPort(Address("127.0.0.1", 0))
    for take in (SharedPort, lambda address: address.require_free("--listen")):
        for address in (held.address, held.address._replace(host="localhost")):
            with pytest.raises(hotrows.Unavailable, match=f"port {address.port} is already in use"):
                take(address)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_server_takes_the_port_of_one_that_was_just_killed(workers):
    with LocalServer("--device", "cpu", "--workers", workers) as first:
        (db := by_grpc(first)).wait_ready()
        family = workers_of(first)
        first.process.kill()
        until(lambda: first.process.poll() is not None and all(map(gone, family)))
    with LocalServer("--device", "cpu", "--workers", "2", "--listen", first.address):
        assert db.tables() == []


def test_a_stuck_worker_is_replaced_and_with_none_health_fails():
    with HoldableServer("--device", "cpu", "--workers", "2") as server:
        server.order("impatient")
        (stuck := workers_of(server)[0]).suspend()
        server.wait_for(f"worker {stuck.pid} has stopped answering")
        until(lambda: gone(stuck) and metric(server, "hotrows_workers") == 2)
        assert metric(server, "hotrows_healthy") == 1
        for worker in workers_of(server):
            worker.kill()
        until(lambda: metric(server, "hotrows_healthy") == 0)
        until(lambda: metric(server, "hotrows_healthy") == 1)


def test_nothing_is_kept_in_dev_shm(worker_server):
    """A container has only 64 MB of /dev/shm, which could otherwise run out."""
    rows = np.arange(25_000_000, dtype=np.float32).reshape(-1, 100)
    with (
        by_grpc(worker_server) as db,
        hotrows.connect(worker_server.address, timeout=60) as by_lane,
    ):
        table = db.load("big", rows)
        assert np.array_equal(table[np.arange(len(rows))], rows)
        assert np.array_equal(on_lane(by_lane).table("big")[range(100_000)], rows[:100_000])
        for process in (psutil.Process(worker_server.process.pid), *workers_of(worker_server)):
            paths = [each.path for each in (*process.memory_maps(), *process.open_files())]
            assert not [path for path in paths if path.startswith("/dev/shm")]


def test_calls_other_than_reads_and_writes_are_forwarded_to_the_owner(worker_server):
    with by_grpc(worker_server) as db:
        table = make(db)
        assert db.tables() == ["T"] and rows_of(table) == T and len(table) == 4
        assert db.compute("Neg", Lookup("T", [1])).tolist() == [[-3, -4]]
        with db.publish("r") as draft:
            draft.load("T", np.ones((3, 2), np.float32))
            with pytest.raises(hotrows.InvalidRequest, match="non-finite"):
                draft.load("U", np.full((3, 2), np.nan, np.float32))
            draft.load("U", np.ones((3, 2), np.float32))
        added = db.table("U")
        assert rows_of(table) == [[1, 1]] * 3 and db.rollback("r") and rows_of(table) == T
        with pytest.raises(hotrows.Conflict, match="already exists"):
            db.create_table("T", dim=1)
        with pytest.raises(hotrows.NotFound, match="no table 'U'"):
            added.to_numpy()
        with pytest.raises(KeyboardInterrupt), db.publish("s") as draft:
            draft.load("V", np.ones((1000, 2), np.float32))
            assert metric(worker_server, "hotrows_draft_bytes") == 8000
            raise KeyboardInterrupt
        until(lambda: metric(worker_server, "hotrows_draft_bytes") == 0)
        assert "hotrows_workers 2.0" in db._metrics()


def test_a_load_ends_with_its_commit(worker_server):
    steps = [
        {"begin": {"table": "T", "settings": {"dim": 1}}},
        {"end": {}},
        {"commit": {}},
    ]
    requests = queue.SimpleQueue()
    for step in steps:
        requests.put(pb.LoadRequest(**step))
    with grpc.insecure_channel(worker_server.address) as channel:
        call = HotrowsStub(channel).Load(iter(requests.get, None), timeout=60)
        assert [bool(reply.version) for reply in call] == [False, False, True]
        requests.put(None)


def test_tokens_and_the_queue_hold_through_workers(threads):
    tokens = {"HOTROWS_TOKEN": "full-0123456789ab", "HOTROWS_READ_TOKEN": "read-0123456789ab"}
    options = "--device", "cpu", "--workers", "2", "--max-queue", "8"
    with HoldableServer(*options, **tokens) as server:
        full, reader = (by_grpc(server, token=token) for token in tokens.values())
        table, step = make(full, optimizer=SGD(lr=1)), [Update("T", [0], [[1, 1]])]
        for refused in (lambda: reader.write(step), lambda: reader.drop_table("T")):
            with pytest.raises(hotrows.Denied, match="read token"):
                refused()
        with pytest.raises(hotrows.Denied, match="wrong"):
            by_grpc(server, token="wrong").tables()
        assert metric(server, "hotrows_errors_total", error="Denied") == 3

        until(lambda: metric(server, "hotrows_queue_bytes") == 0)
        server.hold()
        with pytest.raises((hotrows.Timeout, hotrows.OutcomeUnknown)):
            full.write(step, timeout=0.2)
        server.wait_for_queue(0)
        queued = [threads.submit(full.write, step) for _ in range(6)]
        server.wait_for_queue(6)
        for refused in (lambda: table[0], lambda: full.compute("Neg", [1.0])):
            with pytest.raises(hotrows.Overloaded, match="share of the queue is full, with 6"):
                refused()
        assert reader.table("T")[0].tolist() == [1, 2]
        server.release()
        assert len({each.result() for each in queued}) == 6
        until(lambda: metric(server, "hotrows_queue_bytes") == 0)
        assert table[0].tolist() == [-5, -4]

        name = re.search(r"@(hotrows-\w+-grpc)", " ".join(unix_paths(server)))[1]
        with pytest.raises(hotrows.Denied):  # The owner's own socket is for workers alone.
            hotrows.connect(f"unix-abstract:{name}", token=tokens["HOTROWS_TOKEN"]).tables()


def unix_paths(server):
    return [each.laddr for each in psutil.Process(server.process.pid).net_connections("unix")]


def test_a_write_whose_worker_dies_applies_once(threads):
    with HoldableServer("--device", "cpu", "--workers", "2") as server:
        table = make(by_grpc(server), optimizer=SGD(lr=1))
        server.hold()
        write = threads.submit(table.update, [0], [[1, 1]])
        server.wait_for_queue(1)
        for worker in workers_of(server):
            worker.kill()
        until(lambda: metric(server, "hotrows_worker_deaths_total") == 2)
        server.release()
        assert write.result() == 2 and table[0].tolist() == [0, 1]


@pytest.mark.parametrize("whom", ["owner", "all"])
def test_workers_drain(threads, whom):
    with (
        HoldableServer("--device", "cpu", "--workers", "2") as server,
        grpc.insecure_channel(server.address, OPTIONS) as channel,
    ):
        table, workers = make(by_grpc(server)), workers_of(server)
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == 1 and HotrowsStub(channel).Read(READ).version == 1
        server.hold()
        write = threads.submit(table.put, [0], [[9, 9]])
        server.wait_for_queue(1)
        for process in (server.process, *(workers if whom == "all" else ())):
            os.kill(process.pid, signal.SIGTERM)
        assert next(health).status == 2
        server.release()
        assert write.result() == 2 and server.process.wait(30) == 0
        assert all(map(gone, workers)) and "Traceback" not in server.log()
        assert "cutting off" not in server.log()


def test_a_worker_that_cannot_start_stops_the_server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'hotrows_server._workers.worker' in sys.orig_argv: os._exit(3)"
    )
    command = [*HOTROWS, "serve", "--in-memory", "--device", "cpu", "--metrics", "off"]
    done = subprocess.run(
        [*command, "--listen", "127.0.0.1:0", "--workers", "2"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "a worker could not start: it exited with 3" in done.stderr


@pytest.mark.sleeps
def test_a_short_soak(device):
    with LocalServer("--device", device, "--workers", "3") as server:
        outcome = soak.soak(server, 15)
        assert "Traceback" not in server.log(), server.log()
    total = outcome.counts.sum(0)
    assert total[[soak.WRONG, soak.MISCOUNTED, soak.FAILED]].tolist() == [0, 0, 0]
    assert outcome.killed_clients and outcome.killed_workers and not outcome.hung
    assert total[soak.WRITES] >= soak.CLIENTS
