"""This module finds the client of a table handle. No other torch module uses a handle's fields."""

from collections.abc import Sequence

from hotrows import Client, InvalidRequest, Table, aio
from hotrows._common.formatting import brief
from hotrows._shards.cluster import Cluster
from hotrows._shards.connecting import OneAddress
from hotrows._transport.remote import Remote


def check_handle(table: object) -> None:
    if isinstance(table, aio.Table):
        raise InvalidRequest(
            f"table {table.name!r} belongs to an asyncio client, and a layer cannot await; "
            "get it from hotrows.connect"
        )
    if not isinstance(table, Table):
        raise InvalidRequest(
            f"a layer takes a table, from db.create_table or db.table, not {brief(table)}"
        )


def is_remote(table: Table) -> bool:
    return isinstance(table._body._client._transport, OneAddress | Cluster | Remote)


def _server(table: Table) -> object:
    # A copied or unpickled handle has a client of its own, so addresses are compared.
    transport = table._body._client._transport
    return str(transport) if is_remote(table) else transport


def client_of(tables: Sequence[Table], advice: str) -> Client:
    """Return a client that reaches all these tables, or raise InvalidRequest with `advice`."""
    first = tables[0]
    server = _server(first)
    for table in tables[1:]:
        if _server(table) != server:
            raise InvalidRequest(f"{first!r} and {table!r} are on different servers; {advice}")
    client = object.__new__(Client)
    client._body = first._body._client
    return client
