"""This module starts the servers and clients of the `calls` benchmark, all at the same time."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import hotrows
import hotrows_server
from benchmarks.interfaces.bare import Exchange, bare_log, bare_socket
from benchmarks.interfaces.cases import Case, Handles, checked_call, create_tables, open_handles
from benchmarks.storage.disk import NO_AUTOMATIC_SNAPSHOTS
from examples.local_server import LocalServer

IN_PROCESS, CPU_IN_PROCESS = "in process", "CPU in process"
SOCKET, TLS_SOCKET, SYNC = "socket", "TLS socket", "append and sync"
_TIMEOUT = 120  # The first run of a model compiles its kernels.


class Interface(NamedTuple):
    """An `Interface` is one way to reach a server, with the baselines that it is judged against."""

    name: str
    server: str = "plain"
    asyncio: bool = False
    lanes: bool = True
    engine: str = IN_PROCESS
    socket: str = SOCKET


BLOCKING = Interface("blocking")
INTERFACES = (
    BLOCKING,
    Interface("asyncio", asyncio=True),
    Interface("TLS", "tls", socket=TLS_SOCKET),
    Interface("asyncio TLS", "tls", asyncio=True, socket=TLS_SOCKET),
    Interface("log", "log"),
    Interface("CPU server", "cpu", engine=CPU_IN_PROCESS),
    Interface("gRPC", lanes=False),
)


class Setup(NamedTuple):
    """A `Setup` holds everything that is running, by name."""

    interfaces: list[Interface]
    servers: dict[str, LocalServer]
    clients: dict[str, Handles]  # This has the engines in this process, and the interfaces.
    bare: dict[str, Exchange]


def _make_certificate(path: Path) -> None:
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=calls"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-out", str(path), "-keyout", str(path.with_suffix(".key"))
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)


def _export_model(path: Path) -> Path:
    """Export the DLRM in another process, so that torch's threads stay out of this one."""
    command = [sys.executable, "-m", "benchmarks.compute.dlrm", str(path)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    return path


@contextlib.contextmanager
def started(
    device: str, interfaces: list[Interface], cases: list[Case], runner: asyncio.Runner
) -> Iterator[Setup]:
    """Start what the interfaces need. The asyncio clients belong to the runner's event loop."""
    setup = Setup(interfaces, {}, {}, {})
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _make_certificate(certificate := folder / "server.crt")
        server_options = {
            "tls": ("--tls-cert", certificate, "--tls-key", certificate.with_suffix(".key")),
            "log": ("--data", folder / "data", "--durability", "sync", *NO_AUTOMATIC_SNAPSHOTS),
        }

        def connect(interface: Interface) -> Any:
            function = hotrows.aio.connect if interface.asyncio else hotrows.connect
            tls = hotrows.TLS(ca=certificate) if interface.server == "tls" else None
            address = setup.servers[interface.server].address
            return function(address, tls=tls, lanes=interface.lanes, timeout=_TIMEOUT)

        async def fill(db: hotrows.Client) -> Handles:
            create_tables(db)
            if model:
                db.load_model("dlrm", model.result())
            handles = await open_handles(db)
            for case in cases:  # Kernels are compiled here, by all servers at once.
                await checked_call(case, handles, case.draw())
            return handles

        def start_engine(name: str) -> None:
            db = hotrows_server.open(device=device if name == IN_PROCESS else "cpu")
            setup.clients[name] = asyncio.run(fill(stack.enter_context(db)))

        def start_server(name: str) -> None:
            options = "--device", "cpu" if name == "cpu" else device, *server_options.get(name, ())
            server = setup.servers[name] = stack.enter_context(LocalServer(*map(str, options)))
            stack.callback(server.process.kill)  # A kill skips the final snapshot.
            with connect(Interface(name, name)) as db:
                asyncio.run(fill(db))

        def start_socket(name: str) -> None:
            connection = bare_socket(certificate if name == TLS_SOCKET else None)
            setup.bare[name] = stack.enter_context(connection)

        with ThreadPoolExecutor(2 * len(INTERFACES)) as threads:
            needs_model = any(case.needs_model for case in cases)
            model = threads.submit(_export_model, folder / "dlrm.onnx") if needs_model else None
            starts = [
                threads.map(start_server, {each.server for each in interfaces}),
                threads.map(start_engine, {each.engine for each in interfaces}),
                threads.map(start_socket, {each.socket for each in interfaces}),
            ]
            for start in starts:
                list(start)
        if "log" in setup.servers:
            setup.bare[SYNC] = stack.enter_context(bare_log(folder))
        for interface in interfaces:
            db = connect(interface)
            if interface.asyncio:
                stack.callback(lambda db: runner.run(db.close()), db)
            else:
                stack.enter_context(db)
            setup.clients[interface.name] = runner.run(open_handles(db))
        yield setup
