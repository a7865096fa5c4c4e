"""This module runs serialised reads and writes on the engine, without blocking the event loop."""

import asyncio
import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows import Overloaded
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.overload.reply_limiter import ReplyLimiter
from hotrows_server._metrics import Metrics
from hotrows_server._native import Job, Stale, peek
from hotrows_server._store import Store

# The event loop spins this long for a batch, because a small batch finishes sooner than a sleeping
# loop could be woken.
_SPIN_SECONDS = 100e-6
# Messages of this size or more are copied on another thread, so that they do not delay small ones.
_LARGE_BYTES = 4 << 20
# If a reply is larger than this, its job's memory is freed before it is sent rather than after.
_SHRINK_BYTES = 1 << 20


def too_many_large_requests() -> Overloaded:
    return Overloaded(
        "large requests are arriving faster than the server can take them in; try again later, or "
        "send fewer at once"
    )


def fallback_op(message: bytes, writes: bool | None) -> str:
    """Return the metrics' label for a request that failed before its ops were known."""
    return "write" if (peek(message)[1] if writes is None else writes) else "read"


class Dispatcher:
    """A `Dispatcher` takes each read or write from validation to its serialised reply.

    It validates the request, reserves its memory, submits the job, waits for the engine's eventfd,
    and encodes the reply. The job keeps its queue slot until the reply has been sent.
    """

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._engine = store.engine
        self._validate = store.engine.validate
        self._metrics = metrics
        self._last_caller: Call | None = None
        self._unvalidated_bytes = 0
        self._limiter = ReplyLimiter()
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(4, "hotrows-copy")
        self._submit = store.engine.submit
        # These are the reads and the writes that wait to be submitted together.
        self._batches: tuple[list[Job], list[Job]] = ([], [])
        self._running: dict[Job, asyncio.Future[None]] = {}
        self._loop.add_reader(self._engine.finished_fd, self._wake)

    def close(self) -> None:
        self._loop.remove_reader(self._engine.finished_fd)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, message: bytes, writes: bool | None, timeout: float, call: Call) -> bytes:
        """Answer a ReadRequest, a WriteRequest or, if `writes` is None, a StreamRequest."""
        began = time.perf_counter()
        op = job = None
        client, kind = call.connection.number, writes
        try:
            while True:
                if len(message) < _LARGE_BYTES:
                    job, op, writes, reserved = self._validate(message, kind, timeout, client)
                else:
                    job, op, writes, reserved = await self._validate_large(
                        message, kind, timeout, client
                    )
                if not reserved:
                    await self._loop.run_in_executor(self._threads, job.reserve)
                # No other call has submitted a job since this call's last one, so there is no batch
                # to wait for.
                if call is self._last_caller:
                    self._submit([job], _SPIN_SECONDS)
                else:
                    self._last_caller = call
                    await self._submit_with_others(job, writes)
                if not job.done and job.watch():
                    self._running[job] = finished = self._loop.create_future()
                    await finished
                if not self._limiter.try_acquire(call):
                    await self._limiter.acquire(call)
                try:
                    reply = job.reply(_SHRINK_BYTES) or await self._large_reply(job, call)
                except Stale:  # This loop is `retry_if_stale` for steps that must be awaited.
                    timeout = job.seconds_left
                    self._limiter.release(call)
                    job.try_close()
                    continue
                call.pending_reply = job, writes, self._sent
                job = None
                return reply
        except asyncio.CancelledError:
            self._metrics.count_cancelled()
            raise
        finally:
            self._metrics.observe[op or fallback_op(message, writes)](time.perf_counter() - began)
            if job is not None:
                self._limiter.release(call)
                self._abandon(job)

    async def _validate_large(
        self, message: bytes, writes: bool | None, timeout: float, client: int
    ) -> tuple[Job, str, bool, bool]:
        # Large requests wait for a thread before they have a queue slot, so they need their own
        # limit.
        if self._unvalidated_bytes + len(message) > self._engine.queue_limit[1]:
            raise too_many_large_requests()
        self._unvalidated_bytes += len(message)
        try:
            return await self._loop.run_in_executor(
                self._threads, self._validate, message, writes, timeout, client
            )
        finally:
            self._unvalidated_bytes -= len(message)

    async def _submit_with_others(self, job: Job, writes: bool) -> None:
        """Submit the job together with the others that arrived in this iteration of the loop."""
        batch = self._batches[writes]
        batch.append(job)
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            with contextlib.suppress(ValueError):
                batch.remove(job)
            raise
        if job in batch:
            jobs = batch.copy()
            batch.clear()
            self._submit(jobs, _SPIN_SECONDS)

    async def _large_reply(self, job: Job, call: Call) -> bytes:
        if (reply := job.reply(_LARGE_BYTES)) is None:
            self._limiter.charge(call, _LARGE_BYTES)
            reply = await self._loop.run_in_executor(self._threads, job.reply, sys.maxsize)
            assert reply is not None
            self._limiter.charge(call, len(reply) - _LARGE_BYTES)
        else:
            self._limiter.charge(call, len(reply))
        job.shrink()
        return reply

    def _sent(self, call: Call, job: Job, writes: bool) -> None:
        """Release the job's queue slot, once its reply has been sent."""
        self._metrics.observe_send[writes](time.perf_counter() - call.sending_since)
        self._limiter.release(call)
        job.try_close()

    def _abandon(self, job: Job) -> None:
        """Withdraw or free a job whose reply will not be sent."""
        if job.try_close():
            self._running.pop(job, None)
        else:  # The device is still running the job, so it is freed when it finishes.
            self._running[job] = self._loop.create_future()
            self._running[job].add_done_callback(lambda _: job.try_close())

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._engine.finished_fd)
        for job in [job for job in self._running if job.done]:
            finished = self._running.pop(job)
            if not finished.done():
                finished.set_result(None)
