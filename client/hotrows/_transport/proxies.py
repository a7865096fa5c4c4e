"""This module adapts calls to an HTTP/2 proxy, and explains the failures that a proxy causes."""

from typing import NamedTuple

from hotrows._common.errors import Error, InvalidRequest, Reason, Unavailable
from hotrows._transport.grpc.channel import Channel, Stream
from hotrows._wire import rpcs
from hotrows._wire.grpc_calls import CallFailed
from hotrows.v1 import hotrows_pb2 as pb

# By default, nginx resets a stream once its requests add up to 1 MiB.
_STREAM_BYTES = 1 << 20
_FRAMING_BYTES = 256  # gRPC, a StreamRequest and a write's id add at most this much to a request.
# A proxy queues the calls beyond its limit for one connection, which HTTP/2 recommends to be at
# least 100. Idle streams count too, so they must leave room for other calls.
_MAX_CALLS = 96
_TOO_LARGE = 413
_RETRIED_CLIENT_ERRORS = 408, 429
_LONG_SECONDS = 1.0  # An attempt that took this long is repeated only once.

_SIZE_SETTING = "in nginx, set `client_max_body_size 0`"
_TIME_SETTINGS = (
    "in nginx, raise `grpc_read_timeout`, `grpc_send_timeout` and `client_body_timeout`; in Envoy, "
    "set the route's `timeout` and `idle_timeout` to 0s"
)


def limits_advice(proxy: str) -> str:
    return f"check the limits of {proxy} on size ({_SIZE_SETTING}) and on time ({_TIME_SETTINGS})"


def route_advice(proxy: str | None) -> str | None:
    return proxy and f"{proxy} gave that answer, so check that it can reach `hotrows serve` by gRPC"


def has_room(stream: Stream, size: int) -> bool:
    """Return whether a stream through a proxy may carry another request of this size."""
    return not stream.sent_bytes or stream.sent_bytes + size + _FRAMING_BYTES <= _STREAM_BYTES


def prepare(channel: Channel, stream: Stream, size: int | None) -> None:
    """Count a request against its stream, and give the stream up if others need the room.

    With no size, the caller wants only the stream's headers, and makes a separate call.
    """
    if size is not None:
        stream.sent_bytes += size + _FRAMING_BYTES
        channel.monitor.watch_proxied(stream)
    if stream.connection.call_count() > _MAX_CALLS:
        stream.usable = False
        if size is None:
            stream.cancel()


def _too_large(server: str, proxy: str) -> Error:
    return InvalidRequest(
        f"{proxy} in front of {server} rejected the request as too large (HTTP 413)",
        advice=f"raise the proxy's limit ({_SIZE_SETTING}), or send less at a time",
        reason=Reason.PROXY_REJECTED,
        server=server,
    )


def raise_if_rejected(failure: CallFailed, server: str, proxy: str) -> None:
    """Raise if the proxy answered with an HTTP status that a retry would get again."""
    if (status := failure.http_status) == _TOO_LARGE:
        raise _too_large(server, proxy) from None
    if status is not None and status < 500 and status not in _RETRIED_CLIENT_ERRORS:
        raise Unavailable(
            f"{proxy} at {server} answered with HTTP status {status}",
            advice="have it forward gRPC calls under /hotrows.v1.Hotrows/ to the server, and "
            "check its rules for access",
            reason=Reason.PROXY_REJECTED,
            server=server,
        ) from None


class Cut(NamedTuple):
    """A `Cut` is an attempt that passed through a proxy, and ended with no word from the server."""

    server: str
    proxy: str
    failure: CallFailed
    seconds: float

    async def raise_if_lasting(
        self, channel: Channel, size: int | None, count: int, deadline: float
    ) -> None:
        """Raise if a retry would end the same way. This is cut number `count` in a row."""
        reset = self.failure.status == "INTERNAL"
        if size and reset and await _is_too_large(channel, size, deadline):
            raise _too_large(self.server, self.proxy) from None
        # The server opened a new stream before each retry, so it is not down.
        if count >= (2 if self.seconds >= _LONG_SECONDS else 3):
            raise Unavailable(
                f"a call to {self.server} was cut off {count} times, the last after "
                f"{self.seconds:.3g} s ({self.failure}), although the server is running",
                advice=limits_advice(self.proxy),
                reason=Reason.PROXY_REJECTED,
                server=self.server,
            ) from None


async def _is_too_large(channel: Channel, size: int, deadline: float) -> bool:
    """Return whether the proxy rejects requests of this size.

    A proxy that has forwarded a stream's headers can only reset the stream, which gives no reason.
    It does give a reason for a unary call, so this sends a harmless one of the same size.
    """
    # The server ignores the field of this message, which is unknown in a GetShardRequest.
    padding = pb.Tensor(data=bytes(size)).SerializeToString()
    try:
        await channel.unary(rpcs.GET_SHARD, padding, deadline)
    except CallFailed as failure:
        return failure.http_status == _TOO_LARGE
    return False
