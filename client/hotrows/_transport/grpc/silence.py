"""This module replaces a connection that has gone silent without being closed.

A firewall or a NAT can drop all of a client's connections and tell neither end. To the caller, that
looks the same as a slow server or a slow link. So the monitor never ends a call that has been sent.
It only decides which connection later calls use, and it keeps the old one if that answers first.
"""

import contextlib
import math
import threading
import time
import weakref
from typing import TYPE_CHECKING

from hotrows._common.errors import Error
from hotrows._wire.grpc_calls import CallFailed

if TYPE_CHECKING:
    from hotrows._transport.grpc.channel import Channel, Http2Connection, Stream

# A stream may take this many seconds to open before a second connection is tried. After an
# unanswered call the wait is short, because the next call may have little time.
_USUAL_WAIT, _SHORT_WAIT = 0.5, 0.02
# While no connection answers, the seconds between new ones double from the first to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_PROBE_SECONDS = 3.0
# A lane or a stream that worked this recently is kept, however briefly the unanswered call waited.
_RECENT_SECONDS = 0.01
_DRAIN_POLL_SECONDS = 0.1
_PROXY_POLL_SECONDS = 0.5


class SilenceMonitor:
    """A `SilenceMonitor` checks a channel after an unanswered call, or while a stream cannot open.

    It has no work while calls are answered.
    """

    def __init__(self, channel: "Channel") -> None:
        # A weak reference avoids a cycle, so that a dropped client closes at once.
        self._channel = weakref.ref(channel)
        self._lock = threading.Lock()
        self._probes: set[Stream] = set()
        self._probing = False  # Whether the current connection is being probed.
        self._polling_proxy = False
        self._suspected_at = self._tried_at = -math.inf
        self._short_wait, self._pause = _SHORT_WAIT, _FIRST_PAUSE

    def unanswered(self, began: float) -> None:
        """Record that a call which began at this time has timed out or been cancelled."""
        self.suspect(began)
        if (channel := self._channel()) and channel.policy.on_unanswered:
            channel.policy.on_unanswered(began)

    def suspect(self, began: float) -> None:
        """Stop relying on whatever has not worked in the second half of the time since `began`."""
        if (channel := self._channel()) is None or channel.idle.closed:
            return
        now = time.monotonic()
        since = now - max((now - began) / 2, _RECENT_SECONDS)
        channel.lanes.close_unused(since)
        for stream in channel.idle.remove(lambda stream: stream.used_at < since):
            stream.verifies = None  # Its end says nothing about the server, so lanes stay in use.
            stream.cancel()
        with self._lock:
            if channel.connection.heard_at >= since:
                return
            self._suspected_at, self._pause = now, _FIRST_PAUSE
            self._short_wait = min((now - since) / 4, _SHORT_WAIT)
            if not self._probing:
                self._probing = channel.spawn(self._probe_current(channel))
        self.check_openings()

    def check_openings(self) -> None:
        """Try a new connection if a stream is overdue, and set the alarm for the next check."""
        if (channel := self._channel()) is None or channel.idle.closed:
            return
        with self._lock:
            connection, now = channel.connection, time.monotonic()
            if not (openings := connection.opening.copy()):
                return
            heard_at = connection.heard_at
            wait = self._short_wait if heard_at < self._suspected_at else _USUAL_WAIT
            due = max(min(openings.values()), heard_at) + wait
            if repeated := heard_at < self._tried_at:
                due = max(due, self._tried_at + self._pause)
            if now >= due:
                self._pause = min(2 * self._pause, _LONGEST_PAUSE) if repeated else _FIRST_PAUSE
                self._tried_at, due = now, now + self._pause
                channel.spawn(self._try_another(channel, connection, now))
            channel.set_alarm(due, self.check_openings)

    def watch_proxied(self, stream: "Stream") -> None:
        """Keep sending to a proxy while this stream waits for a reply.

        When nginx resets a stream, it may hold the reset back until the client sends something.
        """
        stream.waits_since = now = time.monotonic()
        if not self._polling_proxy and (channel := self._channel()):
            self._polling_proxy = True
            channel.set_alarm(now + _PROXY_POLL_SECONDS, self._poll_proxy)

    def _poll_proxy(self) -> None:
        self._polling_proxy = False
        if (channel := self._channel()) is None or channel.idle.closed:
            return
        connection, now = channel.connection, time.monotonic()
        waits = [s.waits_since for s in connection.streams.copy() if s.waits_since > s.used_at]
        if not waits:
            return
        self._polling_proxy = True
        channel.set_alarm(now + _PROXY_POLL_SECONDS, self._poll_proxy)
        if now - min(waits) >= _PROXY_POLL_SECONDS:
            channel.spawn(self._send_anything(channel, connection))

    async def _send_anything(self, channel: "Channel", connection: "Http2Connection") -> None:
        if opened := await self._probe(channel, connection):
            opened[0].cancel()

    def cancel_probes(self) -> None:
        for stream in self._probes.copy():
            stream.cancel()

    async def _probe(
        self, channel: "Channel", connection: "Http2Connection"
    ) -> "tuple[Stream, str | None] | None":
        """Open a stream, and return it with its offer of lanes. Return None if that fails."""
        with contextlib.suppress(CallFailed, Error):
            self._probes.add(stream := channel.open_stream(on=connection))
            try:
                return stream, await channel.handshake(stream, time.monotonic() + _PROBE_SECONDS)
            finally:
                self._probes.discard(stream)
        return None

    @staticmethod
    def _keep(channel: "Channel", stream: "Stream", offer: str | None) -> None:
        """Leave a probe's stream for the next call, which then need not wait for one to open."""
        if stream.instance != channel.servers.current:
            channel.lanes.verified = False  # The next call must check this server, by gRPC.
        channel.register(stream, offer)
        channel.idle.put(stream)

    async def _probe_current(self, channel: "Channel") -> None:
        try:
            if opened := await self._probe(channel, channel.connection):
                self._keep(channel, *opened)
            else:
                channel.lanes.verified = False
        finally:
            self._probing = False

    async def _try_another(self, channel: "Channel", old: "Http2Connection", began: float) -> None:
        """Open a new connection, and make it the current one if it answers before the old one."""
        try:
            loser = new = channel.connect()
        except Error:  # The TLS files can no longer be read.
            return
        try:
            opened = await self._probe(channel, new)
            with self._lock:
                answered_first = old.heard_at < began <= new.heard_at
                if answered_first and channel.connection is old and not channel.idle.closed:
                    channel.connection, loser = new, old
            if loser is old:
                channel.lanes.close_unused(began)
                if opened:
                    self._keep(channel, *opened)
                await self._drain(channel, old)
            elif opened:
                opened[0].cancel()
        finally:
            await channel.disconnect(loser)

    @staticmethod
    async def _drain(channel: "Channel", old: "Http2Connection") -> None:
        """Wait for the calls on a replaced connection, which may be making slow progress."""
        while True:
            for stream in old.streams.copy():
                stream.usable = False
            # These calls have sent nothing yet, and so start again on the new connection.
            for stream in (*old.opening.copy(), *channel.idle.remove(lambda s: not s.usable)):
                stream.cancel()
            await channel.waiter.sleep(_DRAIN_POLL_SECONDS)
            if not old.call_count() or channel.idle.closed:
                return
