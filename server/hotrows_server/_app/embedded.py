"""The transport of an engine in the caller's own process: arrays go by address, not by message."""

import contextlib
import os
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

import hotrows
from hotrows import Error, ReadResult, Timeout, Unavailable
from hotrows._common import scalars
from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import LoadRows, ScanConsumer
from hotrows._common.dtypes import FLOATS
from hotrows._common.planning.compute import Input
from hotrows._common.planning.output_array import check_out_shape
from hotrows._common.planning.plan import Plan, row_axes
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.strings import Strings
from hotrows._transport import LoadCall, ThreadLock, Transport
from hotrows._wire import requests
from hotrows._wire.error_codec import error_to_proto
from hotrows._wire.protocol import is_named
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.array_references import address_of, describe
from hotrows_server._engine.opening import open_engine
from hotrows_server._native import Reads, Stale
from hotrows_server._service.admin import METHODS
from hotrows_server._service.search import search
from hotrows_server._store import Store
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.page_cache import reading_tables_ahead
from hotrows_server._store.maintenance import StorageConfig
from hotrows_server._store.snapshots import Durability
from hotrows_server.dense._dlpack import gpu_of

_T = TypeVar("_T")

_open_transports: "weakref.WeakValueDictionary[str, EmbeddedTransport]" = (
    weakref.WeakValueDictionary()
)


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Timeout("the call's time ran out before it started; allow a longer timeout")
    return seconds


def _reopen(token: str) -> "EmbeddedTransport":
    if (transport := _open_transports.get(token)) is None:
        raise Unavailable(
            "this table belongs to an engine that is closed or inside another process; to share "
            "tables between processes, run `hotrows serve` and use hotrows.connect"
        )
    return transport


def _write_request(plans: list[Plan], write_id: str | None) -> bytes:
    """Return the message to log. The write is applied from it too, so the two cannot differ."""

    def on_host(value: Any) -> Any:
        return to_host(value) if gpu_of(value) is not None else value

    parts, _ = requests.encode_ops([Plan(*map(on_host, plan)) for plan in plans])
    return b"".join([*parts, requests.encode_identity(write_id, None) if write_id else b""])


def _close(store: Store, pid: int) -> None:
    if os.getpid() == pid:
        store.close()


class _EmbeddedLoad(LoadCall):
    def __init__(self, transport: "EmbeddedTransport") -> None:
        self._transport, self._draft = transport, transport.store.draft()
        self.max_message_bytes = transport.store.engine.max_message_bytes
        self._replies: deque[pb.LoadReply] = deque()

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None:
        _ = self._transport.store  # It may have been closed.
        try:
            reply = self._draft.add(*step) if isinstance(step, LoadRows) else self._draft.step(step)
        except Error as error:
            reply = pb.LoadReply(error=error_to_proto(error))
        self._replies.append(reply)

    async def receive(self, deadline: float) -> pb.LoadReply:
        return self._replies.popleft()

    def close(self) -> None:
        self._draft.close()


