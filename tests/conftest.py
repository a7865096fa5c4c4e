"""This module configures pytest, and defines the server and client fixtures of all the tests."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

import hotrows
import hotrows_server
import quick_suite
from examples.local_server import LocalServer, LocalShards, reserved_address
from support import (
    QUICK,
    REMOTE_TRANSPORTS,
    TRANSPORTS,
    HoldableServer,
    client_fixture,
    need_gpu,
)
from tls_support import make_certificates

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# The user may have set HOTROWS_* variables for a server of their own, so remove them. Keep the test
# settings, and the variables about CUDA and its libraries, which describe this machine.
for name in list(os.environ):
    if name.startswith("HOTROWS_") and not name.startswith(("HOTROWS_TEST_", "HOTROWS_CU")):
        del os.environ[name]


# A shell makes its background jobs ignore SIGINT, but some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    """Use one more worker than there are cores, since tests often wait. Over 12 overload a GPU."""
    return min(len(os.sched_getaffinity(0)) + 1, 12)


@pytest.hookimpl(trylast=True)  # This must run after pytest has grouped the tests by device.
def pytest_collection_modifyitems(config, items):
    if QUICK:
        repeated = quick_suite.repeated(items)
        config.hook.pytest_deselected(items=list(repeated))
        items[:] = [item for item in items if item not in repeated]
    items.sort(key=lambda item: not item.get_closest_marker("sleeps"))


def pytest_terminal_summary(terminalreporter):
    """List the skips by reason. With -rs, a missing GPU would take hundreds of lines."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:>5} {reason}")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return request.param


def shared(*options):
    """Yield a server for the whole session, and then check that it neither crashed nor raised."""
    with LocalServer(*options) as server:
        yield server
        assert server.process.poll() is None, server.log()
        for trouble in ("Traceback", "starting another"):
            assert trouble not in server.log(), server.log()


def emptied(server):
    """Yield the server, and then drop all its tables and models."""
    yield server
    with hotrows.connect(server.address, tls=getattr(server, "tls", None)) as db:
        for name in db.tables():
            db.drop_table(name)
        for name in db.models():
            db.drop_model(name)


@pytest.fixture(scope="session")
def shared_server(device):
    yield from shared("--device", device)


@pytest.fixture(scope="session")
def shared_worker_server(device):
    yield from shared("--device", device, "--workers", "2")


@pytest.fixture(scope="session")
def shared_tls_server(device, tmp_path_factory):
    at = make_certificates(tmp_path_factory.mktemp("tls"))
    identity = "--tls-cert", str(at / "server.crt"), "--tls-key", str(at / "server.key")
    for server in shared("--device", device, *identity, "--tls-client-ca", str(at / "ca.crt")):
        server.tls = hotrows.TLS(ca=at / "ca.crt", cert=at / "client.crt", key=at / "client.key")
        yield server


@pytest.fixture(scope="session")
def shared_shards(device):
    with LocalShards(3, "--device", device) as shards:
        yield shards
        for server in shards.servers:
            assert server.process.poll() is None and "Traceback" not in server.log(), server.log()


@pytest.fixture
def shards(shared_shards):
    """Three shards with no tables."""
    yield from emptied(shared_shards)


@pytest.fixture
def server(shared_server):
    """A server with no tables."""
    yield from emptied(shared_server)


@pytest.fixture
def worker_server(shared_worker_server):
    """A server with two workers and no tables."""
    yield from emptied(shared_worker_server)


@pytest.fixture
def tls_server(shared_tls_server):
    """A server with mutual TLS and no tables. Its `tls` has the settings for a client."""
    yield from emptied(shared_tls_server)


@pytest.fixture
def listen():
    """Yield the `--listen` option for a server that the test will restart at the same address."""
    with reserved_address() as address:
        yield "--listen", address


@pytest.fixture
def holdable(device, listen):
    limits = "--max-queue", "8", "--max-message-mib", "1"
    with HoldableServer("--device", device, *listen, *limits) as server:
        yield server
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def local(device):
    with hotrows_server.open(device=device) as db:
        yield db


@pytest.fixture
def remote(server):
    with hotrows.connect(server.address, timeout=60) as db:
        yield db


@pytest.fixture(params=TRANSPORTS)
def db(request, device):
    """A client with no tables, over each device and transport."""
    yield from client_fixture(request)


@pytest.fixture(params=REMOTE_TRANSPORTS)
def kind(request):
    return request.param


@pytest.fixture
def split(shards):
    """A client of three shards with no tables."""
    with hotrows.connect(shards.address, timeout=60) as db:
        yield db
