"""This module starts the processes that send the load, collects their counters, and ends them."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import NamedTuple

import hotrows
import hotrows.aio
from hotrows_server._cli.bench.counters import LoadCounters, OpCounters
from hotrows_server._cli.bench.workload import Workload

READY = "ready"
# A process may take this much longer than expected to start or to finish.
_GRACE_SECONDS = 120


class SenderConfig(NamedTuple):
    """A `SenderConfig` tells a sending process what to do."""

    connect: Callable[[], hotrows.aio.Client]
    table: str
    workload: Workload
    process_index: int
    """This counts from 0."""


class RequestCounts(NamedTuple):
    """`RequestCounts` counts the requests that have ended so far."""

    answered: int
    failed: int


Tick = Callable[[float | None, RequestCounts], None]
"""A `Tick` is called often with the seconds since the warm-up began, or None. It may raise."""


@contextlib.contextmanager
def _process(config: SenderConfig) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with ours, theirs:
        # This starts a fresh interpreter, since gRPC does not survive a fork, and multiprocessing's
        # "spawn" would add a tracker process that outlives the command. The child has its own
        # process group, so that Ctrl-C reaches only the parent.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hotrows_server._cli.bench.sender", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        try:
            theirs.close()
            ours.send(config)
            yield ours
        finally:
            process.kill()  # The process holds nothing that needs a clean exit.
            process.wait()


def _gather(
    pipes: list[Connection], deadline: float, tick: Callable[[RequestCounts], None]
) -> list[object]:
    """Return each process's next message other than a `RequestCounts`."""
    replies: dict[Connection, object] = {}
    progress = dict.fromkeys(pipes, RequestCounts(0, 0))
    while waiting := [pipe for pipe in pipes if pipe not in replies]:
        ready = wait(waiting, timeout=0.1)
        tick(RequestCounts(*map(sum, zip(*progress.values(), strict=True))))
        if not ready and time.monotonic() > deadline:
            raise hotrows.Error("a process that sends the load has stopped responding")
        for pipe in (pipe for pipe in waiting if pipe in ready):
            message = pipe.recv()
            if isinstance(message, hotrows.Error):
                raise message
            if isinstance(message, RequestCounts):
                progress[pipe] = message
            else:
                replies[pipe] = message
    return list(replies.values())


def run(
    connect: Callable[[], hotrows.aio.Client], table: str, workload: Workload, tick: Tick
) -> LoadCounters:
    with contextlib.ExitStack() as stack:
        try:
            configs = [SenderConfig(connect, table, workload, i) for i in range(workload.processes)]
            pipes = [stack.enter_context(_process(config)) for config in configs]
            _gather(pipes, time.monotonic() + _GRACE_SECONDS, lambda done: tick(None, done))
            begin = time.monotonic() + 0.05  # This leaves time for every process to receive it.
            for pipe in pipes:
                pipe.send(begin)
            longest = workload.warmup_seconds + workload.seconds + 2 * workload.timeout_seconds
            deadline = begin + longest + _GRACE_SECONDS
            results = _gather(pipes, deadline, lambda done: tick(time.monotonic() - begin, done))
        except (EOFError, ConnectionError):
            raise hotrows.Error(
                "a process that sends the load has died; if the host is short of memory, lower "
                "--processes, --clients or --ids"
            ) from None
        except OSError as error:
            raise hotrows.Error(f"cannot start {workload.processes} processes: {error}") from None
    total = LoadCounters({op: OpCounters() for op in workload.ops})
    for counters in results:
        assert isinstance(counters, LoadCounters)
        total.merge(counters)
    return total
