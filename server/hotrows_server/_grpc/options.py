"""This module holds the options of `hotrows serve` that the owner and its workers need."""

import secrets
from dataclasses import dataclass, field

from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.listener import ListenerConfig
from hotrows_server._logs import LogFormat

MAX_WORKERS = 64


@dataclass(frozen=True)
class ServerOptions:
    """A `ServerOptions` holds the command-line options that the owner and its workers need."""

    listener: ListenerConfig
    metrics: Address | None
    workers: int
    max_streams: int  # This limit applies to each worker.
    send_seconds: float
    drain_seconds: float
    slow_request_seconds: float
    log_format: LogFormat
    run_name: str = field(default_factory=lambda: secrets.token_hex(8))
