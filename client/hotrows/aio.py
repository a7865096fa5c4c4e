"""This module is the SDK for asyncio. It uses the ops, settings and errors of `hotrows`."""

from collections.abc import Sequence

from hotrows._client import Client
from hotrows._draft import Draft
from hotrows._model import Model
from hotrows._shards.connecting import transport_to
from hotrows._table import Table
from hotrows._tls import TLS

__all__ = ["Client", "Draft", "Model", "Table", "connect"]


def connect(
    address: str | Sequence[str] = "localhost:50051",
    *,
    token: str | None = None,
    tls: TLS | bool | None = None,
    timeout: float | None = 10.0,
    lanes: bool = True,
) -> Client:
    """Return a client for the server at `address`. It connects when first used.

    For shards, give all their addresses, in any order, or one name that resolves to all of them.

    `token` is by default HOTROWS_TOKEN, or what the file HOTROWS_TOKEN_FILE holds. `tls` is True
    to trust the public authorities, or a `TLS`. `timeout` is the seconds that a call may take
    unless it says otherwise; None is no limit. With `lanes=False`, every call goes by gRPC.
    """
    return Client(transport_to(address, token, tls, lanes, blocking=False), timeout)
