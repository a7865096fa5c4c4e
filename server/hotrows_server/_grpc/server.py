"""This module configures, starts and stops a gRPC server, in the owner or in a worker."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple

import grpc

from hotrows._wire.grpc_calls import ACK_TIMEOUTS
from hotrows._wire.protocol import (
    EPOCH_HEADER,
    FEATURES_HEADER,
    FRAMING_BYTES,
    LIMIT_HEADER,
    SHARDS_HEADER,
)
from hotrows._wire.rpcs import Rpc
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.call_guard import CallGuard, Route
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.drain import Drain, flush
from hotrows_server._grpc.failures import ErrorReporter, silence_disconnect_errors
from hotrows_server._grpc.options import ServerOptions
from hotrows_server._grpc.overload.acceptors import CallAcceptors
from hotrows_server._metrics import RequestCounters

_log = logging.getLogger("hotrows")

FLUSH_SECONDS = 2.0  # A stopping server waits this long for its last replies to be sent.
_MAX_CONNECTIONS = 16_384


def grpc_options(max_message_bytes: int, shares_port: bool = False) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes + FRAMING_BYTES),
        ("grpc.max_send_message_length", -1),
        # gRPC's default is on, with which a second server would silently get half of the calls.
        ("grpc.so_reuseport", int(shares_port)),
        # Clients may ping at any rate, so that they are not disconnected during a long call.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # Keepalive pings free the streams of a client whose host has vanished.
        ("grpc.keepalive_time_ms", 120_000),
        *ACK_TIMEOUTS,
        ("grpc.max_allowed_incoming_connections", _MAX_CONNECTIONS),
        # These limit the calls of one method that wait in gRPC for Python to accept them. A much
        # longer backlog would take too long to clear.
        ("grpc.server.max_pending_requests", 768),
        ("grpc.server.max_pending_requests_hard_limit", 1024),
    ]


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class EngineInfo(NamedTuple):
    """An `EngineInfo` has what a gRPC server must know of the engine, which a worker cannot ask."""

    max_message_bytes: int
    shards: int
    epoch: Callable[[], int]
    ready: Callable[[], bool]  # This returns whether the tables have been recovered.


class GrpcServer:
    """A `GrpcServer` is a grpc.aio server with call admission, error reporting and a drain."""

    def __init__(
        self,
        options: ServerOptions,
        access: Access,
        connections: Connections,
        counters: RequestCounters,
        engine: EngineInfo,
        shares_port: bool = False,
    ) -> None:
        silence_disconnect_errors()
        self._options, self._counters, self._engine = options, counters, engine
        self.connections = connections
        self.drain = Drain()
        self.errors = ErrorReporter(counters)
        self.aio: Any = grpc.aio.server(options=grpc_options(engine.max_message_bytes, shares_port))
        self._guard = CallGuard(access, connections, self.errors, engine.ready, self.instance)

    def instance(self) -> str:
        """Return the name by which clients tell this server from another at the same address.

        Read-only copies of one directory share a name, since any of them may answer a call.
        """
        read_only = self._options.listener.access.read_only
        return str(self._engine.epoch()) if read_only else self._options.run_name

    def headers(self) -> tuple[tuple[str, str], ...]:
        """Return the headers that start the replies of Stream and of Load."""
        return (
            (LIMIT_HEADER, str(self._engine.max_message_bytes)),
            (EPOCH_HEADER, str(self._engine.epoch())),
            (SHARDS_HEADER, str(self._engine.shards)),
            (FEATURES_HEADER, "1"),
        )

    async def start(self, routes: Mapping[str, Route]) -> None:
        """Start to accept calls. `aio` must already have a port."""
        handlers = {path: self._guard.handler(route) for path, route in routes.items()}
        self._acceptors = CallAcceptors(self.aio, handlers)
        await self.aio.start()
        self._acceptors.start()

    @contextlib.contextmanager
    def track(self, rpc: Rpc) -> Iterator[None]:
        """Time a request and make a drain wait for it. The data path is timed elsewhere."""
        began = time.perf_counter()
        try:
            with self.drain:
                yield
        except (asyncio.CancelledError, grpc.aio.InternalError):  # The caller has gone.
            self._counters.count_cancelled()
            raise
        finally:
            self._counters.observe[rpc.label](time.perf_counter() - began)

    async def stop(self, seconds: float, lanes: Awaitable[int] | None = None) -> None:
        """Stop the server, after giving the running requests up to `seconds` to finish.

        `lanes` is the drain of the lanes. Until it ends, gRPC tells callers why they are rejected.
        """
        unfinished = await self.drain.run(self.connections.calls, seconds)
        if lanes is not None:
            unfinished += await lanes
        if unfinished:
            _log.warning("cutting off %d unfinished requests", unfinished)
        else:
            await flush(self.connections.calls, FLUSH_SECONDS)
        self._acceptors.stop()
        await self.aio.stop(0 if unfinished else FLUSH_SECONDS)
