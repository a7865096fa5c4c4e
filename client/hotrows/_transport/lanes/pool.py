"""This module manages a client's lanes.

Lanes are opened in the background, so that no read waits for a connection that may fail.
"""

import asyncio
import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from hotrows._common.errors import Error, Unavailable
from hotrows._common.planning.plan import Plan
from hotrows._common.results import ReadResult
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.lanes.connecting import dial, lane_host
from hotrows._wire.grpc_calls import time_left
from hotrows._wire.lane_frames import ROWS, LaneOffer, NoLane, request_head
from hotrows._wire.lane_socket import AsyncioLane, BlockingLane, Expired, Lane, Steps, read_rows
from hotrows._wire.requests import Parts

CLOSED = "its connection is closed"
_OPENING = "a lane is being opened"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # Seconds before a lane that failed is tried again.

Reading = Steps[list[ReadResult] | Error | None]
Started = tuple[Lane, Reading]  # A read that has been sent, and the lane that carries it.


class LanePool:
    """A `LanePool` lends each read a lane of its own, so a large reply delays no other read.

    It serves threads, whose reads go by gRPC when no lane is idle. `AsyncioLanePool` serves tasks.
    """

    _MAX_LANES = 256
    _LANE_TYPE: type[Lane] = BlockingLane

    def __init__(self, endpoint: Endpoint) -> None:
        self._host: str | None = None
        self._why_not: str | None = "no call has reached the server yet"
        self.verified = True
        """False from a stream's end to the next gRPC reply, since the server may have changed."""
        try:
            self._host = lane_host(endpoint)
        except NoLane as why:
            self._why_not = str(why)
        self._lock = threading.RLock()  # A finaliser may close the pool at any moment.
        self._offer: LaneOffer | None = None
        self._client = 0
        self._lanes: set[Lane] = set()  # The lanes that were opened for the current offer.
        self._idle: list[Lane] = []
        self._connecting = False
        self._connect_at, self._pause = 0.0, _FIRST_PAUSE

    @property
    def why_not(self) -> str | None:
        """The reason that reads go by gRPC, or None if they go by lane."""
        return self._why_not or (None if self.verified else "the connection is being checked")

    @property
    def opening(self) -> bool:
        return self._why_not is _OPENING

    def set_offer(self, header: str | None) -> None:
        """Record the lane header of a new stream, and replace the lanes if the offer changed."""
        with self._lock:
            if self._host is None:
                return
            try:
                offer, self._client = LaneOffer.parse(header)
            except NoLane as why:
                return self._reset(None, str(why))
            if offer != self._offer:
                self._connect_at, self._pause = 0.0, _FIRST_PAUSE
                self._reset(offer, _OPENING)
                self._open_another()

    async def read(
        self, ops: Parts, size: int, plans: list[Plan], deadline: float
    ) -> list[ReadResult] | None:
        """Read by lane, or return None if the read must go by gRPC."""
        if (offer := self._offer) is None or not self.verified:
            return None
        if size > offer.largest_request:
            self._note_too_large("request")
            return None
        try:
            lane = self._idle.pop()
        except IndexError:
            if (freed := await self._await_lane(deadline)) is None:
                return None
            lane = freed
        header = request_head(size, ROWS, self._client, deadline - time.monotonic())
        steps = read_rows(lane.socket, b"".join([header, *ops]), plans)
        return await self.finish(lane, steps, deadline)

    def start(self, ops: Parts, size: int, plans: list[Plan], deadline: float) -> Started | None:
        """Send a read if a lane is idle, without waiting. `finish` or `discard` must follow."""
        if (offer := self._offer) is None or not self.verified or size > offer.largest_request:
            return None
        try:
            lane = self._idle.pop()
        except IndexError:
            return None
        header = request_head(size, ROWS, self._client, deadline - time.monotonic())
        steps = read_rows(lane.socket, b"".join([header, *ops]), plans)
        try:
            next(steps)
        except BaseException as error:
            self.discard(lane, everything=isinstance(error, OSError))
            if isinstance(error, OSError):
                return None
            raise
        return lane, steps

    async def finish(self, lane: Lane, steps: Reading, deadline: float) -> list[ReadResult] | None:
        """Wait for a read that has started. Return None if it must be repeated by gRPC."""
        try:
            outcome = await lane.run(steps, deadline)
        except OSError as error:
            # If this lane broke, the others have probably broken too.
            self.discard(lane, everything=not isinstance(error, Expired))
            return None
        except BaseException:
            self.discard(lane)
            raise
        self._put_back(lane)
        if outcome is None:
            self._note_too_large("reply")
            return None
        if not isinstance(outcome, Error):
            return outcome
        if isinstance(outcome, Unavailable):  # The gRPC path retries this error.
            return None
        raise outcome

    def close(self) -> None:
        with self._lock:
            self._host = None
            self._reset(None, CLOSED)

    def _note_too_large(self, what: str) -> None:
        if self._lanes:
            self._why_not = f"the last {what} was too large for a lane"

    def _put_back(self, lane: Lane) -> None:
        with self._lock:
            if lane not in self._lanes:
                return lane.close()
            self._why_not = None
            self._idle.append(lane)

    def discard(self, lane: Lane, everything: bool = False) -> None:
        """Close a lane whose exchange did not finish. With `everything`, replace all lanes."""
        with self._lock:
            lane.close()
            if lane not in self._lanes:
                return
            self._lanes.remove(lane)
            if everything or not self._lanes:
                self._reset(self._offer, _OPENING)
            self._open_another()

    def _reset(self, offer: LaneOffer | None, why: str) -> None:
        self._offer, self._why_not = offer, why
        old, self._lanes = self._lanes, set()
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()
        if offer is None:
            for lane in old:
                lane.interrupt()

    def _open_another(self) -> None:
        with self._lock:
            host, offer = self._host, self._offer
            wanted = len(self._lanes) < self._MAX_LANES and time.monotonic() >= self._connect_at
            if host is None or offer is None or self._connecting or not wanted:
                return
            thread = threading.Thread(
                target=self._connect, args=(host, offer), name="hotrows-dial", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python cannot start a thread.
                thread.start()
                self._connecting = True

    def _connect(self, host: str, offer: LaneOffer) -> None:
        outcome: socket.socket | str
        try:
            outcome = dial(host, offer)
        except NoLane as why:
            outcome = str(why)
        try:
            self._call_soon(lambda: self._on_connected(offer, outcome))
        except RuntimeError:  # Its event loop has closed.
            if not isinstance(outcome, str):
                outcome.close()

    def _on_connected(self, offer: LaneOffer, outcome: socket.socket | str) -> None:
        with self._lock:
            self._connecting = False
            if offer != self._offer:
                if not isinstance(outcome, str):
                    outcome.close()
                self._open_another()
            elif isinstance(outcome, str):
                self._connect_at = time.monotonic() + self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                if not self._lanes:
                    self._why_not = outcome
            else:
                self._pause = _FIRST_PAUSE
                self._lanes.add(lane := self._LANE_TYPE(outcome))
                self._put_back(lane)

    async def _await_lane(self, deadline: float) -> Lane | None:
        """Handle a read that found no idle lane. Return a lane, or None to use gRPC."""
        self._open_another()
        return None

    def _call_soon(self, work: Callable[[], None]) -> None:
        """Run `work` where the pool may be changed. The connecting thread calls this."""
        work()


class AsyncioLanePool(LanePool):
    """An `AsyncioLanePool` serves the tasks of one event loop.

    There may be thousands of tasks. They queue for the lanes, which is faster than using gRPC.
    """

    _MAX_LANES = 64
    _LANE_TYPE = AsyncioLane

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[Lane | None]] = deque()

    async def _await_lane(self, deadline: float) -> Lane | None:
        self._open_another()
        if not self._lanes or time.monotonic() < self._connect_at:
            return None
        waiter: asyncio.Future[Lane | None] = self._loop.create_future()
        self._waiters.append(waiter)
        try:
            async with asyncio.timeout(time_left(deadline)):
                return await waiter
        except BaseException as error:
            if waiter.done() and not waiter.cancelled() and (lane := waiter.result()) is not None:
                self._put_back(lane)
            if isinstance(error, TimeoutError):
                return None
            raise

    def _put_back(self, lane: Lane) -> None:
        super()._put_back(lane)
        while self._waiters and self._idle:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(self._idle.pop())

    def _on_connected(self, offer: LaneOffer, outcome: socket.socket | str) -> None:
        super()._on_connected(offer, outcome)
        if isinstance(outcome, str):
            self._release_waiters()
        elif self._waiters:
            self._open_another()

    def _reset(self, offer: LaneOffer | None, why: str) -> None:
        super()._reset(offer, why)
        self._release_waiters()

    def _release_waiters(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)

    def _call_soon(self, work: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(work)
