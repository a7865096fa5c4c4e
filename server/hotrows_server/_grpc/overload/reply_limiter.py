"""This module limits how many replies are handed to gRPC at one time."""

import asyncio
import time
from collections import deque

from hotrows_server._grpc.calls import Call, ClientConnection

_PERMITS = 96
_BYTES_PER_PERMIT = 1 << 20  # A reply takes one permit, plus one for each of these.
_MAX_EXTRA_PERMITS = 16
# Permits expire after this long, since the reply is then waiting for its client and not for gRPC.
_MAX_HOLD_SECONDS = 0.25


class ReplyLimiter:
    """A `ReplyLimiter` bounds the number of replies that are being encoded or sent.

    Other replies wait here, and clients are served in round-robin order. Replies are most of the
    work of the event loop and of gRPC's threads, which both work in order of arrival. Without a
    limit, a new request would wait behind a long queue of replies, only to be rejected.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = _PERMITS
        # Each call maps to its permits, and to the time when it last took any.
        self._held: dict[Call, tuple[int, float]] = {}
        self._waiters: dict[ClientConnection, deque[tuple[Call, asyncio.Future[None]]]] = {}
        self._expiring = False

    def try_acquire(self, call: Call) -> bool:
        # A client with no permits may exceed the limit, so it need not wait for greedy clients.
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
        """Take the extra permits for `size` bytes of reply, without waiting."""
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
                self._waiters[client] = queue  # The client moves to the end of the rotation.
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
