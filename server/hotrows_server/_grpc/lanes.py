"""This module opens the lanes' listening sockets, and hands them to the native I/O threads."""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import secrets
import socket
import time
from collections import Counter
from typing import NoReturn

from hotrows._wire.lane_frames import LaneOffer, greeting
from hotrows._wire.protocol import FRAMING_BYTES
from hotrows_server import _native
from hotrows_server._grpc.addresses import Address

_log = logging.getLogger("hotrows")

_MAX_THREADS = 4  # Each thread can send several GB a second.
_MAX_LANES = 16_384
_BACKLOG = 4096
_LOG_EVERY = 1.0  # Seconds.


def io_threads() -> int:
    return max(1, min(len(os.sched_getaffinity(0)) // 2, _MAX_THREADS))


def _listen_on(address: Address) -> list[socket.socket]:
    """Listen on the same port at each of a host's addresses, as gRPC does."""
    if address.host == "0.0.0.0" and socket.has_dualstack_ipv6():
        address = address._replace(host="::")
    port, listeners, failure = address.port, [], None
    with contextlib.ExitStack() as undo:
        for family, target in address.targets("--lane-port"):
            try:
                listener = socket.create_server(
                    (target[0], port, *target[2:]),
                    family=family,
                    backlog=_BACKLOG,
                    dualstack_ipv6=family == socket.AF_INET6 and socket.has_dualstack_ipv6(),
                )
            except OSError as error:
                if error.errno == errno.EADDRINUSE and address.port:
                    raise address.listen_error("--lane-port", error) from None
                failure = error
                continue
            listeners.append(undo.enter_context(listener))
            port = listener.getsockname()[1]
        if failure is not None and not listeners:
            raise address.listen_error("--lane-port", failure)
        undo.pop_all()
    return listeners


class LaneListener:
    """A `LaneListener` starts and drains the native lane server, and logs its disconnects."""

    def __init__(self, engine: _native.Engine, send_seconds: float) -> None:
        # Lanes may use half of the file descriptors. The rest are for gRPC, which is the clients'
        # fallback.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.native = _native.LaneServer(
            engine, io_threads(), min(_MAX_LANES, files // 2), send_seconds
        )
        self._max_bytes = engine.max_message_bytes

    def open_to_clients(self, address: Address) -> LaneOffer:
        """Listen for clients' lanes, and return the offer to send in each stream's headers.

        Only callers that gRPC has admitted receive the offer, so its key stands in for their token.
        """
        listeners = _listen_on(address)
        offer = LaneOffer(
            listeners[0].getsockname()[1],
            secrets.token_hex(8),
            secrets.token_hex(16),
            min(_native.LANE_REQUEST_BYTES, self._max_bytes),
        )
        for listener in listeners:
            self.native.listen(
                listener.detach(), greeting(offer.server), offer.key, False, offer.largest_request
            )
        return offer

    def open_to_workers(self, name: str, key: str) -> None:
        listener = socket.create_server(name, family=socket.AF_UNIX, backlog=_BACKLOG)
        self.native.listen(listener.detach(), b"", key, True, self._max_bytes + FRAMING_BYTES)

    async def log_disconnects(self) -> NoReturn:
        logged: Counter[tuple[int, str]] = Counter()
        while True:
            await asyncio.sleep(_LOG_EVERY)
            for thread, counts in enumerate(self.native.counts()):
                for reason, (count, last) in counts["cuts"].items():
                    if new := count - logged[thread, reason]:
                        others = f" (and {new - 1} more)" if new > 1 else ""
                        _log.warning("disconnected the lane of %s%s", last, others)
                        logged[thread, reason] = count

    async def drain(self, seconds: float) -> None:
        """Wait for clients' running reads to finish. Their later reads go by gRPC."""
        self.native.drain()
        until = time.monotonic() + seconds
        while self.native.client_lanes and time.monotonic() < until:
            await asyncio.sleep(0.005)
