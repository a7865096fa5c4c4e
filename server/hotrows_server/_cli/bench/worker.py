"""A process that sends load. Its argument is a socket to its parent.

It is sent a Job, says READY, and is sent the time to begin. Then it sends Progress now and then,
and last a Tally or an Error. If the parent has gone, sending fails, which ends it.
"""

import asyncio
import contextlib
import gc
import selectors
import sys
from multiprocessing.connection import Connection

import hotrows
import hotrows.aio
from hotrows_server._cli.bench.processes import READY, Job, Progress
from hotrows_server._cli.bench.sender import Sender

_PROGRESS_SECONDS = 0.25


async def _work(job: Job, parent: Connection) -> None:
    async with job.connect() as db:
        table = await db.table(job.table, timeout=job.load.setup_seconds)
        sender = Sender(table, job.load, job.place)
        gc.freeze()  # Or each full collection would stall requests to walk every module.
        parent.send(READY)
        running = asyncio.create_task(sender.run(parent.recv()))
        try:
            while not (await asyncio.wait([running], timeout=_PROGRESS_SECONDS))[0]:
                parent.send(Progress(sender.tally.answered, sender.tally.errors.total()))
        finally:
            running.cancel()
        running.result()
        parent.send(sender.tally)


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
