"""This module manages a client's lanes.

Lanes are opened in the background, so that no call waits for a connection that may fail.
"""

import asyncio
import contextlib
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from hotrows._transport.endpoint import Endpoint
from hotrows._transport.lanes.connecting import Dialler
from hotrows._wire.grpc_calls import time_left
from hotrows._wire.lane_frames import LaneOffer, NoLane
from hotrows._wire.lane_socket import AsyncioLane, BlockingLane, Lane

CLOSED = "its connection is closed"
_OPENING = "a lane is being opened"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # Seconds before a lane that failed is tried again.


class LanePool:
    """A `LanePool` lends each call a lane of its own, so a large or slow call delays no other.

    A call must end with `put_back` or `discard` for each lane that it took.

    This class serves threads, whose calls go by gRPC when no lane is idle.
    """

    _MAX_LANES = 256
    _LANE_TYPE: type[Lane] = BlockingLane

    def __init__(self, endpoint: Endpoint) -> None:
        self._dialler: Dialler | None = None
        self._why_not: str | None = "no call has reached the server yet"
        self.verified = True
        """False from a stream's end to the next gRPC reply, since the server may have changed."""
        self.max_request_bytes = -1
        """The size of the largest request that the server accepts, or -1 if it offers no lanes."""
        self.on_lane_ended: Callable[[], None] = lambda: None
        """`take` calls this when the other end has closed a lane."""
        try:
            self._dialler = Dialler(endpoint)
        except NoLane as why:
            self._why_not = str(why)
        self._lock = threading.RLock()  # A finaliser may close the pool at any moment.
        self._offer: LaneOffer | None = None
        self.client = self._epoch = self._generation = 0
        # These are the lanes of the current offer. The references are weak, so that a lane is
        # closed and forgotten if Ctrl-C interrupts its call before the call can clean up.
        self._lanes = weakref.WeakSet[Lane]()
        self._all_lanes = weakref.WeakSet[Lane]()  # These include older lanes that are in use.
        self._idle: list[Lane] = []
        self._connecting = False
        self._shortfall = 0  # The last large message would have used this many more lanes.
        self._connect_at, self._pause = 0.0, _FIRST_PAUSE

    @property
    def why_not(self) -> str | None:
        """The reason that calls go by gRPC, or None if they go by lane."""
        return self._why_not or (None if self.verified else "the connection is being checked")

    @property
    def opening(self) -> bool:
        return self._why_not is _OPENING

    def set_offer(self, header: str | None, epoch: int = 0, max_request_bytes: int = -1) -> None:
        """Record what a new stream's headers say, and replace the lanes if the offer changed."""
        with self._lock:
            if self._dialler is None:
                return
            try:
                offer, self.client = LaneOffer.parse(header)
                self._dialler.check(offer)
            except NoLane as why:
                return self._reset(None, str(why))
            if offer != self._offer:
                self._connect_at, self._pause = 0.0, _FIRST_PAUSE
                self._reset(offer, _OPENING)
                self._epoch, self.max_request_bytes = epoch, max_request_bytes
                self._open_another()

    def take_idle(self, size: int) -> Lane | None:
        """Return an idle lane for a request of this size, or None."""
        if size > self.max_request_bytes or not self.verified:
            return None
        try:
            return self._idle.pop()
        except IndexError:
            return None

    async def wait_for_lane(self, size: int, deadline: float) -> Lane | None:
        """Handle a call for which no lane was idle. Return a lane, or None to use gRPC."""
        if size <= self.max_request_bytes and self.verified:
            self._open_another()
        return None

    async def take(self, size: int, deadline: float) -> Lane | None:
        """Return a lane for a call other than a read, or None to use gRPC."""
        if (lane := self.take_idle(size) or await self.wait_for_lane(size, deadline)) is None:
            return None
        # A write that is sent on a dead lane, or too late, would have an unknown outcome.
        if lane.has_ended():
            self.discard(lane, everything=True)
            self.on_lane_ended()
        elif time.monotonic() >= deadline:
            self.put_back(lane)
        else:
            return lane
        return None

    def take_more(self, first: Lane, wanted: int) -> list[Lane]:
        """Return up to `wanted` idle lanes to the same server as `first`, for a large message.

        Open those that are lacking, for the next such message.
        """
        if (offer := self._offer) is None or first not in self._lanes:
            return []
        count = min(wanted, offer.max_parts - 1)
        lanes: list[Lane] = []
        while len(lanes) < count and (lane := self.take_idle(0)) is not None:
            self.discard(lane) if lane.has_ended() else lanes.append(lane)
        if len(lanes) < count:
            self._shortfall = count - len(lanes)
            self._open_another()
        return lanes

    def close(self) -> None:
        with self._lock:
            self._dialler = None
            self._reset(None, CLOSED)
            for lane in self._all_lanes:
                lane.interrupt()

    def put_back(self, lane: Lane) -> None:
        with self._lock:
            if lane.generation != self._generation:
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

    def close_unused(self, since: float) -> None:
        """Close the idle lanes that have not been used since that time."""
        with self._lock:
            for lane in [each for each in self._idle.copy() if each.used_at < since]:
                with contextlib.suppress(ValueError):  # A caller has just taken it.
                    self._idle.remove(lane)
                    self.discard(lane)

    def _reset(self, offer: LaneOffer | None, why: str) -> None:
        self._offer, self._why_not = offer, why
        if offer is None:
            self.max_request_bytes = -1
        self._lanes = weakref.WeakSet()
        self._generation += 1
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _open_another(self) -> None:
        with self._lock:
            dialler, offer = self._dialler, self._offer
            wanted = len(self._lanes) < self._MAX_LANES and time.monotonic() >= self._connect_at
            if dialler is None or offer is None or self._connecting or not wanted:
                return
            thread = threading.Thread(
                target=self._connect, args=(dialler, offer), name="hotrows-dial", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python cannot start a thread.
                thread.start()
                self._connecting = True

    def _connect(self, dialler: Dialler, offer: LaneOffer) -> None:
        outcome: socket.socket | str
        try:
            outcome = dialler.dial(offer)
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
                self._all_lanes.add(lane)
                lane.epoch, lane.generation = self._epoch, self._generation
                self.put_back(lane)
                self._shortfall = max(self._shortfall - 1, 0)
                if self._shortfall:
                    self._open_another()

    def _call_soon(self, work: Callable[[], None]) -> None:
        """Run `work` where the pool may be changed. The connecting thread calls this."""
        work()


class AsyncioLanePool(LanePool):
    """An `AsyncioLanePool` serves the tasks of one event loop.

    There may be thousands of tasks. Reads queue for the lanes, which is faster than using gRPC.
    Other calls can wait in the server for seconds, so they may not take all the lanes. Beyond their
    share they go by gRPC, and wait in the server's queue.
    """

    _MAX_LANES = 128
    _MAX_NOT_READING = 64
    _LANE_TYPE = AsyncioLane

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._loop = asyncio.get_running_loop()
        self._waiters: deque[asyncio.Future[Lane | None]] = deque()
        self._not_reading: set[Lane] = set()  # The lanes that `take` has lent.

    async def take(self, size: int, deadline: float) -> Lane | None:
        if (lane := await super().take(size, deadline)) is None:
            return None
        if len(self._not_reading) >= self._MAX_NOT_READING:
            self.put_back(lane)
            return None
        self._not_reading.add(lane)
        return lane

    def discard(self, lane: Lane, everything: bool = False) -> None:
        self._not_reading.discard(lane)
        super().discard(lane, everything)

    async def wait_for_lane(self, size: int, deadline: float) -> Lane | None:
        if size > self.max_request_bytes or not self.verified:
            return None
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
                self.put_back(lane)
            if isinstance(error, TimeoutError):
                return None
            raise

    def put_back(self, lane: Lane) -> None:
        self._not_reading.discard(lane)
        super().put_back(lane)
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
