"""This module has the settings that adapt a connection to its owner."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple


class ConnectionPolicy(NamedTuple):
    """A `ConnectionPolicy` adapts a `Connection` to the kind of server that its owner expects."""

    # Receives the headers of each new stream, and raises if that server must not be used.
    accept: Callable[[dict[str, Any]], None] | None = None
    # Runs before each retry, with the connection's name and the deadline. It may raise.
    before_retry: Callable[[str, float], Awaitable[None]] | None = None
    # Returns a reason to report in place of the last failure, when a call gives up.
    why_unavailable: Callable[[], str | None] = lambda: None
    # Learns that a call got no answer, and when that call began.
    on_unanswered: Callable[[float], None] | None = None
    # Limits the time to open one stream, after which the attempt fails and is retried.
    open_seconds: float | None = None
    retries: bool = True
    name_prefix: str = ""  # Error messages put this before the server's address.
