"""This module starts the server, and runs it until it is told to stop or its device fails."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from hotrows_server._grpc import health, routes
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.connections import Connections, ForwardedConnections
from hotrows_server._grpc.dispatcher import Dispatcher
from hotrows_server._grpc.handlers.data import DataHandlers
from hotrows_server._grpc.handlers.load import LoadHandlers
from hotrows_server._grpc.handlers.tables import TableHandlers
from hotrows_server._grpc.lanes import LaneListener, LaneOffers
from hotrows_server._grpc.listener import ListenerConfig
from hotrows_server._grpc.options import ServerOptions
from hotrows_server._grpc.overload.slow_clients import QueueInfo, SlowClientMonitor
from hotrows_server._grpc.server import FLUSH_SECONDS, EngineInfo, GrpcServer, stop_on_signals
from hotrows_server._metrics import Metrics, serve_http
from hotrows_server._metrics.slow_requests import SlowRequestReporter
from hotrows_server._native import Scheduler
from hotrows_server._service.dense_tasks import DenseWorker
from hotrows_server._store import Store
from hotrows_server._workers.supervisor import WorkerSupervisor

_log = logging.getLogger("hotrows")


def _serve_metrics(metrics: Metrics, healthy: Callable[[], bool], address: Address) -> None:
    try:
        port = serve_http(address.host, address.port, metrics.text, healthy)
    except (OSError, UnicodeError) as error:
        raise address.listen_error("--metrics", error) from None
    _log.info("metrics at http://%s/metrics", address._replace(port=port))


def _open_lanes(lanes: LaneListener, listener: ListenerConfig) -> LaneOffers | str:
    if isinstance(offers := lanes.open_to_clients(listener), str):
        _log.log(
            logging.INFO if listener.lane_port is None else logging.WARNING, "no lanes: %s", offers
        )
    else:
        _log.info("lanes at %s", listener.address._replace(port=offers.for_readers.port))
    return offers


def _describe_storage(store: Store) -> str:
    if store.maintenance is None:
        return "tables are in memory, and are lost when the server stops"
    storage = store.maintenance.storage
    return f"tables are kept in {storage.directory}, with --durability {storage.durability}"


def _queue_info(store: Store) -> QueueInfo:
    return QueueInfo(store.engine.queue_limit, lambda: store.engine.queue_load, store.text_bytes)


class _Owner:
    """An `_Owner` runs the owner process, which holds the device and the Store.

    If there are workers, they take the clients' gRPC calls, and the owner takes only theirs.
    """

    def __init__(self, store: Store, options: ServerOptions) -> None:
        engine = store.engine
        self._store, self._options = store, options
        self._stop = stop_on_signals()
        self._health = health.HealthService(engine)
        self._metrics = metrics = Metrics(store)
        self._scheduler = scheduler = Scheduler(engine, options.slow_request_seconds)
        self._slow_requests = SlowRequestReporter(scheduler)
        metrics.registry.register(self._slow_requests)
        self._dispatcher = Dispatcher(engine, scheduler, metrics)
        self._lanes = LaneListener(scheduler, options.send_seconds)
        metrics.requests.lanes = self._lanes.native
        supervisor = WorkerSupervisor(engine, options, metrics) if options.workers > 1 else None
        self._supervisor = supervisor
        streams = options.max_streams * options.workers
        access, connections = options.listener.access, Connections(streams, metrics.set_streams)
        if supervisor:
            access, connections = supervisor.access, ForwardedConnections(streams)
        info = EngineInfo(
            engine.max_message_bytes, engine.shard[1], lambda: engine.epoch, lambda: store.ready
        )
        self._server = GrpcServer(options, access, connections, metrics, info)
        metrics.gauge("hotrows_healthy", "1 while the server is able to serve.", self._healthy)
        metrics.gauge("hotrows_streams_limit", "Limit on open gRPC calls.", lambda: streams)
        metrics.gauge(
            "hotrows_workers",
            "Processes that take gRPC calls.",
            lambda: supervisor.up if supervisor else 1,
        )
        metrics.gauge(
            "hotrows_compute_requests",
            "Dense ops and model runs waiting or running.",
            lambda: scheduler.dense_tasks,
        )

    @contextlib.contextmanager
    def running_threads(self) -> Iterator[None]:
        """Run the thread for dense work. At the end, close the lanes before it, as they use it."""
        models = self._metrics.models
        dense = DenseWorker(self._store, self._scheduler, models.observe_op, models.observe_model)
        with contextlib.closing(dense), contextlib.closing(self._lanes.native):
            yield
        self._slow_requests.flush()  # These are the requests that ended during the drain.

    def _healthy(self) -> bool:
        return self._health.serving() and (self._supervisor is None or self._supervisor.up > 0)

    async def start(self) -> Address:
        options, server, supervisor = self._options, self._server, self._supervisor
        store, metrics = self._store, self._metrics
        address = (supervisor or options.listener).bind(server.aio)
        if options.metrics is not None:
            _serve_metrics(metrics, self._healthy, options.metrics)
        # The lane port is opened last. If it is "any free port", it could otherwise take the port
        # that was requested for gRPC or the metrics.
        offers = _open_lanes(self._lanes, options.listener)
        handlers = {
            **DataHandlers(self._dispatcher.run, server, offers).handlers(),
            **LoadHandlers(store, server).handlers(),
            **TableHandlers(store, server, metrics).handlers(),
        }
        await server.start(routes.all_routes(handlers, self._health.routes()))
        if store.ready:
            self._mark_ready()
        if supervisor:
            try:
                await supervisor.start(self._lanes, offers)
            except BaseException:
                await self._drain_calls(0)
                raise
        if (shard := store.catalog.manifest.shard) is not None:
            named = f"cluster '{shard.cluster}'" if shard.cluster else "a cluster with no name yet"
            _log.info("this is %s of %s", shard, named)
        _log.info("listening on %s; %s; %s", address, options.listener, _describe_storage(store))
        return address

    def _mark_ready(self) -> None:
        if self._supervisor:
            self._supervisor.mark_ready()
        self._health.start()

    async def recover(self) -> None:
        """Recover the tables from disk, and then start to accept requests."""
        try:
            await asyncio.to_thread(self._store.open)
        except Exception:
            # An error during a stop only means that recovery was cut short.
            if not self._stop.is_set():
                self._stop.set()
                raise
        else:
            self._mark_ready()
            _log.info("ready")

    async def run(self, port: int) -> None:
        """Run the background tasks until the server is told to stop."""
        queue, seconds = _queue_info(self._store), self._options.send_seconds
        monitor = SlowClientMonitor(self._server.connections, queue, self._metrics, port, seconds)
        failure = asyncio.create_task(self._health.wait_for_failure())
        background = [
            monitor.run(),
            self._lanes.log_events(self._server.errors),
            self._slow_requests.run(),
            self._stop.wait(),
        ]
        if self._supervisor:
            background.append(self._supervisor.run())
        tasks = [failure, *map(asyncio.create_task, background)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if failure in done:
            await self._exit_after_failure(failure.result())
        for task in tasks:
            task.result() if task in done else task.cancel()

    async def _exit_after_failure(self, cause: str) -> NoReturn:
        self._health.stop()
        device = self._store.engine.device
        _log.critical("%s has failed (%s); exiting, to be restarted", device, cause)
        # During this pause, health checks report the failure and requests fail with its cause.
        await asyncio.sleep(FLUSH_SECONDS)
        logging.shutdown()
        # Freeing a failed device's memory, or joining a thread that waits for it, can hang.
        os._exit(1)

    async def drain(self) -> None:
        seconds = self._options.drain_seconds
        _log.info("draining, for up to %g seconds", seconds)
        self._health.stop()
        if not self._store.ready:
            self._store.catalog.stopping.set()
        await self._drain_calls(seconds)
        self._store.engine.stop_growing()
        await self._dispatcher.close()

    async def _drain_calls(self, seconds: float) -> None:
        until, lanes = time.monotonic() + seconds, asyncio.create_task(self._lanes.drain(seconds))
        if self._supervisor:
            await self._supervisor.stop(seconds)
        await self._server.stop(max(0.0, until - time.monotonic()), lanes)


async def serve(store: Store, options: ServerOptions) -> None:
    """Serve until SIGTERM or SIGINT. End the process if the device fails."""
    owner = _Owner(store, options)
    with owner.running_threads():
        address = await owner.start()
        recovering = asyncio.create_task(owner.recover())
        await owner.run(address.port)
        await owner.drain()
    try:
        await recovering
    finally:
        await asyncio.to_thread(store.close)
    _log.info("stopped")
