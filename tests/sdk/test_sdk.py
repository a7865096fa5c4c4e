"""These tests cover the SDK as a Python library: handles, pickling, forks and event loops."""

import asyncio
import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from grpc._cython import cygrpc

import hotrows
import hotrows_server
from hotrows import InvalidRequest, Unavailable
from hotrows._transport.grpc import forks
from hotrows._wire.grpc_calls import OPTIONS
from hotrows_server._grpc.server import grpc_options
from support import T, make, rows_of, until


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("which", ["local", "remote"])
def test_table_handles_behave_as_python_objects(request, device, which):
    table = make(request.getfixturevalue(which))
    assert (len(table), 3 in table, 4 in table, -1 in table) == (4, True, False, False)
    with pytest.raises(InvalidRequest):
        assert 1.0 in table
    with pytest.raises(TypeError, match="not iterable"):
        list(table)
    for twin in (pickle.loads(pickle.dumps(table)), copy.deepcopy(table)):
        assert (twin.name, rows_of(twin)) == ("T", T)


def test_a_pickled_handle_works_in_another_process(remote):
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))[1].tolist())"
    assert python(code, pickle.dumps(make(remote)).hex()) == "[3.0, 4.0]\n"


def test_the_two_clients_have_the_same_methods():
    for blocking, asynchronous in (
        (hotrows.Client, hotrows.aio.Client),
        (hotrows.Table, hotrows.aio.Table),
    ):
        names = {name for name in vars(asynchronous) if not name.startswith("_")}
        assert names == {name for name in vars(blocking) if not name.startswith("_")}
        for name in names - {"name", "transport"}:
            ours, theirs = (inspect.signature(getattr(c, name)) for c in (blocking, asynchronous))
            assert ours.parameters == theirs.parameters
            assert "timeout" in ours.parameters or name == "close"


def test_an_asyncio_client_serves_many_tasks_and_several_loops(server, remote):
    make(remote)
    db = hotrows.aio.connect(server.address, timeout=60)

    async def use():
        table = pickle.loads(pickle.dumps(await db.table("T")))
        return await asyncio.gather(*(table[i % 4] for i in range(200)))

    for _ in range(2):
        assert [row.tolist() for row in asyncio.run(use())] == T * 50


def test_a_closed_client_says_so(db):
    table = make(db)
    db.close()
    db.close()
    assert table
    with pytest.raises(Unavailable, match="closed"):
        table[0]


def test_timeouts_are_checked(db):
    table = make(db)
    for bad in (-1, float("nan"), "1"):
        with pytest.raises(InvalidRequest, match="timeout"):
            table.lookup([0], timeout=bad)
    with pytest.raises(hotrows.Timeout):
        table.put([0], [[9, 9]], timeout=0)
    for long in (float("inf"), 1e30):
        assert table.lookup([0], timeout=long).rows.tolist() == [[1, 2]]
        assert table.info(timeout=long).dim == 2


def test_dropped_clients_leave_no_threads(server):
    before = threading.active_count()
    for _ in range(10):
        hotrows.connect(server.address).wait_ready()
    gc.collect()
    until(lambda: threading.active_count() <= before)


@pytest.mark.parametrize(
    "make_setting",
    [
        lambda: hotrows.SGD(-1),
        lambda: hotrows.SGD("0.1"),
        lambda: hotrows.Adagrad(eps=float("nan")),
        lambda: hotrows.Normal(float("inf")),
        lambda: hotrows.Normal(1, seed=-1),
        lambda: hotrows.Uniform(1, 0),
        lambda: hotrows.connect("http://localhost:1"),
        lambda: hotrows_server.open(device="gpu"),
        lambda: hotrows_server.open(7),
        lambda: hotrows_server.open(""),
        lambda: hotrows_server.open(durability="fsync"),
    ],
)
def test_bad_arguments_are_rejected(make_setting):
    with pytest.raises(InvalidRequest):
        make_setting()


def test_grpc_knows_every_option():
    # gRPC ignores a misspelt option without a word. Those that it knows are text in its library.
    library = Path(cygrpc.__file__).read_bytes()
    assert [name for name, _ in OPTIONS + grpc_options(1) if name.encode() not in library] == []


def test_errors_have_the_documented_classes():
    errors = [
        cls
        for cls in vars(hotrows).values()
        if isinstance(cls, type) and issubclass(cls, Exception)
    ]
    assert all(issubclass(cls, hotrows.Error) for cls in errors)
    assert [cls for cls in errors if issubclass(cls, KeyError)] == [hotrows.KeyNotFound]
    assert [cls for cls in errors if issubclass(cls, ValueError)] == [InvalidRequest]
    for cls in errors:
        twin = pickle.loads(pickle.dumps(cls("why")))
        assert (type(twin), str(twin)) == (cls, "why")


def test_importing_the_sdk_changes_nothing_of_its_host():
    code = """
import os, sys
before = dict(os.environ)
import hotrows
hotrows.connect("127.0.0.1:1")
print(dict(os.environ) == before, {"hotrows_server", "torch", "grpc"} & set(sys.modules))
"""
    assert python(code) == "True set()\n"


FORK = """
import asyncio, multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import hotrows, hotrows_server

db = hotrows.connect(sys.argv[1]) if ":" in sys.argv[1] else hotrows_server.open(device=sys.argv[1])
table = db.create_table("T", dim=2, num_rows=4)
table.put([1], [[3, 4]])

def work(_):
    try:
        return table[1].tolist()
    except hotrows.Unavailable as error:
        return "fork" in str(error) and "spawn" in str(error)

def keep_busy():
    for _ in range(1_000_000):
        table.put([0], [[1, 1]])
        if finished:
            break

finished, threads = False, ThreadPoolExecutor()
busy = [threads.submit(keep_busy) for _ in range(2 * ("busy" in sys.argv))]
if "asyncio" in sys.argv:
    loop, other = asyncio.new_event_loop(), hotrows.aio.connect(sys.argv[1])
    loop.run_until_complete(other.wait_ready())
for _ in range(20):
    with multiprocessing.get_context("fork").Pool(2) as workers:
        print(workers.map_async(work, range(2), 1).get(30), work(0))
finished = True
for thread in busy:
    thread.result()
"""


@pytest.mark.parametrize("parent", ["idle", "busy"])
def test_forked_workers_look_up_rows(server, parent):
    assert python(FORK, server.address, parent) == "[[3.0, 4.0], [3.0, 4.0]] [3.0, 4.0]\n" * 20


@pytest.mark.parametrize("lanes", [False, True])
def test_a_client_closed_under_its_callers_breaks_no_fork(server, remote, threads, lanes):
    def use(table):
        with pytest.raises(hotrows.Error):
            for _ in range(1_000_000):
                table.put([], [])
                table[0]

    make(remote)
    before = forks.streams.copy()
    for _ in range(30):
        with hotrows.connect(server.address, lanes=lanes) as db:
            users = [threads.submit(use, db.table("T")) for _ in range(4)]
            time.sleep(0.01)
        for user in users:
            user.result()
    until(lambda: forks.streams <= before)


def test_a_fork_that_grpc_cannot_survive_is_named(server):
    assert python(FORK, server.address, "asyncio") == "[True, True] [3.0, 4.0]\n" * 20


def test_an_engine_in_this_process_rejects_forked_workers(device):
    assert python(FORK, device) == "[True, True] [3.0, 4.0]\n" * 20
