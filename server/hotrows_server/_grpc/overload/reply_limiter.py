"""Makes replies that pile up wait where they delay nothing else."""

import asyncio
import time
from collections import deque

from hotrows_server._grpc.calls import Call, Connection

_PLACES = 96
_PLACE_BYTES = 1 << 20  # A reply takes a place, and one more for each of these.
_MOST_PLACES = 16
_LONGEST = 0.25  # Seconds. After this, a reply is waiting for its client rather than for gRPC.


class ReplyLimiter:
    """Bounds the replies that are being made or sent. The rest wait, and clients take turns.

    Those are most of the work of the event loop and of gRPC's threads, which both do all that they
    are given in order. A new request would wait behind a whole queue of them, just to be refused.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = _PLACES
        self._held: dict[Call, tuple[int, float]] = {}  # Places, and since when.
        self._lines: dict[Connection, deque[tuple[Call, asyncio.Future[None]]]] = {}
        self._expiring = False

    def try_enter(self, call: Call) -> bool:
        # A client that holds nothing may overdraw, and so need not wait for greedy ones.
        if self._free <= (0 if call.connection.places else -_PLACES):
            return False
        self._take(call, 1)
        return True

    async def enter(self, call: Call) -> None:
        turn = self._loop.create_future()
        self._lines.setdefault(call.connection, deque()).append((call, turn))
        if not self._expiring:
            self._expire()
        await turn

    def enlarge(self, call: Call, size: int) -> None:
        self._take(call, min(size // _PLACE_BYTES, _MOST_PLACES))

    def leave(self, call: Call) -> None:
        places = self._held.pop(call, (0,))[0]
        self._free += places
        call.connection.places -= places
        while self._lines and self._free > 0:
            client = next(iter(self._lines))
            line = self._lines.pop(client)
            waiter, turn = line.popleft()
            if line:
                self._lines[client] = line  # At the back.
            if not turn.cancelled():
                self._take(waiter, 1)
                turn.set_result(None)

    def _take(self, call: Call, places: int) -> None:
        self._held[call] = self._held.get(call, (0,))[0] + places, time.monotonic()
        self._free -= places
        call.connection.places += places

    def _expire(self) -> None:
        oldest = time.monotonic() - _LONGEST
        for call in [call for call, (_, since) in self._held.items() if since < oldest]:
            self.leave(call)
        self._expiring = bool(self._lines)
        if self._expiring:
            self._loop.call_later(_LONGEST / 4, self._expire)
