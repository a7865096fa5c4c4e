"""This module has the gRPC options and helpers that the SDK and the server's workers share."""

import re
import socket
import time
from collections.abc import Iterable, Mapping
from typing import Any

from hotrows._common.errors import Error
from hotrows._wire.error_codec import error_from_proto
from hotrows._wire.protocol import ERROR_FIELDS_TRAILER, ERROR_TRAILER
from hotrows.v1 import hotrows_pb2 as pb

# Pings and changes of HTTP/2's settings are answered behind the data that is on its way, so gRPC's
# default of one minute would close a connection that is only slow. The kernel notices a vanished
# host much sooner.
ACK_TIMEOUTS = ("grpc.http2.ping_timeout_ms", 300_000), ("grpc.http2.settings_timeout", 300_000)
OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The server enforces the limits.
    ("grpc.max_send_message_length", -1),
    # A shared connection would also be shared with a forked child.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # Reconnect to a restarted server soon. gRPC's default backoff grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Notice a host that vanished, and keep idle connections open through NATs.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    *ACK_TIMEOUTS,
]
Metadata = Iterable[tuple[str, Any]] | None

# gRPC reports an HTTP status only in the text of its error.
_HTTP_STATUS = re.compile(r"http2 header with status: (\d{3})")


def proxy_in(headers: Mapping[str, Any]) -> str | None:
    """Describe the proxy that added to a reply's headers. A gRPC server sends none of these."""
    if name := headers.get("server") or headers.get("via"):
        return f"the proxy ({name})"
    return "the proxy" if "date" in headers else None


class CallFailed(Exception):
    """A `CallFailed` says that a gRPC call ended, or was cancelled, without a reply."""

    def __init__(self, status: str, details: str | None = None, trailers: Metadata = None) -> None:
        super().__init__(details or status)
        self.status = status
        self.rejection: Error | None = None
        """The server's own error, if the trailers hold one. The server then rejected the call."""
        by_name = dict(tuple(trailers or ()))
        if ERROR_TRAILER in by_name:
            message = pb.Error.FromString(by_name.get(ERROR_FIELDS_TRAILER, b""))
            message.name, message.message = by_name[ERROR_TRAILER], details or ""
            self.rejection = error_from_proto(message)
        match = None if self.rejection else _HTTP_STATUS.search(details or "")
        self.http_status = int(match[1]) if match else None
        """The status of a reply that was plain HTTP, and so did not come from the server."""
        self.proxy = "a proxy" if match else proxy_in(by_name)

    def has_expired(self, deadline: float) -> bool:
        """Return whether the call ran out of time with no word from the server."""
        if self.rejection is not None:
            return False
        # The blocking client enforces a deadline by cancelling the call.
        cancelled = self.status == "CANCELLED" and time.monotonic() >= deadline
        return cancelled or self.status == "DEADLINE_EXCEEDED"


def time_left(deadline: float) -> float | None:
    """Return the seconds until a deadline, or None if it is too distant for gRPC or a lock."""
    left = deadline - time.monotonic()
    return max(left, 0.0) if left < 1e8 else None


def resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """Resolve a host as gRPC does: localhost means both loopbacks, whatever /etc/hosts says."""
    names = ("127.0.0.1", "::1") if host.lower() == "localhost" else (host,)
    found = [socket.getaddrinfo(name, port, type=socket.SOCK_STREAM) for name in names]
    return list(dict.fromkeys((each[0], each[4]) for some in found for each in some))
