"""This module runs the exchanges of gRPC's requests, without blocking the event loop."""

import asyncio
import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows import Overloaded
from hotrows._wire.lane_frames import Method
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.overload.reply_limiter import ReplyLimiter
from hotrows_server._metrics import Metrics
from hotrows_server._native import Engine, Exchange, Scheduler

# The event loop spins this long for a batch, because a small batch finishes sooner than a sleeping
# loop could be woken.
_SPIN_SECONDS = 100e-6
# Messages of this size or more are copied on another thread, so that they do not delay small ones.
_LARGE_BYTES = 4 << 20
# If a reply is larger than this, its exchange is freed before it is sent rather than after.
_SHRINK_BYTES = 1 << 20
# A withdrawn request normally ends within milliseconds. One that does not must not hold up a stop.
_CLOSE_SECONDS = 1.0


def too_many_large_requests() -> Overloaded:
    return Overloaded(
        "large requests are arriving faster than the server can take them in; try again later, or "
        "send fewer at once"
    )


class Dispatcher:
    """A `Dispatcher` does for gRPC what an I/O thread does for lanes: it waits for exchanges.

    It decides which of an exchange's steps run on the event loop, submits the requests that arrive
    together as one batch, and is woken by the engine's eventfd.
    """

    def __init__(self, engine: Engine, scheduler: Scheduler, metrics: Metrics) -> None:
        self._engine, self._scheduler, self._metrics = engine, scheduler, metrics
        self._last_caller: Call | None = None
        self._unvalidated_bytes = 0
        self._limiter = ReplyLimiter()
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(4, "hotrows-copy")
        # These are the reads and the writes that wait to be submitted together.
        self._batches: tuple[list[Exchange], list[Exchange]] = ([], [])
        self._running: dict[Exchange, asyncio.Future[None]] = {}
        self._loop.add_reader(engine.finished_fd, self._wake)

    async def close(self) -> None:
        """Wait for the requests that were cut off to end, so that the slow ones are logged."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._running:
                    await asyncio.wait(self._running.values())
        await asyncio.sleep(0)  # A request that has just ended is freed by a callback.
        self._loop.remove_reader(self._engine.finished_fd)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, method: Method, message: bytes, timeout: float, call: Call) -> bytes:
        """Return the reply to a request. It keeps its queue slot until the reply has been sent."""
        began = time.perf_counter()
        client = call.connection
        exchange = Exchange(self._scheduler, method, message, timeout, client.number, client.name)
        label = reply = None
        try:
            while True:
                if len(message) < _LARGE_BYTES:
                    reserved = exchange.validate()
                else:
                    reserved = await self._validate_large(exchange, len(message))
                if not reserved:
                    await self._loop.run_in_executor(self._threads, exchange.reserve)
                # No other call has submitted a request since this call's last one, so there is no
                # batch to wait for.
                if call is self._last_caller:
                    self._scheduler.submit([exchange], _SPIN_SECONDS)
                else:
                    self._last_caller = call
                    await self._submit_with_others(exchange)
                if not exchange.done and exchange.watch():
                    self._running[exchange] = finished = self._loop.create_future()
                    await finished
                if exchange.collect():
                    break
            label, writes = exchange.label, exchange.writes
            if not self._limiter.try_acquire(call):
                await self._limiter.acquire(call)
            reply = exchange.reply(_SHRINK_BYTES) or await self._large_reply(exchange, call)
            call.pending_reply = exchange, writes, self._sent
            return reply
        except asyncio.CancelledError:
            self._metrics.count_cancelled()
            raise
        finally:
            self._metrics.observe[label or exchange.label](time.perf_counter() - began)
            if reply is None:
                self._limiter.release(call)
                self._abandon(exchange)

    async def _validate_large(self, exchange: Exchange, size: int) -> bool:
        # Large requests wait for a thread before they have a queue slot, so they need their own
        # limit.
        if self._unvalidated_bytes + size > self._engine.queue_limit[1]:
            raise too_many_large_requests()
        self._unvalidated_bytes += size
        try:
            return await self._loop.run_in_executor(self._threads, exchange.validate)
        finally:
            self._unvalidated_bytes -= size

    async def _submit_with_others(self, exchange: Exchange) -> None:
        """Submit the request with the others that arrived in this iteration of the loop."""
        batch = self._batches[exchange.writes]
        batch.append(exchange)
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            with contextlib.suppress(ValueError):
                batch.remove(exchange)
            raise
        if exchange in batch:
            exchanges = batch.copy()
            batch.clear()
            self._scheduler.submit(exchanges, _SPIN_SECONDS)

    async def _large_reply(self, exchange: Exchange, call: Call) -> bytes:
        if (reply := exchange.reply(_LARGE_BYTES)) is None:
            self._limiter.charge(call, _LARGE_BYTES)
            reply = await self._loop.run_in_executor(self._threads, exchange.reply, sys.maxsize)
            assert reply is not None
            self._limiter.charge(call, len(reply) - _LARGE_BYTES)
        else:
            self._limiter.charge(call, len(reply))
        exchange.shrink()
        return reply

    def _sent(self, call: Call, exchange: Exchange, writes: bool) -> None:
        """Release the request's queue slot, once its reply has been sent."""
        self._metrics.observe_send[writes](time.perf_counter() - call.sending_since)
        self._limiter.release(call)
        exchange.close_sent()

    def _abandon(self, exchange: Exchange) -> None:
        """Withdraw or free an exchange whose reply will not be sent."""
        if exchange.try_close():
            self._running.pop(exchange, None)
        else:  # The request is still running, so it is freed when it finishes.
            self._running[exchange] = self._loop.create_future()
            self._running[exchange].add_done_callback(lambda _: exchange.try_close())

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._engine.finished_fd)
        for exchange in [each for each in self._running if each.done]:
            finished = self._running.pop(exchange)
            if not finished.done():
                finished.set_result(None)
