"""The SDK for asyncio. Ops, settings and errors are those of `hotrows`."""

from hotrows._client import Client
from hotrows._loading.draft import Draft
from hotrows._model import Model
from hotrows._table import Table
from hotrows._tls import TLS
from hotrows._transport.endpoint import checked_endpoint
from hotrows._transport.remote import Remote

__all__ = ["Client", "Draft", "Model", "Table", "connect"]


def connect(
    address: str = "localhost:50051",
    *,
    token: str | None = None,
    tls: TLS | bool | None = None,
    timeout: float | None = 10.0,
    lanes: bool = True,
) -> Client:
    """Return a client for the server at `address`. It connects when first used.

    `token` is by default HOTROWS_TOKEN, or what the file HOTROWS_TOKEN_FILE holds. `tls` is True
    to trust the public authorities, or a `TLS`. `timeout` is the seconds that a call may take
    unless it says otherwise; None is no limit. With `lanes=False`, reads too go by gRPC.
    """
    return Client(Remote(checked_endpoint(address, token, tls, lanes), blocking=False), timeout)
