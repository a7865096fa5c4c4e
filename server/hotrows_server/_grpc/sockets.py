"""This module measures and shuts down the TCP sockets under gRPC's connections.

gRPC's Python API can do neither, so the sockets are found through /proc/self/fd.
"""

import contextlib
import os
import socket
import struct
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple

from hotrows_server._grpc.addresses import plain_ip

# This reads tcpi_bytes_acked and tcpi_bytes_received from Linux's struct tcp_info.
_COUNTS = struct.Struct("120xQQ")


class Traffic(NamedTuple):
    """A `Traffic` counts the bytes that a connection has carried since it was opened."""

    sent: int
    received: int


def socket_name(peer: str) -> str:
    """Turn gRPC's name for a peer, such as ipv6:%5B::1%5D:5000, into "host:port"."""
    host, _, port = urllib.parse.unquote(peer.partition(":")[2]).rpartition(":")
    try:
        return f"{plain_ip(host.strip('[]'))}:{port}"
    except ValueError:  # The connection had already closed, so gRPC gave no address.
        return peer


def _accepted(port: int) -> Iterator[tuple[str, socket.socket]]:
    """Yield the peer's name and a duplicate of the socket, for each connection to a port."""
    for entry in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{entry}").startswith("socket:"):
                continue
            # A duplicate still refers to the same socket if gRPC closes and reuses the descriptor.
            copy = os.dup(int(entry))
        except OSError:
            continue
        try:
            found = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            continue
        with found, contextlib.suppress(OSError):
            if found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] == port:
                host, peer_port = found.getpeername()[:2]
                yield f"{plain_ip(host)}:{peer_port}", found


def traffic(port: int) -> dict[str, Traffic]:
    """Return the traffic of each client of a port."""
    counts = {}
    for name, found in _accepted(port):
        with contextlib.suppress(OSError):
            info = found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
            counts[name] = Traffic(*_COUNTS.unpack(info.ljust(_COUNTS.size, b"\0")))
    return counts


def disconnect(port: int, names: set[str]) -> None:
    for name, found in _accepted(port):
        if name in names:
            with contextlib.suppress(OSError):
                found.shutdown(socket.SHUT_RDWR)
