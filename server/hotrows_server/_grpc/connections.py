"""The open calls, by connection, and the bound on their number."""

import asyncio
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from hotrows import Denied, Overloaded, Unavailable
from hotrows_server._grpc.calls import Call, Connection

CLIENT_HEADER = "hotrows-client"

_SHARE_FACTOR = (
    3  # A client may hold this many times what it leaves free, as in the engine's queue.
)


def _evicted_error() -> Unavailable:
    return Unavailable("the server needed this idle call's place for another; call again")


class Connections:
    def __init__(self, max_streams: int, report: Callable[[int], None] = lambda _: None) -> None:
        """`report` is told the number of calls whenever that changes."""
        self.max_streams = max_streams
        self._report = report
        # A connection outlives its calls, and gRPC does not say when it has closed.
        self.by_peer: dict[str, Connection] = {}
        self.calls: dict[Call, None] = {}
        # Health checks need no token, so they take no room from calls that do.
        self._health_checks: dict[Call, None] = {}

    def __iter__(self) -> Iterator[Call]:
        yield from self.calls
        yield from self._health_checks

    def open(self, context: Any, write_denial: Denied | None) -> Call:
        """Raises Overloaded."""
        connection = self._connection(context)
        if len(connection.calls) > _SHARE_FACTOR * (self.max_streams - len(self.calls) - 1):
            self._make_room(connection)
        return self._add(self.calls, Call(context, connection, write_denial))

    def open_health_check(self, context: Any) -> Call:
        if len(self._health_checks) >= self.max_streams:
            self._evict(next(iter(self._health_checks)))
        call = Call(context, self._connection(context), Denied("a health check changes nothing"))
        return self._add(self._health_checks, call)

    def forget_all_but(self, connected: Collection[Connection]) -> None:
        self.by_peer = {
            peer: each for peer, each in self.by_peer.items() if each.calls or each in connected
        }

    def _connection(self, context: Any) -> Connection:
        peer = context.peer()
        return self.by_peer.get(peer) or self.by_peer.setdefault(peer, Connection(peer))

    def _add(self, pool: dict[Call, None], call: Call) -> Call:
        pool[call] = call.connection.calls[call] = None
        self._report(len(self.calls))

        def close(_: object) -> None:
            call.sent()
            pool.pop(call, None)
            self._report(len(self.calls))
            del call.connection.calls[call]

        # The task outlives its handler, until the last reply and the status have left.
        call.task.add_done_callback(close)
        return call

    def _evict(self, call: Call) -> None:
        self.calls.pop(call, None)
        self._health_checks.pop(call, None)
        if not call.sending_since:
            call.end(_evicted_error())

    def _make_room(self, connection: Connection) -> None:
        """Take an idle stream from a client that has more, so that a hoard shuts nobody out."""
        own = len(connection.calls)
        busier = [each for each in self.by_peer.values() if len(each.calls) > own]
        for other in sorted(busier, key=lambda each: -len(each.calls)):
            for call in other.calls:
                if call.waiting and not call.has_pending_work and call in self.calls:
                    return self._evict(call)
        raise Overloaded(
            f"the server has {len(self.calls):,} calls open, {own:,} of them this client's, and "
            f"shares --max-streams {self.max_streams:,} among all; try again later, or send fewer "
            "at once"
        )


class ForwardedConnections(Connections):
    """Of an owner, whose workers say which client each call is for."""

    def _connection(self, context: Any) -> Connection:
        number = dict(context.invocation_metadata()).get(CLIENT_HEADER, "")
        if (known := self.by_peer.get(number)) is None:
            # A health check needs no key, and so may not be a worker's.
            given = int(number) if number.isdecimal() and len(number) < 20 else None
            known = self.by_peer[number] = Connection("a worker", given)
        return known


class PerClientLock:
    """A client has one request in the queue at a time, so clients take turns."""

    def __init__(self) -> None:
        self._locks: weakref.WeakKeyDictionary[Connection, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )

    def for_call(self, call: Call) -> asyncio.Lock:
        return self._locks.setdefault(call.connection, asyncio.Lock())
