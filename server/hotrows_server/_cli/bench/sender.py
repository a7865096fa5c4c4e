"""This module is the program of a sending process, which schedules and times its requests.

Its argument is the descriptor of a socket to its parent. It receives a `SenderConfig`, replies
`READY`, and receives the time to begin. It then sends `RequestCounts` periodically, and finally its
`LoadCounters` or an error. If the parent has gone, sending fails, which ends the process.
"""

import asyncio
import contextlib
import gc
import itertools
import math
import selectors
import sys
import time
from multiprocessing.connection import Connection

import numpy as np

import hotrows
import hotrows.aio
from hotrows_server._cli.bench.counters import LATE_SECONDS, UNSENT, LoadCounters, OpCounters
from hotrows_server._cli.bench.processes import READY, RequestCounts, SenderConfig
from hotrows_server._cli.bench.samples import Samples
from hotrows_server._cli.bench.workload import Workload

# After these errors every later request would fail too, so they end the run.
_FATAL = (hotrows.Denied, hotrows.InvalidRequest, hotrows.NotFound)


class Sender:
    """A `Sender` sends one process's share of the workload, and counts the results."""

    def __init__(self, table: hotrows.aio.Table, workload: Workload, index: int) -> None:
        self.counters = LoadCounters({op: OpCounters() for op in workload.ops})
        self._table = table
        self._workload = workload
        self._index = index
        self._samples = Samples(workload, seed=index)
        # Zero gradients cost the server as much as any others, and leave the rows unchanged for
        # checking.
        rows = workload.ids if workload.update_share else 0
        self._grads = np.zeros((rows, workload.dim), np.float32)
        self._start = self._end = math.inf

    async def run(self, begin: float) -> None:
        """Send the workload from `begin`, a time on the monotonic clock that processes share."""
        workload = self._workload
        self._start = begin + workload.warmup_seconds
        self._end = self._start + workload.seconds
        await asyncio.sleep(begin - time.monotonic())
        used = time.thread_time()
        try:
            async with asyncio.TaskGroup() as tasks:
                if workload.rate is not None:
                    await self._keep_rate(tasks, workload.rate)
                else:
                    numbers = itertools.count()
                    for _ in range(self._index, workload.clients or 0, workload.processes):
                        tasks.create_task(self._run_client(numbers))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        elapsed = max(time.monotonic(), self._end) - begin
        self.counters.busy_share = (time.thread_time() - used) / elapsed

    async def _run_client(self, numbers: "itertools.count[int]") -> None:
        while time.monotonic() < self._end:
            await self._send(self._workload.op_of(next(numbers)), None)

    async def _keep_rate(self, tasks: asyncio.TaskGroup, rate: float) -> None:
        """Send each request when it is due, or as soon after as possible.

        The requests that wait to be sent are only a range of numbers, so a backlog takes no memory.
        """
        workload = self._workload
        # Processes take turns, so that requests are evenly spaced over all of them.
        gap, first = workload.processes / rate, self._index / rate - workload.warmup_seconds

        def count_scheduled_before(seconds: float) -> int:
            """Count this process's requests that are due before a time since the warm-up's end."""
            return max(0, math.ceil(round((seconds - first) / gap, 6)))

        first_measured, count = count_scheduled_before(0), count_scheduled_before(workload.seconds)
        in_flight = asyncio.Semaphore(workload.max_unanswered)
        number = 0
        while number < count:
            # This yields to the event loop even when sending is behind, or no answer would be read.
            await asyncio.sleep(self._start + first + number * gap - time.monotonic())
            self.counters.waited_for_answers |= in_flight.locked()
            await in_flight.acquire()
            # Requests that are more than a timeout late are dropped, which bounds the run's length.
            elapsed = time.monotonic() - self._start
            expired = min(count_scheduled_before(elapsed - workload.timeout_seconds), count)
            if expired > number:
                self._count_unsent(max(number, first_measured), max(expired, first_measured))
                number = expired
            if number < count:
                op, due = workload.op_of(number), self._start + first + number * gap
                task = tasks.create_task(self._send(op, due, number >= first_measured))
                task.add_done_callback(lambda _: in_flight.release())
                number += 1

    def _count_unsent(self, first: int, end: int) -> None:
        updates = self._workload.updates_before(end) - self._workload.updates_before(first)
        for op, count in (("update", updates), ("lookup", end - first - updates)):
            if count:
                self.counters.ops[op].errors[UNSENT] += count

    async def _send(self, op: str, due: float | None, measured: bool = True) -> None:
        window = self._samples.window()
        ids, rows, failure = self._samples.ids[window], None, None
        sent = time.monotonic()
        try:
            if op == "lookup":
                rows = (await self._table.lookup(ids)).rows
            else:
                await self._table.update(ids, self._grads)
        except _FATAL:
            raise
        except hotrows.Error as error:
            failure = type(error).__name__
            self.counters.examples.setdefault(failure, str(error))
        ended = time.monotonic()

        op_counters = self.counters.ops[op]
        if failure is None and self._start <= ended < self._end:
            op_counters.answered_in_time += 1
        if due is None:
            # A request is measured if it ends after the warm-up. Otherwise a stall that began in
            # the warm-up would be missed.
            measured, due = ended >= self._start, sent
        elif measured:
            self.counters.send_delay.add(sent - due)
            self.counters.late += sent - due > LATE_SECONDS
        if measured and failure is None:
            op_counters.latency.add(ended - due)
        elif measured and failure is not None:
            op_counters.errors[failure] += 1

        if rows is not None:
            self._samples.check(window, rows)
        elif failure is not None:
            await asyncio.sleep(0)  # A call can fail without ever yielding.


_PROGRESS_SECONDS = 0.25


async def _work(config: SenderConfig, parent: Connection) -> None:
    async with config.connect() as db:
        table = await db.table(config.table, timeout=config.workload.setup_seconds)
        sender = Sender(table, config.workload, config.process_index)
        gc.freeze()  # Otherwise each full collection would stall requests to scan every module.
        parent.send(READY)
        running = asyncio.create_task(sender.run(parent.recv()))
        try:
            while not (await asyncio.wait([running], timeout=_PROGRESS_SECONDS))[0]:
                parent.send(RequestCounts(sender.counters.answered, sender.counters.errors.total()))
        finally:
            running.cancel()
        running.result()
        parent.send(sender.counters)


def _new_loop() -> asyncio.AbstractEventLoop:
    # epoll and uvloop round a sleep up to a millisecond, which would be counted as latency.
    return asyncio.SelectorEventLoop(selectors.SelectSelector())


def _main() -> None:
    parent = Connection(int(sys.argv[1]))
    with (
        contextlib.suppress(EOFError, ConnectionError),
        asyncio.Runner(loop_factory=_new_loop) as runner,
    ):
        try:
            runner.run(_work(parent.recv(), parent))
        except hotrows.Error as error:
            parent.send(error)


if __name__ == "__main__":
    _main()
