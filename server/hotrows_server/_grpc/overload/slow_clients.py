"""Bounds what gRPC holds for clients: replies that they do not read, and requests half received."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hotrows import Overloaded
from hotrows_server._grpc import sockets
from hotrows_server._grpc.calls import Connection
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.overload import heap
from hotrows_server._metrics import RequestCounters

_log = logging.getLogger("hotrows")

_TICK_SECONDS = 0.1  # Seconds. Loopback can bring in a few hundred MB in one.
_TICKS_PER_REPLY_CHECK = 5
# Seconds between reckonings, and how many times what the last took: it looks at every socket.
_RECONCILE_SECONDS, _RECONCILE_FACTOR = 5.0, 500
_MAX_ROUNDS = 16  # Each ends half of a client's calls, so by then none of the first is left.
_LATE_SECONDS = 1.0  # Seconds that a reply has waited before its client is looked at.
_PROGRESS_BYTES = 4096  # More than pings make between two sweeps.
_GROWTH_BYTES = 32 << 20  # Of the process, before what it holds is measured again.


class QueueInfo(NamedTuple):
    """The engine's queue, in requests and bytes, and what else is on this process's heap."""

    limit: tuple[int, int]
    load: Callable[[], tuple[int, int]]
    table_heap_bytes: Callable[[], int]


class SlowClientMonitor:
    def __init__(
        self,
        connections: Connections,
        queue: QueueInfo,
        counters: RequestCounters,
        port: int,
        send_seconds: float,
    ) -> None:
        self._connections = connections
        self._queue = queue
        self._counters = counters
        self._port = port
        self._send_seconds = send_seconds
        self._max_requests, self._max_bytes = queue.limit
        self._late: dict[Connection, int] = {}  # With the bytes that each had been sent.
        self._measured_resident = heap.resident_bytes()
        self._rounds = 0  # Of refusals, in a row.

    async def run(self) -> None:
        reconcile_at = 0.0
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self._bound_requests()
                if tick % _TICKS_PER_REPLY_CHECK == 0:
                    await self._bound_replies()
                if (began := time.monotonic()) >= reconcile_at and self._connections.by_peer:
                    await self._reconcile()
                    taken = time.monotonic() - began
                    reconcile_at = began + min(
                        max(_RECONCILE_SECONDS, _RECONCILE_FACTOR * taken), 60
                    )
            except OSError as error:  # With no file to spare, say. The next tick may have one.
                _log.debug("cannot look at the connections: %s", error)

    async def _traffic(self) -> dict[Connection, sockets.Traffic]:
        counts = await asyncio.to_thread(sockets.traffic, self._port)
        known = self._connections.by_peer.values()
        return {each: counts[each.name] for each in known if each.name in counts}

    async def _disconnect(self, clients: list[Connection], reason: str, why: str) -> None:
        """Nothing less frees a reply: a call's status would only queue behind it."""
        if not clients:
            return
        await asyncio.to_thread(sockets.disconnect, self._port, {each.name for each in clients})
        self._counters.count_disconnects(reason, len(clients))
        others = f" and {len(clients) - 1} more" if len(clients) > 1 else ""
        _log.warning("disconnected %s%s: %s", clients[0].name, others, why)

    async def _bound_replies(self) -> None:
        now = time.perf_counter()
        waited: dict[Connection, float] = {}
        late_bytes = 0
        senders = (each.unsent_requests or [each] for each in self._connections)
        for call in itertools.chain.from_iterable(senders):
            if call.sending_since and (age := now - call.sending_since) > _LATE_SECONDS:
                waited[call.connection] = max(age, waited.get(call.connection, 0))
                late_bytes += call.reply_bytes
        before, self._late = self._late, {}
        if not waited:
            return
        requests, queue_bytes = self._queue.load()
        crowded = (
            2 * max(queue_bytes, late_bytes) > self._max_bytes
            or 2 * requests > self._max_requests
            or 2 * len(self._connections.calls) > self._connections.max_streams
        )
        traffic = await self._traffic()
        self._late = {each: traffic[each].sent for each in waited if each in traffic}
        # Twice running, so that it was not the server itself that stood still.
        still_late = [each for each in self._late if each in before]
        overdue = [each for each in still_late if waited[each] > self._send_seconds]
        stopped = [
            each
            for each in still_late
            if crowded and each not in overdue and self._late[each] - before[each] < _PROGRESS_BYTES
        ]
        await self._disconnect(
            overdue, "slow", f"a reply was unread after --send-seconds {self._send_seconds:g}"
        )
        await self._disconnect(stopped, "stalled", "it stopped reading, and others need the room")

    def _grpc_heap_bytes(self) -> int:
        """Return the most that gRPC can be holding."""
        return heap.allocated_bytes() - self._queue.table_heap_bytes()

    async def _backlog(self) -> Counter[Connection]:
        """Return what each client has sent that has not come out of gRPC as a whole message."""
        backlog: Counter[Connection] = Counter()
        for each, counts in (await self._traffic()).items():
            each.delivered_bytes = min(each.delivered_bytes, counts.received)
            backlog[each] = counts.received - each.delivered_bytes
        return backlog

    async def _reconcile(self) -> None:
        """Write off the backlog that cannot be real: that of refused or cancelled calls."""
        backlog = await self._backlog()
        self._connections.forget_all_but(backlog)
        if 2 * await asyncio.to_thread(self._grpc_heap_bytes) < self._max_bytes:
            self._clear_backlog(backlog)

    @staticmethod
    def _clear_backlog(backlog: Mapping[Connection, int]) -> None:
        for connection, size in backlog.items():
            connection.delivered_bytes += size

    async def _bound_requests(self) -> None:
        """gRPC takes in a whole message before it shows any, and Python cannot give it a quota."""
        resident = heap.resident_bytes()
        self._measured_resident = min(self._measured_resident, resident)
        if resident < self._measured_resident + _GROWTH_BYTES and not self._rounds:
            return
        self._measured_resident, rounds, self._rounds = resident, self._rounds, 0
        if (heap_bytes := await asyncio.to_thread(self._grpc_heap_bytes)) <= self._max_bytes:
            return
        backlog = await self._backlog()
        if (excess := min(heap_bytes, backlog.total()) - self._max_bytes) <= 0:
            return
        if rounds == _MAX_ROUNDS:
            return self._clear_backlog(backlog)
        self._rounds, stalled = rounds + 1, []
        for connection, size in backlog.most_common():
            if not self._reject_half(connection):
                connection.delivered_bytes += size
                if connection in self._late:
                    stalled.append(connection)
            if (excess := excess - size // 2) <= 0:
                break
        await self._disconnect(stalled, "stalled", "it sends requests, and reads no replies")

    @staticmethod
    def _reject_half(connection: Connection) -> bool:
        """Return whether any of its calls that are receiving are left."""
        receiving = [call for call in connection.calls if call.waiting]
        for call in receiving[: (len(receiving) + 1) // 2]:
            call.end(
                Overloaded(
                    "more large requests are arriving at once than the queue can hold; try again "
                    "later, or send fewer at once"
                )
            )
        return len(receiving) > 1
