"""These tests check the server's one use of grpcio's private parts, and its fallback."""

import importlib.metadata
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import hotrows
from examples.local_server import LocalServer
from support import ROOT, T, make, rows_of

WARNING = "with this release of grpcio, calls wait rather than get Overloaded"
# `hotrows serve`, as if a release of grpcio had changed one of its private parts.
SERVE = """
from grpc._cython import cygrpc
from hotrows_server._cli.main import main
{}
main()
"""
CHANGES = {
    "another signature": """
handle_rpc = cygrpc._handle_rpc
cygrpc._handle_rpc = lambda *arguments: handle_rpc(*arguments)
cygrpc._handle_rpc.__name__ = "_handle_rpc"
""",
    "a missing class": "del cygrpc._MethodResolver",
}


def test_this_grpc_lets_calls_be_taken_many_at_a_time(server):
    assert WARNING not in server.log()


@pytest.mark.parametrize("change", CHANGES)
def test_a_grpc_whose_private_parts_have_changed_gets_a_warning_and_still_serves(change, threads):
    command = [sys.executable, "-c", SERVE.format(CHANGES[change])]
    with LocalServer("--device", "cpu", command=command) as server:
        assert WARNING in server.log()
        with hotrows.connect(server.address, timeout=60, lanes=False) as db:
            table = make(db)
            assert list(threads.map(lambda key: table[key % 4].tolist(), range(64))) == T * 16
            assert db.tables() == ["T"] and rows_of(table) == T
        server.stop()
        assert server.process.returncode == 0 and "Traceback" not in server.log()


def test_one_file_uses_the_private_parts():
    sources = [*(ROOT / "client/hotrows").rglob("*.py"), *(ROOT / "server").rglob("*.py")]
    users = [path.name for path in sources if re.search(r"\bgrpc\._|cygrpc", path.read_text())]
    # protoc writes the other file.
    assert sorted(users) == ["acceptors.py", "hotrows_pb2_grpc.py"]


def test_only_the_servers_package_rejects_untested_releases():
    def accepted(project):
        listed = tomllib.loads((ROOT / project).read_text())["project"]["dependencies"]
        bounds = [str(each.specifier) for each in map(Requirement, listed) if each.name == "grpcio"]
        return SpecifierSet(",".join(bounds))

    pinned = Version(re.search(r"grpcio==(\S+)", (ROOT / "deploy/constraints.txt").read_text())[1])
    following = f"{pinned.major}.{pinned.minor + 1}"
    assert importlib.metadata.version("grpcio") in accepted("pyproject.toml")
    assert pinned in accepted("pyproject.toml") and following not in accepted("pyproject.toml")
    assert following in accepted("client/pyproject.toml")
