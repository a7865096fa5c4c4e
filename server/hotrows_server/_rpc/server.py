"""The server's life: listen, serve, and stop when told to or when its device fails."""

import asyncio
import logging
import os
import signal
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc

from hotrows._transport.channel import FRAMING_BYTES
from hotrows_server._metrics import Metrics, serve_http
from hotrows_server._rpc import health, routes
from hotrows_server._rpc.acceptors import Acceptors
from hotrows_server._rpc.addresses import Address
from hotrows_server._rpc.compute import ComputeHandlers
from hotrows_server._rpc.connections import Connections
from hotrows_server._rpc.dispatcher import Dispatcher
from hotrows_server._rpc.drain import Drain, flush
from hotrows_server._rpc.failures import Failures, hush_gone_callers
from hotrows_server._rpc.gate import Gate
from hotrows_server._rpc.listener import Listener
from hotrows_server._rpc.load import LoadHandlers
from hotrows_server._rpc.rows import RowHandlers
from hotrows_server._rpc.tables import TableHandlers
from hotrows_server._rpc.warden import Warden
from hotrows_server._store import Store

_log = logging.getLogger("hotrows")

# For the last replies to leave.
_FLUSH_SECONDS = 2.0
_MOST_CONNECTIONS = 16_384


@dataclass(frozen=True)
class Options:
    listener: Listener
    metrics: Address | None
    max_streams: int
    send_seconds: float
    drain_seconds: float


def grpc_options(max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes + FRAMING_BYTES),
        ("grpc.max_send_message_length", -1),
        # Or a second server would share the port, and get half the calls, without a word.
        ("grpc.so_reuseport", 0),
        # Clients may ping as they like, rather than be cut off in the middle of a long call.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # Frees the streams of a client whose host has vanished.
        ("grpc.keepalive_time_ms", 120_000),
        ("grpc.max_allowed_incoming_connections", _MOST_CONNECTIONS),
        # Calls of a method that Python has yet to see. Many more would take long to work off.
        ("grpc.server.max_pending_requests", 768),
        ("grpc.server.max_pending_requests_hard_limit", 1024),
    ]


def _serve_metrics(metrics: Metrics, checks: health.Health, address: Address) -> None:
    try:
        port = serve_http(address.host, address.port, metrics.registry, checks.serving)
    except (OSError, UnicodeError) as error:
        raise address.refusal("--metrics", error) from None
    _log.info("metrics at http://%s/metrics", address._replace(port=port))


def _keeping(store: Store) -> str:
    if store.keeper is None:
        return "tables are in memory, and are lost when the server stops"
    storage = store.keeper.storage
    return f"tables are kept in {storage.directory}, with --durability {storage.durability}"


async def _recover(store: Store, gate: Gate, checks: health.Health, stop: asyncio.Event) -> None:
    try:
        await asyncio.to_thread(store.open)
    except Exception:
        if not stop.is_set():  # Otherwise that is what cut it short.
            stop.set()
            raise
    else:
        gate.recovering = False
        checks.start()
        _log.info("ready")


async def _die(checks: health.Health, device: str, cause: str) -> NoReturn:
    checks.stop()
    _log.critical("%s has failed (%s); exiting, to be restarted", device, cause)
    # Meanwhile health checks get their answer, and requests get the cause.
    await asyncio.sleep(_FLUSH_SECONDS)
    logging.shutdown()
    # Freeing a failed device's memory, or joining a thread that waits for it, can hang.
    os._exit(1)


async def serve(store: Store, options: Options) -> None:
    """Serve until SIGTERM or SIGINT. End the process if the device fails."""
    engine = store.engine
    hush_gone_callers()
    checks = health.Health(engine, routes.SERVICE.full_name)
    connections, drain = Connections(options.max_streams), Drain()
    metrics = Metrics(store)
    metrics.gauge("hotrows_healthy", "1 once recovered, while the device works.", checks.serving)
    metrics.gauge("hotrows_streams", "gRPC calls open.", lambda: len(connections.calls))
    metrics.gauge("hotrows_streams_limit", "The most gRPC calls.", lambda: options.max_streams)
    failures, dispatcher = Failures(metrics), Dispatcher(store, metrics)
    handlers = {
        **RowHandlers(dispatcher, drain, failures, engine).handlers(),
        **ComputeHandlers(store, drain, metrics).handlers(),
        **LoadHandlers(store, drain, failures, metrics).handlers(),
        **TableHandlers(store, drain, metrics).handlers(),
    }
    paths = {
        **routes.service_routes(handlers),
        **routes.reflection_routes([routes.SERVICE.full_name, health.SERVICE_NAME]),
        **checks.routes(),
    }
    gate = Gate(options.listener.access, connections, failures)
    server: Any = grpc.aio.server(options=grpc_options(engine.max_message_bytes))
    acceptors = Acceptors(server, {path: gate.handler(route) for path, route in paths.items()})

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    address = options.listener.bind(server)
    if options.metrics is not None:
        _serve_metrics(metrics, checks, options.metrics)
    gate.recovering = not store.ready
    await server.start()
    acceptors.start()
    if store.ready:
        checks.start()
    _log.info("listening on %s; %s; %s", address, options.listener, _keeping(store))
    opening = asyncio.create_task(_recover(store, gate, checks, stop))

    warden = Warden(connections, store, metrics, address.port, options.send_seconds)
    failure = asyncio.create_task(checks.wait_for_failure())
    tasks = [failure, asyncio.create_task(warden.run()), asyncio.create_task(stop.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if failure in done:
        await _die(checks, engine.device, failure.result())
    for task in tasks:
        task.result() if task in done else task.cancel()

    _log.info("draining, for up to %g seconds", options.drain_seconds)
    checks.stop()
    if not store.ready:
        store.catalog.stopping.set()
    if unfinished := await drain.run(connections.calls, options.drain_seconds):
        _log.warning("cutting off %d unfinished requests", unfinished)
    else:
        await flush(connections.calls, _FLUSH_SECONDS)
    acceptors.stop()
    await server.stop(0 if unfinished else _FLUSH_SECONDS)
    dispatcher.close()
    try:
        await opening
    finally:
        await asyncio.to_thread(store.close)
    _log.info("stopped")
