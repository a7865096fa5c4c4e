"""The handler of Compute."""

import asyncio
import contextlib
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hotrows._dtypes import CODES
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._compute import Work, array_of
from hotrows_server._metrics import Metrics
from hotrows_server._native import Place, Stale, compute_reply
from hotrows_server._rpc.calls import Call, Connection
from hotrows_server._rpc.drain import Drain
from hotrows_server._rpc.gate import Handler, parse
from hotrows_server._rpc.rows import time_remaining
from hotrows_server._rpc.timed import timed
from hotrows_server._store import Store

_DTYPES = {code: dtype for dtype, code in CODES.items()} | {pb.DTYPE_UINT32: np.dtype(np.uint32)}


class ComputeHandlers:
    """Nothing of an op runs on the event loop: a thread of their own checks and runs them."""

    def __init__(self, store: Store, drain: Drain, metrics: Metrics) -> None:
        self._engine, self._computer = store.engine, store.computer
        self._drain = drain
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "hotrows-compute")
        # A client has one op in the thread's queue at a time, so clients take turns.
        self._turns: weakref.WeakKeyDictionary[Connection, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )
        self._waiting = 0
        metrics.gauge(
            "hotrows_compute_requests", "Dense ops waiting or running.", lambda: self._waiting
        )

    def handlers(self) -> dict[str, Handler]:
        return {"Compute": self._compute}

    async def _compute(self, call: Call) -> bytes:
        message = await call.request()
        client, loop = call.connection.number, asyncio.get_running_loop()
        deadline = time.monotonic() + time_remaining(call)
        with timed("compute", self._drain, self._metrics):
            place = self._engine.admit(client, len(message))
            self._waiting += 1
            try:
                async with self._turns.setdefault(call.connection, asyncio.Lock()):
                    reply, reply_place = await loop.run_in_executor(
                        self._thread, self._answer, message, deadline, client, place
                    )
            finally:
                self._waiting -= 1
                place.leave()
        # As any request does, it keeps its place until its reply has left.
        call.task.add_done_callback(lambda _: reply_place.leave())
        return reply

    def _answer(
        self, message: bytes, deadline: float, client: int, place: Place
    ) -> tuple[bytes, Place]:
        try:
            while True:
                work = self._check(message, deadline)
                place.leave()  # For one that has room for the reply, whose size is known only now.
                place = self._engine.admit(client, max(len(message), work.reply_bytes))
                with contextlib.suppress(Stale):
                    return self._run(work), place
        except BaseException:
            place.leave()  # Or the traceback would keep it.
            raise

    def _check(self, message: bytes, deadline: float) -> Work:
        operator, given, reads = self._engine.check_compute(message, deadline - time.monotonic())
        inputs = [
            array_of(at, _DTYPES[each[0]], *each[1:]) if isinstance(each, tuple) else each
            for at, each in enumerate(given)
        ]
        return self._computer.check(parse(pb.Operator, operator), inputs, reads, deadline)

    def _run(self, work: Work) -> bytes:
        began = time.perf_counter()
        version, outputs = self._computer.run(work)
        arrays = [each.numpy() for each in outputs]
        self._metrics.observe_compute(work.op.name, time.perf_counter() - began)
        self._computer.report_libraries()
        described = [(CODES[a.dtype], a.shape, a.ctypes.data, a.nbytes) for a in arrays]
        return compute_reply(version, described)
