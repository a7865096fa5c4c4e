"""This module bounds the memory that gRPC holds for unread replies and half-received requests.

gRPC's Python API has no memory quota, and cannot cancel a call whose reply is stuck. The monitor
therefore watches the heap and the sockets' byte counts, and ends the calls or shuts the socket of
the client at fault.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hotrows import Overloaded
from hotrows_server._grpc import sockets
from hotrows_server._grpc.calls import ClientConnection
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.overload import heap
from hotrows_server._metrics import RequestCounters

_log = logging.getLogger("hotrows")

_TICK_SECONDS = 0.1  # Loopback can deliver a few hundred MB in one tick.
_TICKS_PER_REPLY_CHECK = 5
# Reconciling examines every socket. The interval between two runs is at least this many seconds,
# and this many times as long as the last run took, up to a minute.
_RECONCILE_SECONDS, _RECONCILE_RATIO = 5.0, 500
# Each round ends half of a client's receiving calls, so this many rounds end all the original ones.
_MAX_ROUNDS = 16
_LATE_SECONDS = 1.0  # A client is examined once a reply to it has waited this long.
_PROGRESS_BYTES = 4096  # Fewer bytes do not count as progress, since pings alone send some.
_GROWTH_BYTES = 32 << 20  # The heap is measured again once the process has grown by this much.


class QueueInfo(NamedTuple):
    """A `QueueInfo` gives the monitor the limit and the load of the engine's queue.

    Both are (requests, bytes). `table_heap_bytes` is the part of this process's heap that tables
    use, which must not be attributed to gRPC.
    """

    limit: tuple[int, int]
    load: Callable[[], tuple[int, int]]
    table_heap_bytes: Callable[[], int]


class _Progress(NamedTuple):
    """A `_Progress` says when a client last made progress, and how many bytes it had by then."""

    time: float
    sent: int


class SlowClientMonitor:
    """A `SlowClientMonitor` cuts off clients that leave replies unread or requests unfinished."""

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
        self._late: dict[ClientConnection, _Progress] = {}  # These clients have a late reply.
        self._measured_resident = heap.resident_bytes()
        self._rounds = 0  # This counts consecutive rounds of rejections.

    async def run(self) -> None:
        due = 0.0
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self._limit_incoming_requests()
                if tick % _TICKS_PER_REPLY_CHECK == 0:
                    await self._disconnect_slow_readers()
                if (began := time.monotonic()) >= due and self._connections.by_peer:
                    await self._reconcile()
                    taken = time.monotonic() - began
                    due = began + min(max(_RECONCILE_SECONDS, _RECONCILE_RATIO * taken), 60)
            except OSError as error:  # The process may be out of file descriptors for a moment.
                _log.debug("cannot look at the connections: %s", error)

    async def _traffic(self) -> dict[ClientConnection, sockets.Traffic]:
        counts = await asyncio.to_thread(sockets.traffic, self._port)
        known = self._connections.by_peer.values()
        return {each: counts[each.name] for each in known if each.name in counts}

    async def _disconnect(self, clients: list[ClientConnection], reason: str, why: str) -> None:
        """Shut the clients' sockets.

        Ending their calls would free nothing, because a status is queued behind the unread reply.
        """
        if not clients:
            return
        await asyncio.to_thread(sockets.disconnect, self._port, {each.name for each in clients})
        self._counters.count_disconnects(reason, len(clients))
        others = f" and {len(clients) - 1} more" if len(clients) > 1 else ""
        _log.warning("disconnected %s%s: %s", clients[0].name, others, why)

    async def _disconnect_slow_readers(self) -> None:
        """Disconnect clients that have stopped reading, or that read slowly on a crowded server.

        A reply on a slow link may take any time for as long as no other client needs the room.
        """
        now = time.perf_counter()
        waited: dict[ClientConnection, float] = {}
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
        for each in waited.keys() & traffic.keys():
            sent, last = traffic[each].sent, before.get(each)
            stuck = last is not None and sent - last.sent < _PROGRESS_BYTES
            self._late[each] = before[each] if stuck else _Progress(now, sent)
        # A client must be late at two consecutive checks, in case the server itself was paused.
        idle = {each: now - last.time for each, last in self._late.items() if each in before}
        limit = self._send_seconds
        overdue = [
            each for each in idle if waited[each] > limit and (crowded or idle[each] > limit)
        ]
        stopped = [each for each in idle if crowded and idle[each] and each not in overdue]
        cause = "others need the room" if crowded else "it had stopped moving"
        await self._disconnect(
            overdue, "slow", f"a reply was unread after --send-seconds {limit:g}, and {cause}"
        )
        await self._disconnect(stopped, "stalled", "it stopped reading, and others need the room")

    def _grpc_heap_bytes(self) -> int:
        """Return an upper bound on the memory that gRPC holds."""
        return heap.allocated_bytes() - self._queue.table_heap_bytes()

    async def _backlog(self) -> Counter[ClientConnection]:
        """Return, for each client, the received bytes that gRPC has not delivered as messages."""
        backlog: Counter[ClientConnection] = Counter()
        for each, counts in (await self._traffic()).items():
            each.delivered_bytes = min(each.delivered_bytes, counts.received)
            backlog[each] = counts.received - each.delivered_bytes
        return backlog

    async def _reconcile(self) -> None:
        """Forget closed connections, and clear the backlogs if the heap is too small to hold them.

        The bytes of rejected and cancelled calls are never delivered, so they look like a backlog.
        """
        backlog = await self._backlog()
        self._connections.forget_all_but(backlog)
        if 2 * await asyncio.to_thread(self._grpc_heap_bytes) < self._max_bytes:
            self._clear_backlog(backlog)

    @staticmethod
    def _clear_backlog(backlog: Mapping[ClientConnection, int]) -> None:
        for connection, size in backlog.items():
            connection.delivered_bytes += size

    async def _limit_incoming_requests(self) -> None:
        """Reject the calls of the clients with the largest backlogs, if gRPC holds too much.

        gRPC buffers a whole message before it delivers any of it, and has no quota in Python.
        """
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
    def _reject_half(connection: ClientConnection) -> bool:
        """End half of a client's receiving calls, and return whether any remain."""
        receiving = [call for call in connection.calls if call.waiting]
        for call in receiving[: (len(receiving) + 1) // 2]:
            call.end(
                Overloaded(
                    "more large requests are arriving at once than the queue can hold; try again "
                    "later, or send fewer at once"
                )
            )
        return len(receiving) > 1
