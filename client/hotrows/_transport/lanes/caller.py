"""This module runs calls on the lanes of a pool, and decides how many lanes each one uses."""

import asyncio
import ssl
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from hotrows._common.errors import Unavailable
from hotrows._common.planning.plan import Plan
from hotrows._common.results import ReadResult
from hotrows._transport.lanes.exchange import (
    Reply,
    error_in,
    exchange,
    exchange_in_parts,
    exchange_large,
)
from hotrows._transport.lanes.pool import LanePool
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.lane_frames import DONE, NOT_RUN, Method, request_head
from hotrows._wire.lane_rows import dims_of, expected_bytes
from hotrows._wire.lane_socket import Expired, Lane, Steps
from hotrows._wire.requests import Parts

# A message is spread over one lane for each this many bytes. A smaller part would take less time to
# move than a thread takes to wake.
_PART_BYTES = 1 << 20
_MIN_ESTIMATED_BYTES = 2048  # The reply to a smaller read is assumed to be small too.
_LARGE_BYTES = 64 << 10  # A smaller request fits in the receiver's buffer.
_READ = Method.READ

# These errors of an exchange mean that its request must be sent again by gRPC, which has the rules
# for retries.
USE_GRPC = CallFailed, Unavailable


class LaneCaller:
    """A `LaneCaller` makes one attempt at a call, and returns its lanes to the pool afterwards."""

    def __init__(self, pool: LanePool, on_unanswered: Callable[[float], None]) -> None:
        """`on_unanswered` learns that a call got no answer, and when that call began."""
        self.pool, self._on_unanswered = pool, on_unanswered
        # Only one call at a time uses several lanes, because concurrent calls do so between them.
        self._spreading = threading.Lock()
        self._dims: dict[str, int] = {}  # These are the dims of tables that had large reads.

    async def read(
        self, body: Parts, size: int, plans: list[Plan], deadline: float
    ) -> list[ReadResult] | None:
        """Return the results of a read, or None if it must go by gRPC."""
        lane = self.pool.take_idle(size) or await self.pool.wait_for_lane(size, deadline)
        if lane is None:
            return None
        try:
            reply = await self.run(lane, _READ, body, size, plans, deadline, deadline)
        except USE_GRPC:
            return None
        results: list[ReadResult] = reply[3]
        return results

    def run(
        self,
        lane: Lane,
        method: Method,
        body: Parts,
        size: int,
        plans: list[Plan] | None,
        deadline: float,
        wait_until: float,
    ) -> Awaitable[Reply]:
        """Run a request on a lane from the pool, and on further lanes if its messages are large.

        Raise the server's error, or CallFailed if the lane breaks or has no reply by `wait_until`.
        """
        lane.used_at = now = time.monotonic()
        timeout, run = deadline - now, exchange
        if size >= _MIN_ESTIMATED_BYTES:
            if (largest := self._largest_message(size, plans)) >= 2 * _PART_BYTES:
                return self._run_large(
                    lane, method, body, size, plans, timeout, wait_until, largest
                )
            if size >= _LARGE_BYTES:
                run = exchange_large
        header = request_head(size, method, 0, 1, self.pool.client, timeout, 0)
        steps = run(lane.socket, header, body, size, plans)
        return self._finish([lane], lane.run(steps, wait_until), plans)

    def _largest_message(self, size: int, plans: list[Plan] | None) -> int:
        """Estimate the larger of a request of this size and its reply."""
        if plans and self._dims:
            return max(size, expected_bytes(plans, self._dims))
        return size

    async def _run_large(
        self,
        lane: Lane,
        method: Method,
        body: Parts,
        size: int,
        plans: list[Plan] | None,
        timeout: float,
        wait_until: float,
        largest: int,
    ) -> Reply:
        spreads, lanes = self._spreading.acquire(blocking=False), [lane]
        try:
            if spreads:
                lanes += self.pool.take_more(lane, largest // _PART_BYTES - 1)
            for each in lanes:
                each.used_at = lane.used_at
            running = exchange_in_parts(
                lanes, method, self.pool.client, timeout, body, size, plans, wait_until
            )
            return await self._finish(lanes, running, plans)
        finally:
            if spreads:
                self._spreading.release()

    def start_read(
        self, body: Parts, size: int, plans: list[Plan], deadline: float
    ) -> tuple[Lane, Steps[Reply]] | None:
        """Send a read without waiting, unless it needs several lanes or no lane is idle.

        The caller must then call `finish_read`, or discard the lane.
        """
        run = exchange
        if size >= _MIN_ESTIMATED_BYTES:
            if self._largest_message(size, plans) >= 2 * _PART_BYTES:
                return None
            if size >= _LARGE_BYTES:
                run = exchange_large
        if (lane := self.pool.take_idle(size)) is None:
            return None
        lane.used_at = now = time.monotonic()
        header = request_head(size, _READ, 0, 1, self.pool.client, deadline - now, 0)
        steps = run(lane.socket, header, body, size, plans)
        try:
            next(steps)
        except BaseException as error:
            unsent = isinstance(error, StopIteration)
            self.pool.discard(lane, everything=unsent)
            if unsent:
                return None
            raise
        return lane, steps

    async def finish_read(
        self, lane: Lane, steps: Steps[Reply], plans: list[Plan], deadline: float
    ) -> Any:
        """Return the results of a read that has started, or None if it must go by gRPC."""
        try:
            return (await self._finish([lane], lane.run(steps, deadline), plans))[3]
        except USE_GRPC:
            return None

    async def _finish(
        self, lanes: list[Lane], running: Awaitable[Reply], plans: list[Plan] | None
    ) -> Reply:
        """Wait for an exchange, and then keep its lanes or close them."""
        try:
            reply = await running
        except BaseException as error:
            # If one lane broke, the others have probably broken too.
            broke = isinstance(error, OSError) and not isinstance(error, Expired)
            for lane in lanes:
                self.pool.discard(lane, everything=broke)
            # The kernel's own timeout counts too, but a reset is an answer.
            gave_up = isinstance(error, OSError | asyncio.CancelledError)
            if gave_up and not isinstance(error, ConnectionError):
                self._on_unanswered(lanes[0].used_at)
            if isinstance(error, OSError):
                raise CallFailed("UNAVAILABLE" if broke else "DEADLINE_EXCEEDED") from None
            raise
        while lanes:
            lane = lanes.pop()
            if reply[0] == NOT_RUN:
                self.pool.discard(lane, everything=True)
            else:
                self.pool.put_back(lane)
        if reply[0] != DONE:
            raise error_in(reply)
        # Python decrypts one short record in each call, so threads would only compete for the GIL.
        if reply[2] >= 2 * _PART_BYTES and plans and type(lane.socket) is not ssl.SSLSocket:
            self._dims |= dims_of(plans, reply[3])
        return reply
