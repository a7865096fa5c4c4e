"""A gRPC server with its gate, in the owner or in a worker."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc

from hotrows._wire.protocol import FRAMING_BYTES
from hotrows._wire.rpcs import Rpc
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.call_guard import CallGuard, Route
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.drain import Drain, flush
from hotrows_server._grpc.failures import ErrorReporter, silence_disconnect_errors
from hotrows_server._grpc.overload.acceptors import CallAcceptors
from hotrows_server._metrics import RequestCounters

_log = logging.getLogger("hotrows")

FLUSH_SECONDS = 2.0  # For the last replies to leave.
_MAX_CONNECTIONS = 16_384


def grpc_options(max_message_bytes: int, shares_port: bool = False) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes + FRAMING_BYTES),
        ("grpc.max_send_message_length", -1),
        # On by default, with which a second server would get half the calls without a word.
        ("grpc.so_reuseport", int(shares_port)),
        # Clients may ping as they like, rather than be cut off in the middle of a long call.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # Frees the streams of a client whose host has vanished.
        ("grpc.keepalive_time_ms", 120_000),
        ("grpc.max_allowed_incoming_connections", _MAX_CONNECTIONS),
        # Calls of a method that Python has yet to see. Many more would take long to work off.
        ("grpc.server.max_pending_requests", 768),
        ("grpc.server.max_pending_requests_hard_limit", 1024),
    ]


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class GrpcServer:
    def __init__(
        self,
        access: Access,
        connections: Connections,
        counters: RequestCounters,
        ready: Callable[[], bool],
        instance: Callable[[], str],
        options: list[tuple[str, int]],
    ) -> None:
        silence_disconnect_errors()
        self.connections = connections
        self.instance = instance
        self.drain = Drain()
        self._counters = counters
        self.errors = ErrorReporter(counters)
        self.server: Any = grpc.aio.server(options=options)
        self._guard = CallGuard(access, connections, self.errors, ready, instance)

    async def start(self, routes: Mapping[str, Route]) -> None:
        """Once `server` has a port."""
        handlers = {path: self._guard.handler(route) for path, route in routes.items()}
        self._acceptors = CallAcceptors(self.server, handlers)
        await self.server.start()
        self._acceptors.start()

    @contextlib.contextmanager
    def track(self, rpc: Rpc) -> Iterator[None]:
        """Time a request and make a drain wait for it. Reads and writes are timed elsewhere."""
        began = time.perf_counter()
        try:
            with self.drain:
                yield
        except (asyncio.CancelledError, grpc.aio.InternalError):  # The caller has gone.
            self._counters.count_cancelled()
            raise
        finally:
            self._counters.observe[rpc.label](time.perf_counter() - began)

    async def stop(self, seconds: float) -> None:
        """Give the requests that have begun this long to finish."""
        if unfinished := await self.drain.run(self.connections.calls, seconds):
            _log.warning("cutting off %d unfinished requests", unfinished)
        else:
            await flush(self.connections.calls, FLUSH_SECONDS)
        self._acceptors.stop()
        await self.server.stop(0 if unfinished else FLUSH_SECONDS)
