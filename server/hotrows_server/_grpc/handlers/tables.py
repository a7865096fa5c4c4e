"""The handlers of table administration, Scan, Check and GetMetrics."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows import Overloaded, Timeout
from hotrows._common.chunks import Chunk, ScanHeader
from hotrows._common.dtypes import CODES
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.call_guard import Handler, parse
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import Drain
from hotrows_server._grpc.handlers.rows import time_remaining
from hotrows_server._grpc.handlers.timed import timed
from hotrows_server._metrics import Metrics
from hotrows_server._service.admin import METHODS, AdminMethod
from hotrows_server._store import Store

# Each scan holds a copy of its table. Another starts only while those hold less than this.
_SCAN_BYTES = 1 << 30


def _scan_reply(piece: Chunk, head: ScanHeader, first: bool) -> bytes:
    assert isinstance(head.version, int)
    reply = pb.ScanReply(version=head.version, num_rows=head.num_rows)
    if first:
        reply.settings.CopyFrom(head.settings.to_proto())
        reply.steps, reply.stamp = head.steps, head.stamp
    for tensor, array in zip((reply.keys, reply.rows, reply.state), piece, strict=True):
        if array is None:
            continue
        tensor.shape.extend(array.shape)
        if array.dtype == object:
            tensor.dtype = pb.DTYPE_STRING
            tensor.strings.extend(array.tolist())
        else:
            tensor.dtype = CODES[array.dtype]  # type: ignore[assignment]
            tensor.data = array.tobytes()
    return reply.SerializeToString()


class TableHandlers:
    def __init__(self, store: Store, drain: Drain, metrics: Metrics) -> None:
        self._store = store
        self._drain = drain
        self._metrics = metrics
        self._scan_bytes = 0
        # Changes take turns anyway. Apart, they cannot use up the threads that status needs.
        names = {method.queue for method in METHODS.values() if method.queue}
        self._queues = {name: ThreadPoolExecutor(1, f"hotrows-{name}") for name in names}
        self._scans = ThreadPoolExecutor(1, "hotrows-scan")

    def handlers(self) -> dict[str, Handler]:
        return {
            "Scan": self._scan,
            "Check": self._check,
            "GetMetrics": self._get_metrics,
            **{name: functools.partial(self._call, method) for name, method in METHODS.items()},
        }

    async def _call(self, method: AdminMethod, call: Call) -> bytes:
        request = parse(method.request_type, await call.receive())
        with timed(method.op, self._drain, self._metrics):
            reply = await asyncio.get_running_loop().run_in_executor(
                self._queues[method.queue] if method.queue else None,
                method.run,
                self._store,
                request,
            )
            serialised: bytes = reply.SerializeToString()
            return serialised

    async def _check(self, call: Call) -> bytes:
        message, check = await call.request(), self._store.engine.check_unsplit
        with timed("check", self._drain, self._metrics):
            digest, applied = await asyncio.to_thread(check, message, call.connection.number)
        return pb.CheckReply(digest=digest, applied=applied).SerializeToString()

    async def _get_metrics(self, call: Call) -> bytes:
        parse(pb.GetMetricsRequest, await call.receive())
        with timed("get_metrics", self._drain, self._metrics):
            return pb.Metrics(text=await asyncio.to_thread(self._metrics.text)).SerializeToString()

    async def _scan(self, call: Call) -> None:
        request = parse(pb.ScanRequest, await call.receive())
        with timed("scan", self._drain, self._metrics):
            size = self._store.entry(request.table).nbytes()
            if self._scan_bytes >= _SCAN_BYTES:
                raise Overloaded(
                    "other scans hold 1 GiB of copied rows, the limit; try again later"
                )
            if (seconds := time_remaining(call)) <= 0:
                raise Timeout("the call's time ran out before it started; allow a longer timeout")
            self._scan_bytes += size
            try:
                # A copy, so that a slow caller holds up no write.
                scan = request.table, request.state, time.monotonic() + seconds
                loop = asyncio.get_running_loop()
                copy = await loop.run_in_executor(self._scans, self._store.scan, *scan)
                for number, piece in enumerate(copy.pieces()):
                    await call.send(_scan_reply(piece, copy.head, number == 0))
            finally:
                self._scan_bytes -= size
