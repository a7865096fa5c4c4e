"""hotrows serve"""

import logging
from typing import Annotated

import typer

from hotrows_server._cli.common import DEFAULT_ADDRESS
from hotrows_server._engine import MAX_MESSAGE_MIB, MAX_QUEUE, WRITE_ID_SECONDS, open_engine
from hotrows_server._rpc.addresses import Address
from hotrows_server._rpc.tuning import tune_process
from hotrows_server._store import Store


def serve(
    listen: Annotated[
        str,
        typer.Option(
            envvar="HOTROWS_LISTEN", metavar="HOST:PORT", help="For gRPC. Port 0 is any free one."
        ),
    ] = DEFAULT_ADDRESS,
    metrics: Annotated[
        str,
        typer.Option(envvar="HOTROWS_METRICS", metavar="HOST:PORT|off", help="For Prometheus."),
    ] = "127.0.0.1:9464",
    device: Annotated[
        str,
        typer.Option(
            envvar="HOTROWS_DEVICE", metavar="auto|cuda|cuda:N|cpu", help="Where tables live."
        ),
    ] = "auto",
    in_memory: Annotated[
        bool,
        typer.Option(
            "--in-memory",
            envvar="HOTROWS_IN_MEMORY",
            help="Keep nothing on disk. This release never does; the flag pins that.",
        ),
    ] = False,
    max_message_mib: Annotated[
        int,
        typer.Option(
            envvar="HOTROWS_MAX_MESSAGE_MIB", min=1, max=2000, help="The largest request or reply."
        ),
    ] = MAX_MESSAGE_MIB,
    max_queue: Annotated[
        int,
        typer.Option(
            envvar="HOTROWS_MAX_QUEUE",
            min=1,
            max=1_000_000,
            help="Requests queued or running, past which callers get Overloaded.",
        ),
    ] = MAX_QUEUE,
    write_id_seconds: Annotated[
        float,
        typer.Option(
            envvar="HOTROWS_WRITE_ID_SECONDS",
            min=0,
            max=86_400,
            help="How long the id of a write is remembered, so that a retry applies once.",
        ),
    ] = WRITE_ID_SECONDS,
    drain_seconds: Annotated[
        float,
        typer.Option(
            envvar="HOTROWS_DRAIN_SECONDS",
            min=0,
            max=86_400,
            help="How long requests may take to finish after SIGTERM.",
        ),
    ] = 10.0,
) -> None:
    """Serve tables over gRPC, until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hotrows").setLevel(logging.INFO)
    address = Address.parse("--listen", listen)
    metrics_address = None if metrics == "off" else Address.parse("--metrics", metrics)
    address.require_free("--listen")  # Before the GPU, which is slow to open.
    tune_process()

    # Imported here, so that the other commands start sooner.
    import uvloop

    from hotrows_server._rpc import server

    store = Store(open_engine(device, max_message_mib, max_queue, write_id_seconds))
    uvloop.run(server.serve(store, server.Options(address, metrics_address, drain_seconds)))
