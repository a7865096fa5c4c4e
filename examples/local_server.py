"""This module runs `hotrows serve` in child processes, for the examples and the tests."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

HOTROWS = (sys.executable, "-m", "hotrows_server")


@contextlib.contextmanager
def reserved_address() -> Iterator[str]:
    """Yield a loopback address at which a server can be started, and later restarted.

    While the server is down, the system could give its port to another program. A socket that is
    bound but never listens prevents that. SO_REUSEADDR lets the server bind the port as well.
    """
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{placeholder.getsockname()[1]}"


class LocalServer:
    """A `LocalServer` is a server in a child process, listening on free loopback ports.

    It keeps its tables in memory unless `options` include `--data`.
    """

    def __init__(self, *options: str, command: Sequence[str] = HOTROWS, **variables: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        # The caller's HOTROWS_* variables are meant for another server, so they are not inherited.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HOTROWS_")}
        addresses = {"HOTROWS_LISTEN": "127.0.0.1:0", "HOTROWS_METRICS": "127.0.0.1:0"}
        self.process = subprocess.Popen(
            [*command, "serve", *([] if "--data" in options else ["--in-memory"]), *options],
            env=inherited | addresses | variables,
            stdin=subprocess.PIPE,
            stderr=self._log,
        )
        try:
            self.address = self.wait_for(r"listening on (\S+);")[1]
            self.metrics_url = self.wait_for(r"metrics at (\S+/metrics)")[1]
            self.wait_for(r"\bready\b")
        except BaseException:
            self.stop()
            raise

    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def wait_for(self, pattern: str, seconds: float = 120) -> re.Match[str]:
        """Wait until the server's log matches `pattern`, and return the match."""
        deadline = time.monotonic() + seconds
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, self.log()):
                return match
            if over:
                raise RuntimeError(f"the server did not get as far as {pattern!r}:\n{self.log()}")
            time.sleep(0.01)

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()


class LocalShards:
    """`LocalShards` runs one `LocalServer` for each shard of a cluster.

    If `data` is given, each shard keeps its tables in a numbered folder under that path.
    """

    def __init__(
        self,
        count: int,
        *options: str,
        data: str | os.PathLike[str] | None = None,
        server: Callable[..., LocalServer] = LocalServer,
    ) -> None:
        self._count, self._options, self._data, self._server = count, options, data, server
        self._reservations = contextlib.ExitStack()
        addresses = [self._reservations.enter_context(reserved_address()) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            starts = [threads.submit(self._start, *shard) for shard in enumerate(addresses)]
        self.servers = [start.result() for start in starts if not start.exception()]
        for start in starts:
            if error := start.exception():
                self.__exit__()
                raise error

    @property
    def address(self) -> list[str]:
        return [server.address for server in self.servers]

    def _start(self, index: int, address: str, *options: str) -> LocalServer:
        shard = "--shard", f"{index}/{self._count}", "--listen", address
        data = () if self._data is None else ("--data", os.path.join(self._data, str(index)))
        return self._server(*shard, *data, *self._options, *options)

    def kill(self, index: int) -> None:
        self.servers[index].process.kill()
        self.servers[index].process.wait()

    def restart(self, index: int, *options: str) -> None:
        """Restart a shard at its previous address, unless `options` give another address."""
        old = self.servers[index]
        old.__exit__()
        self.servers[index] = self._start(index, old.address, *options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._reservations, ThreadPoolExecutor(self._count) as threads:
            list(threads.map(LocalServer.__exit__, self.servers))
