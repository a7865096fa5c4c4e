"""This module manages the connection to one server: its channels, its streams and retries."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from hotrows._common.errors import (
    Error,
    InvalidRequest,
    OutcomeUnknown,
    Overloaded,
    Reason,
    Timeout,
    Unavailable,
)
from hotrows._common.planning.plan import Plan
from hotrows._common.results import ReadResult
from hotrows._transport import proxies
from hotrows._transport.backoff import Throttled
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.grpc.channel import Channel, Stream
from hotrows._transport.grpc.known_servers import KnownServers
from hotrows._transport.lanes.caller import LaneCaller
from hotrows._transport.lanes.pool import CLOSED, LanePool
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.waiting import Waiter
from hotrows._wire import replies, requests
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.lane_frames import LaneOffer
from hotrows._wire.requests import Parts

_T = TypeVar("_T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
# gRPC reports a broken connection or a dead server with one of these statuses.
_TRANSIENT = frozenset({"UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN", "OK"})
# A server that seems to have been replaced has this long to show that it still runs.
_PROBE_SECONDS = 1.0
# An address that has led to several servers is trusted again once this many streams agree.
_AGREEING_STREAMS = 16


# A forked child keeps its parent's channels here, because using or freeing them would disturb the
# parent's calls.
_inherited: list[object] = []


class Channels:
    """`Channels` holds one gRPC channel for each process and event loop that uses a client.

    A gRPC channel does not survive a fork, and an asyncio channel belongs to one event loop.
    """

    def __init__(self, endpoint: Endpoint, blocking: bool, policy: ConnectionPolicy) -> None:
        self._endpoint, self._policy = endpoint, policy
        self._blocking = blocking
        self._open: dict[tuple[int, Any], Channel] = {}  # By process and event loop.
        self._closed = False

    def current(self) -> Channel:
        if self._closed:
            raise Unavailable("this client is closed; connect again")
        owner = forks.pid, None if self._blocking else asyncio.get_running_loop()
        return self._open.get(owner) or self._open.setdefault(owner, self._connect())

    def why_no_lane(self) -> str | None:
        """Return why calls go by gRPC, or None if they go by lane.

        Outside an event loop, an asyncio client answers for the newest loop that has used it.
        """
        own = {loop: each for (pid, loop), each in self._open.copy().items() if pid == forks.pid}
        channel = own.get(asyncio._get_running_loop()) or next(reversed(own.values()), None)
        if self._closed or channel is None:
            return CLOSED if self._closed else LanePool(self._endpoint).why_not
        return channel.lanes.why_not

    def _connect(self) -> Channel:
        if forks.grpc_broken:
            raise Unavailable(
                "this process is a fork of one that had an asyncio client open or a long call "
                "running, which gRPC does not survive; start workers with the 'spawn' method"
            )
        for (pid, loop), channel in self._open.copy().items():
            if pid != forks.pid:
                _inherited.append(channel)
            elif loop is not None and loop.is_closed():
                self._open.pop((pid, loop), None)
        # gRPC is imported late, because the import is slow and reads settings from the environment.
        if self._blocking:
            from hotrows._transport.grpc.blocking_channel import BlockingChannel

            return BlockingChannel(self._endpoint, self._policy)
        from hotrows._transport.grpc.asyncio_channel import AsyncioChannel

        return AsyncioChannel(self._endpoint, self._policy)

    async def close(self) -> None:
        self._closed = True
        loop = None if self._blocking else asyncio.get_running_loop()
        if (channel := self._open.pop((forks.pid, loop), None)) is not None:
            await channel.close()


class _Cause(NamedTuple):
    """A `_Cause` says why an attempt failed, for the error of a call that later gives up."""

    text: str
    advice: str | None = None


def check_size(stream: Stream, size: int, contents: str) -> None:
    """Reject an oversized request here, because gRPC's own error does not name the limit."""
    if size > stream.max_request_bytes:
        raise InvalidRequest(
            f"the request takes {size / 2**20:.4g} MiB, over the limit of "
            f"{stream.max_message_bytes / 2**20:.4g} MiB; send fewer {contents} at a time, "
            "or raise the server's --max-message-mib. load() fills whole tables of any size"
        )


