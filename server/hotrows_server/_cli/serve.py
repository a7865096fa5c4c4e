"""This module implements `hotrows serve`, which checks its options and starts the server."""

import contextlib
import math
import os
import re
import threading
from typing import Annotated, Any

import typer

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server._cli.common import DEFAULT_ADDRESS, option
from hotrows_server._engine.opening import MAX_MESSAGE_MIB, MAX_QUEUE, WRITE_ID_SECONDS, open_engine
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.listener import ListenerConfig, ServerTLS
from hotrows_server._grpc.options import MAX_WORKERS, ServerOptions
from hotrows_server._grpc.tuning import tune_process
from hotrows_server._logs import LogFormat, logging_as
from hotrows_server._store import Store
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.page_cache import reading_tables_ahead
from hotrows_server._store.maintenance import SNAPSHOT_LOG_MIB, StorageConfig
from hotrows_server._store.shard_identity import ShardIdentity
from hotrows_server._store.snapshots import Durability

_DEFAULT_DATA = "./hotrows-data"
_EXIT_SECONDS = 0.5


def _reject_nan(value: float) -> float:
    if math.isnan(value):  # NaN would pass the option's range check.
        raise typer.BadParameter("nan is not a number of seconds")
    return value


def _seconds_option(flag: str, help: str, min: int = 0) -> Any:
    return option(flag, help, min=min, max=86_400, callback=_reject_nan)


def _limit_time_to_exit() -> None:
    """End the process soon, once everything has been saved.

    Python waits for every thread at exit, and one may be in a step that cannot be cancelled, such
    as optimising a large model.
    """
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


def _lane_port(text: str) -> int | None:
    if text == "off":
        return None
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
        raise InvalidRequest(f"--lane-port must be a port, 0 for any, or off, not {brief(text)}")
    return int(text)


