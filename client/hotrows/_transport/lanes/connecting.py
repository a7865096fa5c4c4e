"""This module opens a lane, and checks that it leads to the server that offered it."""

import contextlib
import select
import socket

from hotrows._transport.endpoint import Endpoint, host_and_port
from hotrows._wire.grpc_calls import resolve
from hotrows._wire.lane_frames import LaneOffer, NoLane, greeting, key_frame

_CONNECT_SECONDS = 2.0
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,  # Seconds, as for gRPC's connection.
    # Milliseconds. If a firewall silently drops the lane, reads fall back to gRPC after this long.
    "TCP_USER_TIMEOUT": 3000,
}


def lane_host(endpoint: Endpoint) -> str:
    """Return the host that lanes connect to, or raise NoLane if this client cannot use lanes."""
    if not endpoint.lanes:
        raise NoLane("the client was made with lanes=False")
    if endpoint.tls is not None:  # Ignore any offer, because a proxy may be terminating the TLS.
        raise NoLane("TLS is on, and a lane is not encrypted")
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
    lane.sendall(key_frame(offer.key))
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            lane.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    lane.setblocking(False)


def dial(host: str, offer: LaneOffer) -> socket.socket:
    """Connect a lane and return its socket, or raise NoLane. This function blocks."""
    cause: Exception | None = None
    try:
        targets = resolve(host, offer.port)
    except (OSError, UnicodeError, OverflowError) as error:
        targets, cause = [], error
    for family, target in targets:
        try:
            with contextlib.ExitStack() as undo:
                lane = undo.enter_context(socket.socket(family))
                lane.settimeout(_CONNECT_SECONDS)
                lane.connect(target)
                _greet(lane, offer)
                undo.pop_all()
                return lane
        except OSError as error:
            cause = cause or error
    why = getattr(cause, "strerror", None) or cause
    raise NoLane(f"the server's lane, port {offer.port} of {host}, cannot be reached ({why})")
