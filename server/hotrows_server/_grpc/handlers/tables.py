"""This module has the handlers of the administrative RPCs, Scan, Check and GetMetrics."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows import Overloaded
from hotrows._wire import rpcs
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.handlers.background import run_in_thread
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._metrics import Metrics
from hotrows_server._service.admin import ADMIN_METHODS, AdminMethod, parse
from hotrows_server._service.bulk import scan_replies, start_scan
from hotrows_server._store import Store
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.scan import TableCopy

# Each scan holds a copy of its table. A new scan starts only while the copies take less than this.
_MAX_SCAN_BYTES = 1 << 30
_SCAN_THREADS = 4  # With one, the scan of a small table would wait for that of a large one.


class TableHandlers:
    """A `TableHandlers` runs the RPCs that manage or inspect tables, on background threads."""

    def __init__(self, store: Store, server: GrpcServer, metrics: Metrics) -> None:
        self._store = store
        self._server = server
        self._metrics = metrics
        self._scan_bytes = 0
        # Changes run one at a time in any case. On their own threads, waiting changes cannot use up
        # the default pool, which GetStatus and the other queries need.
        names = {method.queue for method in ADMIN_METHODS.values() if method.queue}
        self._queues = {name: ThreadPoolExecutor(1, f"hotrows-{name}") for name in names}
        self._scans = ThreadPoolExecutor(_SCAN_THREADS, "hotrows-scan")

    def handlers(self) -> dict[str, Handler]:
        admin = {
            name: functools.partial(self._run_admin, each) for name, each in ADMIN_METHODS.items()
        }
        return {"Scan": self._scan, "Check": self._check, "GetMetrics": self._get_metrics, **admin}

    async def _run_admin(self, method: AdminMethod, call: Call) -> bytes:
        request = parse(method.rpc.request_type, await call.receive())
        with self._server.track(method.rpc):
            thread = self._queues.get(method.queue or "")
            cancellation = Cancellation(time.monotonic() + call.time_remaining())
            reply = await run_in_thread(
                thread, cancellation, method.call, self._store, request, cancellation
            )
            serialised: bytes = reply.SerializeToString()
            return serialised

    async def _check(self, call: Call) -> bytes:
        message, check = await call.request(), self._store.engine.validate_unsplit
        with self._server.track(rpcs.CHECK):
            digest, applied = await asyncio.to_thread(check, message, call.connection.number)
        return pb.CheckReply(digest=digest, applied=applied).SerializeToString()

    async def _get_metrics(self, call: Call) -> bytes:
        parse(pb.GetMetricsRequest, await call.receive())
        with self._server.track(rpcs.GET_METRICS):
            return pb.Metrics(text=await asyncio.to_thread(self._metrics.text)).SerializeToString()

    async def _scan(self, call: Call) -> None:
        request = parse(pb.ScanRequest, await call.receive())
        with self._server.track(rpcs.SCAN):
            size = self._store.entry(request.table).nbytes()
            if self._scan_bytes >= _MAX_SCAN_BYTES:
                raise Overloaded(
                    "other scans hold 1 GiB of copied rows, the limit; try again later"
                )
            cancellation = Cancellation(time.monotonic() + call.time_remaining())
            cancellation.check()
            self._scan_bytes += size
            try:
                copy = await run_in_thread(
                    self._scans, cancellation, start_scan, self._store, request, cancellation
                )
                await self._send_copy(call, copy)
            finally:
                self._scan_bytes -= size

    async def _send_copy(self, call: Call, copy: TableCopy) -> None:
        replies = scan_replies(copy)
        try:
            for reply in replies:
                await call.send(reply)
        finally:
            # Freeing gigabytes would stop the event loop.
            replies.close()
            self._scans.submit(copy.close)
