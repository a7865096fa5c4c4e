"""The server's life: listen, serve, and drain when told to stop."""

import asyncio
import logging
import signal
from dataclasses import dataclass
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hotrows._transport.channel import FRAMING_BYTES
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._metrics import Metrics
from hotrows_server._rpc.addresses import Address
from hotrows_server._rpc.dispatcher import Dispatcher
from hotrows_server._rpc.drain import Drain
from hotrows_server._rpc.failures import Failures
from hotrows_server._rpc.rows import RowHandlers
from hotrows_server._rpc.tables import TableHandlers
from hotrows_server._store import Store

_log = logging.getLogger("hotrows")

_SERVICE = pb.DESCRIPTOR.services_by_name["Hotrows"].full_name
# For the last replies to leave. A health watch never ends by itself, and takes all of it.
_FLUSH_SECONDS = 2.0


@dataclass(frozen=True)
class Options:
    listen: Address
    metrics: Address | None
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
    ]


def _serve_metrics(metrics: Metrics, address: Address) -> Address:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        server, _ = prometheus_client.start_http_server(
            address.port, address.host, metrics.registry
        )
    except OSError as error:
        raise address.refusal("--metrics", error) from None
    return address._replace(port=server.server_port)


def _listen(server: Any, address: Address) -> Address:
    try:
        return address._replace(port=server.add_insecure_port(str(address)))
    except RuntimeError as error:
        address.require_free("--listen")
        raise address.refusal("--listen", error) from None


async def serve(store: Store, options: Options) -> None:
    """Serve until SIGTERM or SIGINT."""
    metrics, drain = Metrics(store), Drain()
    failures, dispatcher = Failures(metrics), Dispatcher(store, metrics)
    handlers = {
        **RowHandlers(dispatcher, drain, failures, store.engine).handlers(),
        **TableHandlers(store, drain, failures, metrics).handlers(),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)],
        options=grpc_options(store.engine.max_message_bytes),
    )
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    address = _listen(server, options.listen)
    if options.metrics is not None:
        _log.info("metrics at http://%s/metrics", _serve_metrics(metrics, options.metrics))
    await server.start()
    if not address.is_loopback:
        _log.warning("anyone who can reach %s can read, change and drop every table", address)
    _log.info("listening on %s; tables are in memory, and are lost when the server stops", address)

    await stop.wait()
    _log.info("draining, for up to %g seconds", options.drain_seconds)
    await checks.enter_graceful_shutdown()
    if unfinished := await drain.run(options.drain_seconds):
        _log.warning("cutting off %d unfinished requests", unfinished)
    await server.stop(0 if unfinished else _FLUSH_SECONDS)
    dispatcher.close()
    _log.info("stopped")
