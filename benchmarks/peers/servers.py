"""This module starts Valkey and the gRPC peers on free loopback ports, and fills Valkey."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.peers.rows import Ids, truth

# Valkey prefetches at most this many keys at once, so the compiled client sends MGETs of this size.
PREFETCHED_KEYS = 128


@contextlib.contextmanager
def grpc_peer(*arguments: str, processes: int = 1) -> Iterator[str]:
    """Start `grpc_server` in processes that share one port, and yield its address."""
    with contextlib.ExitStack() as stack:

        def start(port: int) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", "benchmarks.peers.grpc_server", str(port), *arguments]
            return stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )

        def port_of(server: subprocess.Popen[bytes]) -> int:
            assert server.stdout is not None
            return int(server.stdout.readline())

        port = port_of(start(0))
        others = [start(port) for _ in range(processes - 1)]
        assert all(port_of(each) == port for each in others)
        yield f"127.0.0.1:{port}"


def redis_py_client(address: str) -> Any:
    import redis
    from redis.utils import HIREDIS_AVAILABLE

    assert HIREDIS_AVAILABLE, "redis-py needs hiredis to be at its best"
    host, port = address.split(":")
    return redis.Redis(host, int(port), protocol=2, single_connection_client=True)


def valkey_keys(keys: Ids) -> list[bytes]:
    """Return binary keys of up to 4 bytes, which are faster than decimal keys or hash fields."""
    packed: list[bytes] = keys.astype("<u4").view("S4").tolist()
    return packed


def fill_valkey(address: str, keys: Ids) -> None:
    """Replace Valkey's contents with one key for each row, whose value is the row's bytes."""
    with contextlib.closing(redis_py_client(address)) as client:
        client.flushall()
        for part in np.array_split(keys, len(keys) // 10_000 + 1):
            client.mset(dict(zip(valkey_keys(part), map(bytes, truth(part)), strict=True)))


@contextlib.contextmanager
def valkey_server(io_threads: int) -> Iterator[str]:
    import redis

    if (program := shutil.which("valkey-server")) is None:
        sys.exit("There is no valkey-server on PATH; conda-forge has a package of that name.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"bind": "127.0.0.1", "port": port, "save": "", "io-threads": io_threads}
    options["prefetch-batch-max-size"] = PREFETCHED_KEYS
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    with subprocess.Popen([program, *words], stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(200):
                with contextlib.suppress(redis.ConnectionError):
                    redis_py_client(f"127.0.0.1:{port}").close()
                    break
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
