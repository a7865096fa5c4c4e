"""Runs serialised reads and writes on the engine, without blocking the event loop."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows_server._metrics import Metrics
from hotrows_server._native import Job
from hotrows_server._store import Store

# Seconds that the loop spins for a batch. A small one is done sooner than the loop could be woken.
_PATIENCE = 100e-6
# Messages from this size are copied on another thread, so that small ones do not wait behind them.
_LARGE_BYTES = 4 << 20


class Dispatcher:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._engine = store.engine
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(4, "hotrows-copy")
        # Both are indexed by whether a job writes.
        self._submit = (store.engine.submit, store.submit_writes)
        self._gathered: tuple[list[Job], list[Job]] = ([], [])
        self._running: dict[Job, asyncio.Future[None]] = {}
        self._loop.add_reader(self._engine.finished_fd, self._wake)

    def close(self) -> None:
        self._loop.remove_reader(self._engine.finished_fd)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(
        self, message: bytes, start: int, size: int, writes: bool, timeout: float, tag: int | None
    ) -> bytes:
        """Return the reply to the request at `start`, as a StreamReply if there is a `tag`."""
        began = time.perf_counter()
        op, job = "write" if writes else "read", None
        try:
            if size < _LARGE_BYTES:
                job = self._engine.check(message, start, size, writes, timeout)
            else:
                job = await self._loop.run_in_executor(
                    self._threads, self._engine.check, message, start, size, writes, timeout
                )
            op = job.op
            if not job.reserve_quickly():
                await self._loop.run_in_executor(self._threads, job.reserve)
            await self._start(job, writes)
            if not job.done and job.watch():
                self._running[job] = finished = self._loop.create_future()
                await finished
            if job.reply_bytes < _LARGE_BYTES:
                return job.reply(tag)
            return await self._loop.run_in_executor(self._threads, job.reply, tag)
        except asyncio.CancelledError:
            self._metrics.count_cancelled()
            raise
        finally:
            if job is not None:
                self._abandon(job)
            self._metrics.observe[op](time.perf_counter() - began)

    async def _start(self, job: Job, writes: bool) -> None:
        """Submit the job along with all others that arrived in the same turn of the loop."""
        gathered = self._gathered[writes]
        gathered.append(job)
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            with contextlib.suppress(ValueError):
                gathered.remove(job)
            raise
        if job in gathered:
            jobs = gathered.copy()
            gathered.clear()
            self._submit[writes](jobs, _PATIENCE)

    def _abandon(self, job: Job) -> None:
        """Close a job now, or if the device is still at it, once it is done."""
        if job.withdraw():
            self._running[job] = self._loop.create_future()
            self._running[job].add_done_callback(lambda _: job.close())
        else:
            self._running.pop(job, None)
            job.close()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._engine.finished_fd)
        for job in [job for job in self._running if job.done]:
            finished = self._running.pop(job)
            if not finished.done():
                finished.set_result(None)
