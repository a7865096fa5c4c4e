"""This module tracks the open calls of each connection, and shares the server among clients."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from hotrows import Denied, Overloaded, Unavailable
from hotrows_server._grpc.calls import Call, ClientConnection

CLIENT_HEADER = "hotrows-client"

# A client may hold three times as many streams as remain free, which is 75% of those that other
# clients are not using. The engine's queue has the same rule.
_SHARE_FACTOR = 3


class Connections:
    """A `Connections` tracks the open calls by connection, and enforces --max-streams."""

    def __init__(self, max_streams: int, report: Callable[[int], None] = lambda _: None) -> None:
        """`report` is called with the number of open calls whenever that number changes."""
        self.max_streams = max_streams
        self._report = report
        # A connection outlives its calls, and gRPC does not say when it has closed.
        self.by_peer: dict[str, ClientConnection] = {}
        self.calls: dict[Call, None] = {}
        # Health checks need no token, so they have a separate limit and cannot crowd out other
        # calls.
        self._health_checks: dict[Call, None] = {}

    def __iter__(self) -> Iterator[Call]:
        yield from self.calls
        yield from self._health_checks

    def open(self, context: Any, write_denial: Denied | None) -> Call:
        """Register a call, or raise `Overloaded` if its client has used up its share."""
        connection = self._connection(context)
        if len(connection.calls) > _SHARE_FACTOR * (self.max_streams - len(self.calls) - 1):
            self._make_room(connection)
        return self._add(self.calls, Call(context, connection, write_denial))

    def open_health_check(self, context: Any) -> Call:
        """Register a health check. At the limit, the oldest one is evicted."""
        if len(self._health_checks) >= self.max_streams:
            self._evict(next(iter(self._health_checks)))
        call = Call(context, self._connection(context), Denied("a health check changes nothing"))
        return self._add(self._health_checks, call)

    def forget_all_but(self, connected: Collection[ClientConnection]) -> None:
        self.by_peer = {
            peer: each for peer, each in self.by_peer.items() if each.calls or each in connected
        }

    def _connection(self, context: Any) -> ClientConnection:
        peer = context.peer()
        return self.by_peer.get(peer) or self.by_peer.setdefault(peer, ClientConnection(peer))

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
            call.end(
                Unavailable("the server needed this idle call's place for another; call again")
            )

    def _make_room(self, connection: ClientConnection) -> None:
        """Evict an idle stream of a client that has more calls, so that no client is shut out."""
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
    """A `ForwardedConnections` tracks the calls that workers forward to the owner.

    A worker sends the client's number in a header, and each number counts as one connection.
    """

    def _connection(self, context: Any) -> ClientConnection:
        number = dict(context.invocation_metadata()).get(CLIENT_HEADER, "")
        if (known := self.by_peer.get(number)) is None:
            # A health check needs no key, so it may not come from a worker and its header may be
            # invalid.
            given = int(number) if number.isdecimal() and len(number) < 20 else None
            known = self.by_peer[number] = ClientConnection("a worker", given)
        return known