def serve(
    listen: Annotated[
        str, option("--listen", "For gRPC. Port 0 is any free one.", "HOST:PORT")
    ] = DEFAULT_ADDRESS,
    lane_port: Annotated[
        str,
        option(
            "--lane-port",
            "For the SDK's lanes, on the host of --listen. 0 is any free one.",
            "N|off",
        ),
    ] = "0",
    workers: Annotated[
        int, option("--workers", "Processes that take gRPC calls.", min=1, max=MAX_WORKERS)
    ] = 1,
    metrics: Annotated[
        str, option("--metrics", "For Prometheus.", "HOST:PORT|off")
    ] = "127.0.0.1:9464",
    device: Annotated[
        str, option("--device", "Where tables live.", "auto|cuda|cuda:N|cpu")
    ] = "auto",
    data: Annotated[
        str | None,
        option("--data", "Where tables are kept.", "DIRECTORY", show_default=_DEFAULT_DATA),
    ] = None,
    in_memory: Annotated[bool, option("--in-memory", "Keep nothing on disk.")] = False,
    shard: Annotated[
        str | None,
        option("--shard", "Hold part I, from 0, of tables that are split over N servers.", "I/N"),
    ] = None,
    cluster: Annotated[
        str | None,
        option(
            "--cluster",
            "What the shards have in common. Without it, their first client names them.",
            "NAME",
        ),
    ] = None,
    durability: Annotated[
        Durability | None,
        option(
            "--durability",
            "Sync the log before each write is acknowledged, every second, or keep no log.",
            show_default="sync",
        ),
    ] = None,
    snapshot_log_mib: Annotated[
        int,
        option(
            "--snapshot-log-mib",
            "Take a snapshot once the log outgrows this and the tables that it changed.",
            min=1,
            max=1 << 30,
        ),
    ] = SNAPSHOT_LOG_MIB,
    memory: Annotated[
        str | None,
        option(
            "--memory", "The most to take of the device's memory, like 8GiB, 500MB or 75%.", "SIZE"
        ),
    ] = None,
    read_only: Annotated[bool, option("--read-only", "Refuse every change, from anyone.")] = False,
    insecure: Annotated[
        bool, option("--insecure", "Listen beyond loopback even with no token.")
    ] = False,
    tls_cert: Annotated[
        str | None, option("--tls-cert", "The server's certificate chain, for TLS.", "FILE")
    ] = None,
    tls_key: Annotated[str | None, option("--tls-key", "That certificate's key.", "FILE")] = None,
    tls_client_ca: Annotated[
        str | None,
        option(
            "--tls-client-ca", "Admit only clients with a certificate that this signed.", "FILE"
        ),
    ] = None,
    log_format: Annotated[
        LogFormat, option("--log-format", "For standard error.")
    ] = LogFormat.PLAIN,
    max_message_mib: Annotated[
        int, option("--max-message-mib", "The largest request or reply.", min=1, max=2000)
    ] = MAX_MESSAGE_MIB,
    max_queue: Annotated[
        int,
        option(
            "--max-queue",
            "Requests not yet answered, past which callers get Overloaded.",
            min=1,
            max=1_000_000,
        ),
    ] = MAX_QUEUE,
    max_streams: Annotated[
        int,
        option("--max-streams", "gRPC calls open at once, in each worker.", min=4, max=1_000_000),
    ] = 4096,
    send_seconds: Annotated[
        float,
        _seconds_option(
            "--send-seconds",
            "How long a request or a reply may make no progress before its client is disconnected.",
            min=1,
        ),
    ] = 30.0,
    write_id_seconds: Annotated[
        float,
        _seconds_option(
            "--write-id-seconds",
            "How long the SDK's own write ids are remembered, so that a retry applies once.",
        ),
    ] = WRITE_ID_SECONDS,
    drain_seconds: Annotated[
        float,
        _seconds_option("--drain-seconds", "How long requests may take to finish after SIGTERM."),
    ] = 10.0,
    slow_request_seconds: Annotated[
        float,
        _seconds_option("--slow-request-seconds", "Log requests that take at least this long."),
    ] = 1.0,
) -> None:
    """Serve tables over gRPC, until SIGTERM or Ctrl-C.

    Tokens come from HOTROWS_TOKEN and HOTROWS_READ_TOKEN, or from files named by
    HOTROWS_TOKEN_FILE and HOTROWS_READ_TOKEN_FILE.
    """
    with logging_as(log_format):
        # Everything that can be rejected is checked before the GPU is opened, which is slow.
        listener = ListenerConfig(
            Address.parse("--listen", listen),
            ServerTLS.read(tls_cert, tls_key, tls_client_ca),
            Access.from_environment(read_only),
            _lane_port(lane_port),
        )
        metrics_address = None if metrics == "off" else Address.parse("--metrics", metrics)
        listener.check(insecure)
        storage, identity = None, ShardIdentity.parse(shard, cluster)
        if not in_memory:
            directory = Directory(_DEFAULT_DATA if data is None else data, read_only=read_only)
            storage = StorageConfig(
                directory, durability or Durability.SYNC, snapshot_log_mib << 20
            )
        elif data is not None or durability is not None:
            raise InvalidRequest(
                "--in-memory keeps nothing on disk, so it cannot go with --data or --durability"
            )
        tune_process()

        with reading_tables_ahead(storage.directory) if storage else contextlib.nullcontext():
            # Imported here, so that the other commands start sooner.
            import uvloop

            from hotrows_server._app import serve
            from hotrows_server._engine.memory_cap import MemoryCap

            cap = None if memory is None else MemoryCap(memory)
            store = Store(
                open_engine(device, max_message_mib, max_queue, write_id_seconds), storage, identity
            )
            # This loads the libraries' kernels, which the memory cap must count.
            store.compute_runner.report_libraries()
            if cap is not None:
                cap.apply(store.engine)
            options = ServerOptions(
                listener,
                metrics_address,
                workers,
                max_streams,
                send_seconds,
                drain_seconds,
                slow_request_seconds,
                log_format,
            )
            uvloop.run(serve.serve(store, options))
            _limit_time_to_exit()
