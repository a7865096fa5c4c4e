"""This module provides the simulated disk and the servers that the storage tests use."""

import subprocess
from collections import Counter

import pytest
from simulated_disk import Disk
from storage_support import HERE, Forker, Server

from support import need_tool


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    shim = tmp_path_factory.mktemp("shim") / "disk.so"
    # Fortified headers define some of the same functions.
    flags = ["-shared", "-fPIC", "-pthread", "-U_FORTIFY_SOURCE"]
    subprocess.run([need_tool("cc"), *flags, "-o", shim, HERE / "disk.c"], check=True)
    forker = Forker(shim)
    yield forker
    forker.close()


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(forker, disk, device):
    """Return a function that starts a server on the test's disk, and does not wait for it."""
    servers = []

    def start(*options, **settings):
        servers.append(Server(forker, disk, "--device", device, *options, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


def pytest_terminal_summary(terminalreporter):
    """Report where the crash test's kills landed, including those in xdist's workers."""
    counts = Counter(
        value
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        for name, value in report.user_properties
        if name == "crash"
    )
    groups = {}
    for (group, what), count in sorted(counts.items()):
        groups.setdefault(group, []).append(f"{what} {count}")
    if groups:
        terminalreporter.section("crashes")
    for group, parts in groups.items():
        terminalreporter.line(f"{group}: {', '.join(parts)}")
