"""The SDK for asyncio. Ops, settings and errors are those of `hotrows`."""

from hotrows._client import Client
from hotrows._table import Table
from hotrows._transport.remote import Remote

__all__ = ["Client", "Table", "connect"]


def connect(address: str = "localhost:50051", *, timeout: float | None = 10.0) -> Client:
    """Return a client for the server at `address`. It connects when first used.

    `timeout` is the seconds that a call may take unless it says otherwise; None is no limit.
    """
    return Client(Remote(address, blocking=False), timeout)
