"""Makes replies that pile up wait where they delay nothing else."""

import asyncio
import time
from collections import deque

from hotrows_server._grpc.calls import Call, Connection

_PERMITS = 96
_BYTES_PER_PERMIT = 1 << 20  # A reply takes a place, and one more for each of these.
_MAX_EXTRA_PERMITS = 16
_MAX_HOLD_SECONDS = (
    0.25  # Seconds. After this, a reply is waiting for its client rather than for gRPC.
)


class ReplyLimiter:
    """Bounds the replies that are being made or sent. The rest wait, and clients take turns.

    Those are most of the work of the event loop and of gRPC's threads, which both do all that they
    are given in order. A new request would wait behind a whole queue of them, just to be refused.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = _PERMITS
        self._held: dict[Call, tuple[int, float]] = {}  # Places, and since when.
        self._waiters: dict[Connection, deque[tuple[Call, asyncio.Future[None]]]] = {}
        self._expiring = False

    def try_acquire(self, call: Call) -> bool:
        # A client that holds nothing may overdraw, and so need not wait for greedy ones.
        if self._free <= (0 if call.connection.reply_permits else -_PERMITS):
            return False
        self._take(call, 1)
        return True

    async def acquire(self, call: Call) -> None:
        granted = self._loop.create_future()
        self._waiters.setdefault(call.connection, deque()).append((call, granted))
        if not self._expiring:
            self._expire()
        await granted

    def charge(self, call: Call, size: int) -> None:
        self._take(call, min(size // _BYTES_PER_PERMIT, _MAX_EXTRA_PERMITS))

    def release(self, call: Call) -> None:
        permits = self._held.pop(call, (0,))[0]
        self._free += permits
        call.connection.reply_permits -= permits
        while self._waiters and self._free > 0:
            client = next(iter(self._waiters))
            queue = self._waiters.pop(client)
            waiter, granted = queue.popleft()
            if queue:
                self._waiters[client] = queue  # At the back.
            if not granted.cancelled():
                self._take(waiter, 1)
                granted.set_result(None)

    def _take(self, call: Call, permits: int) -> None:
        self._held[call] = self._held.get(call, (0,))[0] + permits, time.monotonic()
        self._free -= permits
        call.connection.reply_permits += permits

    def _expire(self) -> None:
        oldest = time.monotonic() - _MAX_HOLD_SECONDS
        for call in [call for call, (_, since) in self._held.items() if since < oldest]:
            self.release(call)
        self._expiring = bool(self._waiters)
        if self._expiring:
            self._loop.call_later(_MAX_HOLD_SECONDS / 4, self._expire)
