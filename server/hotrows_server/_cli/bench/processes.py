"""Starts the processes that send the load, gathers what they count, and ends them."""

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
# How much longer than it should a process may take, to start or to finish.
_GRACE_SECONDS = 120


class SenderConfig(NamedTuple):
    connect: Callable[[], hotrows.aio.Client]
    table: str
    workload: Workload
    process_index: int
    """Among the processes, from 0."""


class Progress(NamedTuple):
    answered: int
    failed: int


Tick = Callable[[float | None, Progress], None]
"""Is called often with the seconds since the warm-up began, if it has. It may raise."""


@contextlib.contextmanager
def _process(config: SenderConfig) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with ours, theirs:
        # A fresh interpreter, since gRPC does not survive a fork; multiprocessing's "spawn" would
        # add a tracker process that outlives us. In its own group, Ctrl-C reaches only us.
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
            process.kill()  # It holds nothing that needs a tidier end.
            process.wait()


def _gather(
    pipes: list[Connection], deadline: float, tick: Callable[[Progress], None]
) -> list[object]:
    """Wait for each process's next message that is not its progress."""
    replies: dict[Connection, object] = {}
    progress = dict.fromkeys(pipes, Progress(0, 0))
    while waiting := [pipe for pipe in pipes if pipe not in replies]:
        ready = wait(waiting, timeout=0.1)
        tick(Progress(*map(sum, zip(*progress.values(), strict=True))))
        if not ready and time.monotonic() > deadline:
            raise hotrows.Error("a process that sends the load has stopped responding")
        for pipe in (pipe for pipe in waiting if pipe in ready):
            message = pipe.recv()
            if isinstance(message, hotrows.Error):
                raise message
            if isinstance(message, Progress):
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
            begin = time.monotonic() + 0.05  # Time for all of them to hear of it.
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
