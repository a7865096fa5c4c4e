"""This module derives the blocking client from the asyncio client.

With a transport that blocks, the asyncio client's coroutines never suspend. They can therefore run
to completion on the caller's thread, without an event loop.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from hotrows import _client, _draft, _model, _table
from hotrows._common import scalars
from hotrows._common.errors import InvalidRequest
from hotrows._common.missing_values import KEYS, complete
from hotrows._common.results import Version
from hotrows._shards.connecting import transport_to
from hotrows._tls import TLS
from hotrows._transport import Transport

_P = ParamSpec("_P")
_R = TypeVar("_R")
_H = TypeVar("_H")
_Body = TypeVar("_Body")


def _blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]],
) -> Callable[Concatenate[Any, _P], _R]:
    """Turn a coroutine method of the asyncio class into a blocking method of its wrapper."""

    @functools.wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            method(self._body, *args, **kwargs).send(None)
        except StopIteration as finished:
            result: _R = finished.value
            return result
        raise RuntimeError("a blocking transport suspended")

    return call


def _blocking_handle(
    handle: Callable[[_R], _H], method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]
) -> Callable[Concatenate[Any, _P], _H]:
    """Do the same as `_blocking`, and wrap the asyncio handle that the method returns."""
    blocking = _blocking(method)

    @functools.wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _H:
        return handle(blocking(self, *args, **kwargs))

    call.__signature__ = inspect.signature(method).replace(return_annotation=handle)  # type: ignore[attr-defined]
    return call


class _Wrapper(Generic[_Body]):
    """A `_Wrapper` is the base of each blocking class. Its `_body` is the asyncio object."""

    def __init__(self, body: _Body) -> None:
        self._body = body

    def __repr__(self) -> str:
        return repr(self._body)


class Table(_Wrapper[_table.Table]):
    """A `Table` is a handle to the table that currently has a given name. It can be pickled."""

    __iter__ = __reversed__ = None

    @property
    def name(self) -> str:
        return self._body.name

    lookup = _blocking(_table.Table.lookup)
    pool = _blocking(_table.Table.pool)
    search = _blocking(_table.Table.search)
    put = _blocking(_table.Table.put)
    update = _blocking(_table.Table.update)
    delete = _blocking(_table.Table.delete)
    info = _blocking(_table.Table.info)
    to_numpy = _blocking(_table.Table.to_numpy)
    export = _blocking(_table.Table.export)
    __getitem__ = _blocking(_table.Table.__getitem__)

    def __len__(self) -> int:
        return self.info().size

    def __contains__(self, key: int | str) -> bool:
        if not isinstance(key, str):
            try:
                key = scalars.integer("a key", complete("a key", key, KEYS), -(2**63), 2**64 - 1)
            except InvalidRequest as error:
                raise error._with(table=self.name, op=0) from None
        return bool(self.lookup(key, missing="skip").found)

    def __bool__(self) -> bool:
        return True  # Otherwise `if table:` would ask the server for the table's length.


class Model(_Wrapper[_model.Model]):
    """A `Model` is a handle to the model that currently has a given name. It can be pickled."""

    @property
    def name(self) -> str:
        return self._body.name

    run = _blocking(_model.Model.run)
    info = _blocking(_model.Model.info)


class Draft(_Wrapper[_draft.Draft]):
    """A `Draft` collects tables and models, and switches them in together.

    The switch happens when the `with` block ends, unless the block raises.
    """

    @property
    def version(self) -> Version | None:
        """The version at which the draft was switched in, or None before that."""
        return self._body.version

    load = _blocking(_draft.Draft.load)
    load_model = _blocking(_draft.Draft.load_model)
    _open = _blocking(_draft.Draft.__aenter__)
    __exit__ = _blocking(_draft.Draft.__aexit__)

    def __enter__(self) -> Self:
        self._open()
        return self


class Client(_Wrapper[_client.Client]):
    """A `Client` is a connection to a server or a cluster, as `connect` returns it.

    Threads may share it, and it reconnects when a server restarts.

    Every `timeout` is in seconds, and covers the whole call, including retries. None means the
    client's own timeout.
    """

    def __init__(self, transport: Transport, timeout: float | None) -> None:
        super().__init__(_client.Client(transport, timeout))

    @property
    def transport(self) -> str:
        """How data travels now: "lane", "grpc: " and why, or "in-process"."""
        return self._body.transport

    read = _blocking(_client.Client.read)
    write = _blocking(_client.Client.write)
    compute = _blocking(_client.Client.compute)
    create_table = _blocking_handle(Table, _client.Client.create_table)
    table = _blocking_handle(Table, _client.Client.table)
    tables = _blocking(_client.Client.tables)
    drop_table = _blocking(_client.Client.drop_table)
    load = _blocking_handle(Table, _client.Client.load)
    load_model = _blocking_handle(Model, _client.Client.load_model)
    model = _blocking_handle(Model, _client.Client.model)
    models = _blocking(_client.Client.models)
    drop_model = _blocking(_client.Client.drop_model)
    releases = _blocking(_client.Client.releases)
    rollback = _blocking(_client.Client.rollback)
    snapshot = _blocking(_client.Client.snapshot)
    wait_ready = _blocking(_client.Client.wait_ready)
    close = _blocking(_client.Client.close)
    _reach = _blocking(_client.Client._reach)
    _status = _blocking(_client.Client._status)
    _shard_statuses = _blocking(_client.Client._shard_statuses)
    _wait_for_lane = _blocking(_client.Client._wait_for_lane)
    _metrics = _blocking(_client.Client._metrics)
    _load = _blocking(_client.Client._load)

    def publish(self, name: str, *, timeout: float | None = None) -> Draft:
        """Return a draft for a `with` block. Its tables and models switch in at one version.

        The client's own timeout covers only reaching the server.
        """
        return Draft(self._body.publish(name, timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
    return Client(transport_to(address, token, tls, lanes, blocking=True), timeout)
