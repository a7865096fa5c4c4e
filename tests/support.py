"""This module holds the helpers for devices, servers, metrics and data that all tests share."""

import asyncio
import functools
import inspect
import os
import shutil
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import hotrows
import hotrows_server
from examples.local_server import LocalServer

ROOT = Path(__file__).parent.parent
T = [[1, 2], [3, 4], [5, 6], [7, 8]]
# "grpc" and "aio" use gRPC alone. "workers" uses gRPC to a server that has worker processes.
REMOTE_TRANSPORTS = ["grpc", "aio", "lane", "aio_lane"]
TRANSPORTS = ["local", "grpc", "aio", "lane", "workers"]
# `make test` sets this variable. The quick suite leaves out repeated combinations, and draws fewer
# random examples.
QUICK = bool(os.environ.get("HOTROWS_TEST_QUICK"))


@functools.cache
def why_no_gpu():
    try:
        hotrows_server.open(device="cuda").close()
    except hotrows.Unavailable as error:
        return str(error)
    return None


def need_gpu():
    if why_no_gpu():
        # On a machine that is meant to have one, a skip would hide a broken build.
        (pytest.fail if os.environ.get("HOTROWS_TEST_REQUIRE_GPU") else pytest.skip)(why_no_gpu())


def need_whole_gpu():
    if os.environ.get("PYTEST_XDIST_WORKER"):
        pytest.skip("it fills the GPU, which tests in parallel need; `make test-all` runs it")


def need_tool(name):
    if (path := shutil.which(name)) is None:
        required = os.environ.get("HOTROWS_TEST_REQUIRE_TOOLS")
        (pytest.fail if required else pytest.skip)(f"no {name} on PATH")
    return path


def data_file(name):
    path = Path(os.environ.get("HOTROWS_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"no {name}; set HOTROWS_TEST_DATA to the folder that has it")
    return path


def make(db, rows=T, name="T", **settings):
    rows = np.asarray(rows, np.float32)
    table = db.create_table(name, dim=rows.shape[1], num_rows=len(rows), **settings)
    table.put(np.arange(len(rows)), rows)
    return table


def rows_of(table):
    return table.to_numpy()[1].tolist()


def contents(table):
    keys, rows = table.to_numpy()
    return dict(zip(keys.tolist(), rows.tolist(), strict=True))


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def scrape(server):
    with urllib.request.urlopen(server.metrics_url, timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]


def metric(server, name, **labels):
    matches = [s for s in scrape(server) if s.name == name and labels.items() <= s.labels.items()]
    assert matches, f"no series {name} {labels}"
    return sum(sample.value for sample in matches)


def engine_of(db):
    return db._body._transport.store.engine


def counts_of(db, table):
    return db._body._transport.store.entry(table.name).table.counts()


class HoldableServer(LocalServer):
    """A `HoldableServer` is a real server that a test can pause and resume.

    It accepts the commands that tests/helpers/holdable_server.py defines.
    """

    def __init__(self, *options, **variables):
        command = [sys.executable, str(ROOT / "tests/helpers/holdable_server.py")]
        super().__init__(*options, command=command, **variables)
        self._orders = 0

    def order(self, word):
        self._orders += 1
        self.process.stdin.write(f"{word} {self._orders}\n".encode())
        self.process.stdin.flush()
        self.wait_for(f"done {word} {self._orders}")

    def hold(self):
        self.order("hold")

    def release(self):
        self.order("release")

    def wait_for_queue(self, count):
        until(lambda: metric(self, "hotrows_queue_requests") == count)


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Awaited:
    """`Awaited` gives an asyncio client, table or model a blocking interface.

    The calls run on a real event loop in another thread, so the same tests cover both APIs.
    """

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not inspect.iscoroutinefunction(member):
            return member

        def call(*args, **kwargs):
            result = asyncio.run_coroutine_threadsafe(member(*args, **kwargs), _loop()).result()
            handle = isinstance(result, hotrows.aio.Table | hotrows.aio.Model)
            return Awaited(result) if handle else result

        return call

    def __getitem__(self, ids):
        return self.__getattr__("__getitem__")(ids)


def connect(kind, address, **options):
    options.setdefault("lanes", kind.endswith("lane"))
    if kind.startswith("aio"):
        return Awaited(hotrows.aio.connect(address, **options))
    return hotrows.connect(address, **options)


def on_lane(db):
    """Wait until a client has its lane."""
    db.wait_ready()
    until(lambda: db.transport == "lane")
    return db


def open_client(request, transport):
    """Return a client of a shared server with no tables."""
    fixtures = {"workers": "worker_server", "shards": "shards", "tls": "tls_server"}
    fixture = next((name for word, name in fixtures.items() if word in transport), "server")
    server = request.getfixturevalue(fixture)
    db = connect(transport, server.address, timeout=60, tls=getattr(server, "tls", None))
    return on_lane(db) if transport.endswith("lane") else db


def client_fixture(request):
    """Yield a client with no tables, over the transport that is the fixture's parameter."""
    if request.param == "local":
        yield request.getfixturevalue("local")
        return
    client = open_client(request, request.param)
    yield client
    client.close()
