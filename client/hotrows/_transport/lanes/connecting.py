"""This module opens a lane, and checks that it leads to the server that offered it."""

import contextlib
import select
import socket
import ssl

from hotrows._common.errors import InvalidRequest
from hotrows._transport.endpoint import Endpoint, host_and_port
from hotrows._wire.grpc_calls import resolve
from hotrows._wire.lane_frames import LaneOffer, NoLane, greeting

_CONNECT_SECONDS = 2.0
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,  # Seconds, as for gRPC's connection.
}
# The kernel ends a lane whose bytes have not been acknowledged for this many milliseconds, and the
# call falls back to gRPC. A large request gets as long as it would by gRPC, because a relay on a
# slow link accepts no more bytes until it has passed on much of its buffer.
_SEND_MILLISECONDS, _LARGE_SEND_MILLISECONDS = 3000, 20_000


def set_send_timeout(lane: socket.socket, *, large: bool) -> None:
    with contextlib.suppress(AttributeError, OSError):
        milliseconds = _LARGE_SEND_MILLISECONDS if large else _SEND_MILLISECONDS
        lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def lane_host(endpoint: Endpoint) -> str:
    """Return the host that lanes connect to, or raise NoLane if this client cannot use lanes."""
    if not endpoint.lanes:
        raise NoLane("the client was made with lanes=False")
    if not hasattr(select, "poll"):
        raise NoLane("lanes need poll(), which this system lacks")
    if (parsed := host_and_port(endpoint.address)) is None:
        raise NoLane("the address is not one host and port")
    return parsed[0]


def _greet(lane: socket.socket, offer: LaneOffer) -> None:
    expected = greeting(offer.server)
    with lane.makefile("rb") as file:
        received = file.readline(len(expected))
    if not received:
        raise OSError("it hung up")
    if received != expected:
        raise OSError("something other than this server answers there")
    lane.sendall(offer.key.encode())
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            lane.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    set_send_timeout(lane, large=False)
    lane.setblocking(False)


class Dialler:
    """A `Dialler` opens lanes to one endpoint, with the same TLS settings as its gRPC channel."""

    def __init__(self, endpoint: Endpoint) -> None:
        """Raise NoLane if this client cannot use lanes."""
        self._endpoint, self._host = endpoint, lane_host(endpoint)
        self._context: ssl.SSLContext | None = None

    def check(self, offer: LaneOffer) -> None:
        """Raise NoLane if only one end has TLS, as happens when a proxy terminates it."""
        if offer.tls and self._endpoint.tls is None:
            raise NoLane("the server's lanes need TLS, and the client has none")
        if not offer.tls and self._endpoint.tls is not None:
            raise NoLane("the client has TLS, and the server's lanes are not encrypted")

    def dial(self, offer: LaneOffer) -> socket.socket:
        """Connect a lane and return its socket, or raise NoLane. This method blocks."""
        cause: Exception | None = None
        try:
            targets = resolve(self._host, offer.port)
        except (OSError, UnicodeError, OverflowError) as error:
            targets, cause = [], error
        for family, target in targets:
            try:
                with contextlib.ExitStack() as undo:
                    lane = undo.enter_context(socket.socket(family))
                    lane.settimeout(_CONNECT_SECONDS)
                    lane.connect(target)
                    if self._endpoint.tls is not None:
                        lane = undo.enter_context(self._encrypt(lane))
                    _greet(lane, offer)
                    undo.pop_all()
                    return lane
            except (OSError, ValueError, InvalidRequest) as error:
                # A failed handshake says more than a refusal at the host's other address.
                cause = error if isinstance(error, ssl.SSLError) else cause or error
        why = getattr(cause, "strerror", None) or cause
        raise NoLane(
            f"the server's lane, port {offer.port} of {self._host}, cannot be reached ({why})"
        )

    def _encrypt(self, lane: socket.socket) -> ssl.SSLSocket:
        if self._context is None:
            self._context = self._endpoint.ssl_context()
        authority = self._endpoint.authority
        named = host_and_port(authority) if authority else None
        return self._context.wrap_socket(lane, server_hostname=named[0] if named else self._host)