def check_supported(stream: Stream, plans: Iterable[Plan]) -> None:
    """Reject `Features` and a lookup's padding if the server is so old that it may ignore them.

    Lanes need no such check, because the SDK has none to such a server.
    """
    if stream.knows_features:
        return
    for plan in plans:
        if plan.tables or (plan.mode is None and plan.padding_id is not None):
            what = "Features" if plan.tables else "padding_id= in a lookup"
            raise InvalidRequest(
                f"the server is too old for {what}", advice="upgrade the server", table=plan.table
            )


def stream_request(stream: Stream, field: int, body: Parts, size: int, deadline: float) -> bytes:
    """Return a StreamRequest that has `body` in `field`, or raise if it is too large."""
    check_size(stream, size, "ids")
    return requests.encode_request(field, body, size, max(deadline - time.monotonic(), 1e-9))


class Connection:
    """A `Connection` delivers calls to one server, and retries them while the server is down.

    It also has the lanes, on which a call of the data path makes its first attempt.
    """

    def __init__(self, endpoint: Endpoint, blocking: bool, policy: ConnectionPolicy) -> None:
        self.endpoint, self.blocking, self._policy = endpoint, blocking, policy
        self.channels = Channels(endpoint, blocking, policy)
        self.waiter = Waiter(blocking)

    @property
    def name(self) -> str:
        """How error messages refer to the server."""
        return self._policy.name_prefix + self.endpoint.address

    async def move_to(self, endpoint: Endpoint) -> None:
        """Change to another address. Calls that are in flight use it from their next attempt."""
        old, self.channels = self.channels, Channels(endpoint, self.blocking, self._policy)
        self.endpoint = endpoint
        await old.close()

    def lanes(self) -> LaneCaller:
        """Return the lanes of this process and event loop."""
        return self.channels.current().lane_caller

    def unanswered(self, began: float) -> None:
        """Check for silence, because a call that `run` no longer watches got no answer."""
        self.channels.current().monitor.unanswered(began)

    def suspect(self, began: float) -> None:
        """Check for silence, because a call to another server began then and got no answer."""
        with contextlib.suppress(Unavailable):  # The client has been closed.
            self.channels.current().monitor.suspect(began)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        ops, size = requests.encode_ops(plans)
        results = await self.channels.current().lane_caller.read(ops, size, plans, deadline)
        if results is not None:
            return results
        return await self.read_by_grpc(ops, size, plans, deadline)

    def read_by_grpc(
        self, ops: Parts, size: int, plans: list[Plan], deadline: float
    ) -> Awaitable[list[ReadResult]]:
        async def send(_: Channel, stream: Stream) -> list[ReadResult]:
            check_supported(stream, plans)
            request = stream_request(stream, requests.READ, ops, size, deadline)
            return replies.decode_results(await stream.exchange(request, deadline), plans)

        return self.run(send, deadline, deadline, size)

    async def run(
        self,
        send: Callable[[Channel, Stream], Awaitable[_T]],
        retry_until: float,
        deadline: float,
        size: int | None = None,
        may_have_applied: Callable[[], bool] = lambda: False,
        advice_if_unanswered: str | None = None,
    ) -> _T:
        """Call `send` with an open stream, and retry it until `retry_until` if the server is down.

        Nothing is sent before a stream is open, so a server that is down causes Unavailable and
        not OutcomeUnknown. With `advice_if_unanswered`, a call that may have been sent is never
        retried. Overloaded is retried only for a write that `may_have_applied` already.

        `size` is that of the request that `send` puts on the stream, or None if it puts none there.
        """
        pause, cause, cuts = _FIRST_PAUSE, None, 0  # A proxy has cut off the last `cuts` attempts.
        while True:
            channel = self.channels.current()
            if (began := time.monotonic()) >= retry_until:
                raise self._gave_up(cause, deadline)
            stream, rejection, reusable, backoff = None, None, False, channel.backoff
            try:
                backoff.check()
                stream = channel.idle.take() or await self._get_stream(channel, send, retry_until)
                backoff.in_flight.add(send)
                # After a cut, only a new stream shows whether the server is still running.
                if stream.proxy and (cuts or not proxies.has_room(stream, size or 0)):
                    stream.cancel()
                    stream = None
                    stream = await channel.new_stream(retry_until)
                if stream.instance != channel.servers.current:
                    await self._check_server(channel, stream, retry_until)
                if stream.proxy:
                    proxies.prepare(channel, stream, size)
                result = await send(channel, stream)
                reusable = channel.lanes.verified = True
                return result
            except Throttled as throttled:
                rejection = throttled.rejection
            except Unavailable as error:
                if error.reason == Reason.SERVERS_ALTERNATE:
                    raise
                cause = _Cause(str(error))
            except Overloaded as error:
                reusable, rejection = True, backoff.rejected(error)
            except Error:
                reusable = channel.lanes.verified = True
                raise
            except asyncio.CancelledError:  # This is how `asyncio.timeout` ends a call.
                channel.monitor.unanswered(began)
                raise
            except CallFailed as failure:
                reason = failure.rejection and failure.rejection.reason
                if expired := failure.has_expired(retry_until if stream is None else deadline):
                    channel.monitor.unanswered(began)
                if isinstance(failure.rejection, Overloaded):
                    rejection = backoff.rejected(failure.rejection)
                elif stream is None:  # Nothing was sent.
                    cause, cuts = self._retry_cause(failure, None, expired, None) or cause, 0
                elif reason == Reason.ANOTHER_SERVER:
                    # The next try finds out whether this stream's server still runs.
                    channel.servers.supersede(stream.instance)
                    reusable, cause = True, _Cause(str(failure))
                else:
                    proxy = stream.proxy
                    cause = (
                        self._retry_cause(failure, advice_if_unanswered, expired, proxy) or cause
                    )
                    if proxy and not (expired or failure.rejection):
                        cuts += 1
                        await proxies.Cut(
                            self.name, proxy, failure, time.monotonic() - began
                        ).raise_if_lasting(channel, size, cuts, deadline)
            finally:
                backoff.in_flight.discard(send)
                if stream is not None:
                    # Past the deadline, the watchdog may be about to cancel it.
                    if reusable and (now := time.monotonic()) < retry_until:
                        stream.used_at = stream.connection.heard_at = now
                        channel.idle.put(stream)
                    else:
                        stream.cancel()
            if rejection is not None:
                if not may_have_applied():
                    raise rejection._with()
                cause = _Cause(str(rejection))
            await self._pause(pause, cause, retry_until)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _check_server(self, channel: Channel, stream: Stream, deadline: float) -> None:
        """Raise Unavailable unless this stream leads to the only server at the address."""
        if channel.servers.adopt(stream.instance):
            return
        try:
            if not channel.servers.alternating:
                probe = requests.encode_request(requests.READ, [], 0, _PROBE_SECONDS)
                until = min(deadline, time.monotonic() + _PROBE_SECONDS)
                replies.decode_results(await stream.exchange(probe, until), [])
            elif await self._streams_agree(channel.servers, stream.instance, deadline):
                channel.servers.end_alternation(stream.instance)
                channel.cancel_idle()
                raise Unavailable("its address has only just stopped leading to several servers")
        except CallFailed as failure:
            raise Unavailable(str(failure)) from None
        channel.servers.note_alternation()
        channel.lanes.set_offer(LaneOffer.rejection("the address leads to several servers"))
        raise Unavailable(
            f"{self.name} leads to more than one server in turn, so writes would be split "
            "among them, and earlier ones may have been",
            advice="send all calls to one server, or run the servers as shards with --shard I/N",
            reason=Reason.SERVERS_ALTERNATE,
            server=self.name,
        )

    async def _streams_agree(self, servers: KnownServers, instance: str, deadline: float) -> bool:
        """Return whether many new connections in a row lead to this instance.

        Other calls' connections count too. If two calls took turns at a round-robin balancer, each
        of them alone would reach the same server every time.
        """
        for count in range(1, _AGREEING_STREAMS + 1):
            # Use a new connection each time, because a balancer may distribute connections and not
            # calls.
            channels = Channels(self.endpoint, self.blocking, self._policy)
            try:
                channel = channels.current()
                await channel.handshake(stream := channel.open_stream(), deadline)
                stream.cancel()
            finally:
                await channels.close()
            if servers.record_stream(stream.instance) < count or stream.instance != instance:
                return False
        return True

    async def _pause(self, seconds: float, cause: _Cause | None, deadline: float) -> None:
        """Wait between two attempts, or raise if the policy allows no further attempt."""
        if not self._policy.retries:
            raise self._gave_up(cause or _Cause("no answer"), deadline)
        if self._policy.before_retry is not None:
            await self._policy.before_retry(self.name, deadline)
        await self.waiter.sleep(max(0.0, min(seconds, deadline - time.monotonic())))

    def _retry_cause(
        self, failure: CallFailed, advice: str | None, expired: bool, proxy: str | None
    ) -> _Cause | None:
        """Return why the server is unavailable, or None on a timeout. Raise if a retry is wrong.

        `proxy` is the one that the call's stream passed through, if the stream had opened.
        """
        if isinstance(failure.rejection, Unavailable):
            return _Cause(str(failure))
        if failure.rejection is not None:
            raise failure.rejection from None
        proxies.raise_if_rejected(failure, self.name, proxy or "a proxy")
        if advice is not None:
            why = "time ran out" if expired else f"the connection broke ({failure})"
            raise OutcomeUnknown(
                f"the change was sent to {self.name}, but {why} before its answer came; it "
                f"may have applied, or may yet: {advice}",
                advice=proxies.limits_advice(proxy) if proxy and not expired else "",
                server=self.name,
            ) from None
        if expired:
            return None
        hint = proxies.limits_advice(proxy) if proxy else proxies.route_advice(failure.proxy)
        if failure.status not in _TRANSIENT:
            raise Unavailable(
                f"{self.name} answered {failure.status} ({failure})",
                advice=hint or "is it a hotrows server?",
                server=self.name,
            ) from None
        return _Cause(str(failure), hint)

    def _gave_up(self, cause: _Cause | None, deadline: float) -> Error:
        if (why := self._policy.why_unavailable()) is not None:
            return Unavailable(f"{self.name} is unavailable: {why}", server=self.name)
        if cause is not None or deadline == math.inf:
            text, advice = cause or _Cause("no answer")
            return Unavailable(
                f"{self.name} is unavailable ({text})",
                advice=advice
                or f"is `hotrows serve` running there, {self.endpoint.tls_question()}?",
                server=self.name,
            )
        return Timeout(f"{self.name} did not answer in time, and nothing changed", server=self.name)

    async def _get_stream(self, channel: Channel, call: object, deadline: float) -> Stream:
        """Wait for a permit, and then open a stream unless another has become idle."""
        backoff = channel.backoff
        backoff.waiting.add(call)
        try:
            async with channel.opening_permit(deadline):
                backoff.waiting.discard(call)
                backoff.check()
                backoff.in_flight.add(call)
                return channel.idle.take() or await channel.new_stream(deadline)
        finally:
            backoff.waiting.discard(call)  # In case it never got a permit.
