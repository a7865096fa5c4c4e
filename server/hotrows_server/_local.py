"""The transport of an engine in the caller's own process: arrays go by address, not by message."""

import itertools
import os
import time
import uuid
import weakref
from typing import Any

import numpy as np

import hotrows
from hotrows import InvalidRequest, ReadResult, Timeout, Unavailable
from hotrows._arrays import Array, to_host
from hotrows._compute import Input
from hotrows._dtypes import CODES, FLOATS
from hotrows._plan import LOOKUP, Plan
from hotrows._scan import Scan
from hotrows._strings import Strings
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server import _gpu_arrays
from hotrows_server._engine import open_engine
from hotrows_server._store import METHODS, Store
from hotrows_server.dense._dlpack import gpu_of

_open: "weakref.WeakValueDictionary[str, Local]" = weakref.WeakValueDictionary()


def _address(array: Array) -> int:
    address: int = array.ctypes.data if type(array) is np.ndarray else array.data.ptr
    return address


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Timeout("the call's time ran out before it started; allow a longer timeout")
    return seconds


def _reopen(token: str) -> "Local":
    if (local := _open.get(token)) is None:
        raise Unavailable(
            "this table belongs to an engine that is closed or inside another process; to share "
            "tables between processes, run `hotrows serve` and use hotrows.connect"
        )
    return local


class Local:
    def __init__(self, store: Store) -> None:
        self._open_store: Store | None = store
        self._pid = os.getpid()
        self._device = store.engine.device
        self._gpu = store.computer.gpu
        self._token = uuid.uuid4().hex
        _open[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._token,)

    def __str__(self) -> str:
        return f"{self._device} in this process"

    @property
    def store(self) -> Store:
        if (store := self._open_store) is None:
            raise Unavailable("this client is closed, and its tables are gone")
        if os.getpid() != self._pid:
            raise Unavailable(
                "an engine opened in one process does not survive a fork; run `hotrows serve` and "
                "use hotrows.connect, or open one in each worker started with 'spawn'"
            )
        return store

    def adopt(self, value: Any) -> Array:
        return to_host(value) if self._gpu is None else _gpu_arrays.adopt(value, self._gpu)

    @staticmethod
    def _describe(plans: list[Plan]) -> tuple[list[tuple[Any, ...]], bool]:
        """Return the plans as the engine takes them, by address, and whether any is on the GPU."""
        described, on_gpu = [], False
        for plan in plans:
            fields: list[Any] = list(plan)
            for at in range(2, 7):
                if type(array := fields[at]) is Strings:
                    address = _address(np.frombuffer(array.fields, np.uint8))
                    fields[at] = address, pb.DTYPE_STRING, array.shape, len(array.fields), False
                elif array is not None:
                    there = type(array) is not np.ndarray
                    on_gpu |= there
                    fields[at] = (
                        _address(array),
                        CODES[array.dtype],
                        array.shape,
                        array.nbytes,
                        there,
                    )
            described.append(tuple(fields))
        return described, on_gpu

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        described, on_gpu = self._describe(plans)
        outputs: list[tuple[Array, Array | None]] = []

        def allocate(shape: list[int], dtype: int, needs_found: bool) -> tuple[int, int]:
            plan = plans[len(outputs)]
            ids = plan.ids

            def empty(shape: Any, dtype: Any) -> Array:
                on_host = type(ids) in (np.ndarray, Strings)
                return np.empty(shape, dtype) if on_host else _gpu_arrays.empty(shape, dtype, ids)

            single = plan.kind == LOOKUP and ids.ndim == 0
            rows = empty(shape[1:] if single else shape, FLOATS[dtype])
            found = empty(ids.shape, np.bool_) if needs_found else None
            outputs.append((rows, found))
            # Only now: CuPy may hand out memory that earlier work on its stream is still using.
            if on_gpu and len(outputs) == len(plans):
                _gpu_arrays.wait_for_caller(self._gpu)
            return _address(rows), 0 if found is None else _address(found)

        engine = self.store.engine
        version = engine.run(described, False, _seconds_until(deadline), allocate, "")
        return [
            ReadResult(rows, found, version, plan.ids.shape)
            for (rows, found), plan in zip(outputs, plans, strict=True)
        ]

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> int:
        described, on_gpu = self._describe(plans)
        if on_gpu:
            _gpu_arrays.wait_for_caller(self._gpu)
        return self.store.write(described, write_id, _seconds_until(deadline))

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        store = self.store
        plans = [each for each in inputs if isinstance(each, Plan)]
        described, on_gpu = self._describe(plans)
        if on_gpu:
            _gpu_arrays.wait_for_caller(self._gpu)
        reads = store.engine.check_reads(described, _seconds_until(deadline)) if plans else None
        numbers = itertools.count()
        given = [next(numbers) if isinstance(each, Plan) else each for each in inputs]
        try:
            _, outputs = store.computer.run(store.computer.check(operator, given, reads, deadline))
        finally:
            if reads is not None:  # Or an error's traceback would keep their place in the queue.
                reads.close()
        if on_gpu or any(gpu_of(each) is not None for each in given):
            return [_gpu_arrays.share(each, self._gpu) for each in outputs]
        return [each.numpy() for each in outputs]

    async def call(self, method: str, request: Any, deadline: float) -> Any:
        _seconds_until(deadline)
        return METHODS[method].run(self.store, request)

    async def scan(self, table: str, into: Scan, reach_by: float, deadline: float) -> None:
        copy = self.store.entry(table).scan(_seconds_until(deadline))
        for piece in copy.pieces():
            into.add(piece, copy.num_rows)

    async def close(self) -> None:
        self._open_store = None


def open(data: None = None, *, device: str = "auto") -> hotrows.Client:
    """Return a client whose engine runs in this process, with its tables in memory.

    `device` is "auto", "cpu", "cuda" or "cuda:N". On a GPU, ids and gradients in CuPy (or DLPack)
    arrays stay there, and rows read with such ids come back as CuPy arrays.
    """
    if data is not None:
        raise InvalidRequest("tables live in memory alone, so data must be None")
    # With no network to wait for, a default limit could only cut long work short.
    return hotrows.Client(Local(Store(open_engine(device))), None)
