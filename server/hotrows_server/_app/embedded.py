"""This module runs the engine in the caller's process, behind the SDK's `Transport` interface.

Arrays are passed by address rather than serialised. The work itself is done in `_service`.
"""

import contextlib
import os
import uuid
import weakref
from collections import deque
from typing import Any

import hotrows
from hotrows import Error, ReadResult, Unavailable
from hotrows._common import scalars
from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import LoadRows, ScanConsumer
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._transport import LoadCall, Transport
from hotrows._wire.error_codec import error_to_proto
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.opening import open_engine
from hotrows_server._service import bulk, compute, rows
from hotrows_server._service.admin import ADMIN_METHODS
from hotrows_server._service.retry import retry_if_stale, seconds_until
from hotrows_server._store import Store
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.page_cache import reading_tables_ahead
from hotrows_server._store.maintenance import StorageConfig
from hotrows_server._store.snapshots import Durability

_open_transports = weakref.WeakValueDictionary[str, "EmbeddedTransport"]()


def _reopen(token: str) -> "EmbeddedTransport":
    """Return the transport that a pickled handle refers to, if it is open in this process."""
    if (transport := _open_transports.get(token)) is None:
        raise Unavailable(
            "this table belongs to an engine that is closed or inside another process; to share "
            "tables between processes, run `hotrows serve` and use hotrows.connect"
        )
    return transport


def _close(store: Store, pid: int) -> None:
    """Close the store, except in a forked child, whose parent still owns it."""
    if os.getpid() == pid:
        store.close()


class _EmbeddedLoad(LoadCall):
    """An `_EmbeddedLoad` applies each step of a load at once, and queues its reply."""

    def __init__(self, transport: "EmbeddedTransport") -> None:
        self._transport, self._draft = transport, transport.store.draft()
        self.max_message_bytes = transport.store.engine.max_message_bytes
        self._replies: deque[pb.LoadReply] = deque()

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None:
        _ = self._transport.store  # This raises if the client has been closed.
        self._draft.cancellation.deadline = deadline
        try:
            reply = bulk.run_load_step(self._draft, step)
        except Error as error:
            reply = pb.LoadReply(error=error_to_proto(error))
        self._replies.append(reply)

    async def receive(self, deadline: float) -> pb.LoadReply:
        return self._replies.popleft()

    def close(self) -> None:
        self._draft.close()


class EmbeddedTransport(Transport):
    """An `EmbeddedTransport` connects a client to a Store in the same process.

    Its methods are coroutines to fit the interface, but they block and never suspend.
    """

    def __init__(self, store: Store) -> None:
        self._open_store: Store | None = store
        self._pid = os.getpid()
        self._device = store.engine.device
        self._gpu = store.compute_runner.gpu
        self._token = uuid.uuid4().hex
        _open_transports[self._token] = self
        self._close = weakref.finalize(self, _close, store, self._pid)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._token,)

    def __str__(self) -> str:
        return f"{self._device} in this process"

    @property
    def store(self) -> Store:
        if (store := self._open_store) is None:
            raise Unavailable("this client is closed")
        if os.getpid() != self._pid:
            raise Unavailable(
                "an engine opened in one process does not survive a fork; run `hotrows serve` and "
                "use hotrows.connect, or open one in each worker started with 'spawn'"
            )
        return store

    def to_array(self, value: Any) -> Array:
        return to_host(value) if self._gpu is None else gpu_arrays.to_array(value, self._gpu)

    def describe(self) -> str:
        return "in-process"

    async def wait_for_lane(self, deadline: float) -> None:
        pass

    async def reach(self, deadline: float) -> None:
        await self.read([], deadline)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        return retry_if_stale(rows.read, self.store.engine, self._gpu, plans, deadline)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> int:
        return retry_if_stale(rows.write, self.store.engine, self._gpu, plans, write_id, deadline)

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        return compute.compute(self.store, operator, inputs, deadline)

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        return compute.run_model(self.store, name, inputs, deadline)

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        return retry_if_stale(rows.search, self.store.engine, self._gpu, plan, deadline)

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        seconds_until(deadline)
        return ADMIN_METHODS[method].call(self.store, request, Cancellation(deadline))

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        seconds_until(deadline)
        cancellation = Cancellation(deadline)
        copy = bulk.start_scan(self.store, request, cancellation)
        into.begin(copy.header)
        for chunk in copy.chunks():
            cancellation.check()
            into.add(chunk)

    async def load(self, reach_by: float) -> _EmbeddedLoad:
        return _EmbeddedLoad(self)

    async def close(self) -> None:
        self._open_store = None
        self._close()


def open(
    data: str | os.PathLike[str] | None = None, *, device: str = "auto", durability: str = "sync"
) -> hotrows.Client:
    """Return a client whose engine runs in this process.

    Its tables are in memory alone, unless `data` names a directory to keep them in, as a server
    does, with `durability` "sync", "async" or "snapshots". Closing it takes a snapshot.

    `device` is "auto", "cpu", "cuda" or "cuda:N". On a GPU, ids and gradients in CuPy (or DLPack)
    arrays stay there, but for a copy to any log, and rows read with such ids are CuPy arrays.
    """
    scalars.choice("durability", durability, {each.value: 0 for each in Durability})
    with contextlib.ExitStack() as undo:
        storage = None
        if data is not None:
            storage = StorageConfig(Directory(data), Durability(durability))
            undo.callback(storage.directory.close)
        with reading_tables_ahead(storage.directory) if storage else contextlib.nullcontext():
            store = Store(open_engine(device), storage)
            store.open()
        undo.pop_all()
    # There is no network to wait for, so a default timeout could only cut long work short.
    return hotrows.Client(EmbeddedTransport(store), None)
