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
from pathlib import Path
from typing import NamedTuple, NoReturn

from hotrows import Unavailable
from hotrows._wire.error_codec import error_to_proto, parse_error
from hotrows._wire.lane_frames import LaneOffer, greeting
from hotrows_server import _native
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.failures import ErrorReporter
from hotrows_server._grpc.listener import ListenerConfig

_log = logging.getLogger("hotrows")

_MAX_LANES = 16_384
_BACKLOG = 4096
_LOG_EVERY = 1.0  # Seconds.


def _usable_cores(limit_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Count the cores that this process may use. Busy-waiting on more would get it throttled."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = map(int, limit_file.read_text().split())
    except (OSError, ValueError):  # There is no cgroup, or its quota is "max".
        return cores
    return min(cores, quota // period)


def io_threads() -> int:
    """Return the number of I/O threads. Each can move one part of a large message."""
    return max(1, min(_usable_cores() // 2, _native.LANE_MAX_PARTS))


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


class LaneOffers(NamedTuple):
    """`LaneOffers` holds the offers for callers that may only read, and for those that may write.

    Only callers that gRPC has admitted receive an offer, so its key stands in for their token.
    """

    for_readers: LaneOffer
    for_writers: LaneOffer


class LaneListener:
    """A `LaneListener` starts and drains the native lane server, and logs what goes wrong there."""

    def __init__(self, scheduler: _native.Scheduler, send_seconds: float) -> None:
        # Lanes may use half of the file descriptors. The rest are for gRPC, which is the clients'
        # fallback.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.native = _native.LaneServer(
            scheduler, io_threads(), min(_MAX_LANES, files // 2), send_seconds
        )

    def open_to_clients(self, config: ListenerConfig) -> LaneOffers | str:
        """Listen for clients' lanes. Return the offers, or the reason that there are no lanes."""
        if config.lane_port is None:
            return "the server has --lane-port off"
        context = None
        if (tls := config.tls) is not None:
            try:
                context = _native.TlsContext(tls.certificates, tls.key, tls.client_ca or b"")
            except Unavailable as error:
                return str(error)
        listeners = _listen_on(config.address._replace(port=config.lane_port))
        port, server = listeners[0].getsockname()[1], secrets.token_hex(8)
        read_key, write_key = secrets.token_hex(16), secrets.token_hex(16)
        denial = error_to_proto(config.access.write_denial).SerializeToString()
        for listener in listeners:
            self.native.listen(
                listener.detach(), greeting(server), write_key, read_key, denial, False, context
            )
        offer = LaneOffer(port, server, read_key, io_threads(), tls is not None)
        return LaneOffers(offer, offer._replace(key=write_key))

    def open_to_workers(self, name: str, key: str) -> None:
        listener = socket.create_server(name, family=socket.AF_UNIX, backlog=_BACKLOG)
        self.native.listen(listener.detach(), b"", key, key, b"", True, None)

    async def log_events(self, errors: ErrorReporter) -> NoReturn:
        """Log the lanes that were disconnected, and the errors that gRPC's calls would log too."""
        logged: Counter[tuple[int, str]] = Counter()
        while True:
            await asyncio.sleep(_LOG_EVERY)
            for thread, counts in enumerate(self.native.counts()):
                for name, (count, peer, detail) in (
                    counts["disconnects"] | counts["errors"]
                ).items():
                    new, logged[thread, name] = count - logged[thread, name], count
                    if not (new and detail):
                        continue
                    if name in counts["disconnects"]:
                        others = f" (and {new - 1} more)" if new > 1 else ""
                        cause = detail.decode(errors="replace")
                        _log.warning("disconnected the lane of %s: %s%s", peer, cause, others)
                    elif name == "Denied":
                        errors.log_denial(peer, parse_error(detail), new)
                    elif name == "StorageError":
                        errors.log_storage_error(parse_error(detail))

    async def drain(self, seconds: float) -> int:
        """Wait for clients' running requests, and return how many outlast `seconds`."""
        self.native.drain()
        until = time.monotonic() + seconds
        # Idle lanes take a moment to close, so even a drain of 0 seconds waits once.
        while self.native.client_lanes:
            await asyncio.sleep(0.005)
            if time.monotonic() >= until:
                break
        return self.native.client_lanes
