"""How a server was asked to serve."""

from dataclasses import dataclass

from hotrows_server._logs import LogFormat
from hotrows_server._rpc.addresses import Address
from hotrows_server._rpc.listener import Listener

MOST_WORKERS = 64


@dataclass(frozen=True)
class Options:
    listener: Listener
    metrics: Address | None
    workers: int
    max_streams: int  # Of each worker.
    send_seconds: float
    drain_seconds: float
    log_format: LogFormat
