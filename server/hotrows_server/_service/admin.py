"""This module maps each administrative RPC to the method of the Store that implements it.

It also parses their requests, and the other small messages that the engine does not parse.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from hotrows import InvalidRequest
from hotrows._wire import rpcs
from hotrows_server._store import Store
from hotrows_server._store.cancellation import Cancellation

_MAX_PARSED_BYTES = 4 << 20  # This is small because most messages are parsed on the event loop.


class AdminMethod(NamedTuple):
    """An `AdminMethod` says how to run one administrative RPC."""

    rpc: rpcs.Rpc
    run: Callable[..., Any]
    # Methods with the same queue run on one thread, since they would wait for each other's lock.
    queue: str | None = None
    cancellable: bool = False  # Whether `run` takes a `Cancellation` after the request.

    def call(self, store: Store, request: Any, cancellation: Cancellation) -> Any:
        if self.cancellable:
            return self.run(store, request, cancellation)
        return self.run(store, request)


ADMIN_METHODS = {
    method.rpc.name: method
    for method in (
        AdminMethod(rpcs.CREATE_TABLE, Store.create_table, "tables", cancellable=True),
        AdminMethod(rpcs.DROP_TABLE, Store.drop_table, "tables"),
        AdminMethod(rpcs.DROP_MODEL, Store.drop_model, "tables"),
        AdminMethod(rpcs.ROLLBACK, Store.rollback, "tables", cancellable=True),
        AdminMethod(rpcs.SNAPSHOT, Store.snapshot, "snapshot", cancellable=True),
        AdminMethod(rpcs.GET_TABLE, Store.get_table),
        AdminMethod(rpcs.GET_MODEL, Store.get_model),
        AdminMethod(rpcs.GET_STATUS, Store.get_status),
        AdminMethod(rpcs.LIST_RELEASES, Store.list_releases),
        AdminMethod(rpcs.GET_SHARD, Store.get_shard),
        AdminMethod(rpcs.NAME_CLUSTER, Store.name_cluster, "tables"),
        AdminMethod(rpcs.FINISH_SWITCHES, Store.finish_switches, "tables"),
        AdminMethod(rpcs.DROP_SWITCHES, Store.drop_switches, "tables"),
    )
}


def parse(message_type: Any, message: bytes | None) -> Any:
    """Parse a message from a client, or raise `InvalidRequest`."""
    if message is None:
        raise InvalidRequest(f"the call ended without a {message_type.__name__}")
    if len(message) > _MAX_PARSED_BYTES:
        raise InvalidRequest(f"the {message_type.__name__} is over the limit of 4 MiB")
    try:
        return message_type.FromString(message)
    except DecodeError:
        raise InvalidRequest(f"malformed message: it is not a {message_type.__name__}") from None
