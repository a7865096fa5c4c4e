"""These tests reach all shards by one DNS name, as a Kubernetes headless service provides.

Each simulated pod has its own loopback address.
"""

import contextlib
import os
import signal
import socket

import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows._shards import probing
from hotrows_server._cli.reshard.copying import reshard
from support import T, connect, make, rows_of
from tls_support import make_certificates


class Service:
    """A `Service` simulates the DNS name of a set of pods.

    gRPC resolves localhost by itself, to 127.0.0.1. The SDK's own lookup is patched to return every
    pod.
    """

    def __init__(self, monkeypatch, stack):
        self.pods, self._port, self._stack = {}, 0, stack
        monkeypatch.setattr(probing, "resolve", self._resolve)

    def _resolve(self, host, port):
        assert host == "localhost"
        return [(socket.AF_INET, (f"127.0.0.{number}", port)) for number in self.pods]

    def start(self, number, *options):
        listen = "--listen", f"127.0.0.{number}:{self._port}"
        pod = self._stack.enter_context(LocalServer("--device", "cpu", *listen, *map(str, options)))
        self.pods[number], self._port = pod, int(pod.address.rpartition(":")[2])
        self.name = f"localhost:{self._port}"

    def stop(self, number):
        self.pods.pop(number).stop()


@pytest.fixture
def service(monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Service(monkeypatch, stack)


def test_clients_follow_pods_as_they_come_move_and_are_resharded(service, tmp_path, threads):
    def start(number, index, count):
        service.start(number, "--shard", f"{index}/{count}", "--data", folders(count)[index])

    def folders(count):
        return [str(tmp_path / f"{index}-of-{count}") for index in range(count)]

    start(1, 2, 3)
    start(2, 0, 3)
    db, other = connect("lane", service.name, timeout=60), connect("aio", service.name, timeout=60)
    with pytest.raises(hotrows.Unavailable, match="shards 0 and 2 of 3, and not to shard 1"):
        db.wait_ready(timeout=1)
    waiting = threads.submit(make, db)
    start(3, 1, 3)
    tables = waiting.result(), other.table("T")

    service.stop(3)
    waiting = [threads.submit(table.put, [1], [T[1]]) for table in tables]
    start(4, 1, 3)
    assert all(len(write.result()) == 3 for write in waiting)
    assert [table[[0, 1, 2, 3]].tolist() for table in tables] == [T, T]

    service.pods[4].process.send_signal(signal.SIGSTOP)
    os.waitpid(service.pods[4].process.pid, os.WUNTRACED)
    with pytest.raises(hotrows.OutcomeUnknown) as unsettled:
        db.write(ops := [hotrows.Put("T", [0], [T[0]])], timeout=0.5)
    service.pods[4].process.send_signal(signal.SIGCONT)

    for old, count in ((3, 2), (2, 1)):
        for number in list(service.pods):
            service.stop(number)
        reshard(folders(old), folders(count), None, print)
        for index in range(count):
            start(1 + index, index, count)
        for table in tables:
            version = table.put([1], [T[1]])
            assert rows_of(table) == T and (isinstance(version, int) or len(version) == count)
        with pytest.raises(hotrows.OutcomeUnknown, match="as after a reshard"):
            db.write(ops, write_id=unsettled.value.write_id)
    assert db.compute("Neg", [1.0]).tolist() == [-1]
    db.close()
    other.close()


def test_tls_checks_the_services_name(service, tmp_path):
    make_certificates(tmp_path)  # For localhost and 127.0.0.1, but not 127.0.0.2.
    files = "--tls-cert", tmp_path / "server.crt", "--tls-key", tmp_path / "server.key"
    for index in (0, 1):
        service.start(1 + index, "--shard", f"{index}/2", *files)
    tls = hotrows.TLS(ca=tmp_path / "ca.crt")
    with hotrows.connect(service.name, tls=tls, timeout=60) as db:
        assert rows_of(make(db)) == T
    by_address = hotrows.connect([pod.address for pod in service.pods.values()], tls=tls, timeout=1)
    with by_address, pytest.raises(hotrows.Unavailable, match="127.0.0.2"):
        by_address.tables()