class EmbeddedTransport(Transport):
    def __init__(self, store: Store) -> None:
        self._open_store: Store | None = store
        self._pid = os.getpid()
        self._device = store.engine.device
        self._gpu = store.computer.gpu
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

    def adopt(self, value: Any) -> Array:
        return to_host(value) if self._gpu is None else gpu_arrays.adopt(value, self._gpu)

    def describe(self) -> str:
        return "in-process"

    async def settle(self, deadline: float) -> None:
        pass

    async def reach(self, deadline: float) -> None:
        await self.read([], deadline)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        described, on_gpu = describe(plans)
        outputs: list[tuple[Array, Array | None]] = []

        def allocate(shape: list[int], dtype: int, needs_found: bool) -> tuple[int, int]:
            plan = plans[len(outputs)]
            ids = plan.ids

            def empty(shape: Any, dtype: Any) -> Array:
                on_host = type(ids) in (np.ndarray, Strings)
                return np.empty(shape, dtype) if on_host else gpu_arrays.empty(shape, dtype, ids)

            axes = *row_axes(plan), shape[-1]
            if (rows := plan.out) is None:
                rows = empty(axes, FLOATS[dtype])
            else:
                check_out_shape(rows, axes)
            found = empty(ids.shape, np.bool_) if needs_found else None
            outputs.append((rows, found))
            # Only now: CuPy may hand out memory that earlier work on its stream is still using.
            if on_gpu and len(outputs) == len(plans):
                gpu_arrays.wait_for_caller(self._gpu)
            return address_of(rows), 0 if found is None else address_of(found)

        engine = self.store.engine
        while True:
            try:
                version = engine.run(described, False, _seconds_until(deadline), allocate, "")
                break
            except Stale:
                outputs.clear()
        return [
            ReadResult(rows, found, version, plan.ids.shape)
            for (rows, found), plan in zip(outputs, plans, strict=True)
        ]

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> int:
        described, on_gpu = describe(plans)
        if on_gpu:
            gpu_arrays.wait_for_caller(self._gpu)
        engine = self.store.engine
        # The values of a named write are compared with those of any repeat, on the host.
        on_host = engine.logging or (on_gpu and is_named(write_id))
        message = _write_request(plans, write_id) if on_host else None
        while True:
            try:
                if message is not None:
                    return engine.write(message, _seconds_until(deadline), on_gpu)
                return engine.run(described, True, _seconds_until(deadline), None, write_id or "")
            except Stale:
                continue

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        while True:
            with contextlib.suppress(Stale):
                return self._compute(operator, inputs, deadline)

    def _checked(
        self, inputs: Iterable[Input], deadline: float, may_defer: bool = False
    ) -> tuple[list[Any], Reads | None, bool]:
        """Return inputs as the engine gives a message's, their reads, and if any is on the GPU."""
        plans: list[Plan] = []
        given: list[Any] = []
        arrays_on_gpu = False
        for each in inputs:
            if isinstance(each, Plan):
                given.append(len(plans))
                plans.append(each)
            elif isinstance(each, list):
                given.append(range(len(plans), len(plans) + len(each)))
                plans += each
            else:
                given.append(each)
                arrays_on_gpu |= each is not None and type(each) is not np.ndarray
        described, on_gpu = describe(plans)
        if on_gpu:
            gpu_arrays.wait_for_caller(self._gpu)
        engine = self.store.engine
        reads = (
            engine.check_reads(described, _seconds_until(deadline), may_defer) if plans else None
        )
        return given, reads, on_gpu or arrays_on_gpu

    def _compute(self, operator: pb.Operator, inputs: list[Input], deadline: float) -> list[Array]:
        computer = self.store.computer
        given, reads, on_gpu = self._checked(inputs, deadline)
        try:
            _, outputs = computer.run(computer.check(operator, given, reads, deadline))
        finally:
            if reads is not None:  # Or an error's traceback would keep their place in the queue.
                reads.close()
        return [gpu_arrays.share(each, self._gpu) if on_gpu else each.numpy() for each in outputs]

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        while True:
            given, reads, on_gpu = self._checked(inputs.values(), deadline, may_defer=True)
            try:
                outputs, version = self.store.runner.run(
                    name, dict(zip(inputs, given, strict=True)), reads, deadline, to_gpu=on_gpu
                )
            except Stale:
                continue
            finally:
                if reads is not None:
                    reads.close()
            if on_gpu:
                outputs = {key: gpu_arrays.share(each, self._gpu) for key, each in outputs.items()}
            return outputs, version

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        return search(self.store.engine, self._gpu, plan, _seconds_until(deadline))

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        _seconds_until(deadline)
        return METHODS[method].run(self.store, request)

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        _seconds_until(deadline)
        copy = self.store.scan(request.table, request.state, deadline)
        into.begin(copy.head)
        for piece in copy.pieces():
            into.add(piece)

    async def load(self, reach_by: float) -> _EmbeddedLoad:
        return _EmbeddedLoad(self)

    def lock(self) -> ThreadLock:
        return ThreadLock()

    async def offload(self, work: Callable[..., _T], *args: Any) -> _T:
        return work(*args)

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
    # With no network to wait for, a default limit could only cut long work short.
    return hotrows.Client(EmbeddedTransport(store), None)
