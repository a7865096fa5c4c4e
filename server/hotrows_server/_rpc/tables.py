"""The handlers of table administration and Scan."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from hotrows import InvalidRequest, Overloaded, Timeout
from hotrows._dtypes import CODES
from hotrows._scan import Piece
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._metrics import Metrics
from hotrows_server._rpc.drain import Drain
from hotrows_server._rpc.failures import Failures
from hotrows_server._rpc.rows import time_remaining
from hotrows_server._store import METHODS, Method, Store

# Each scan holds a copy of its table. Another starts only while those hold less than this.
_SCAN_BYTES = 1 << 30


def _parse(message_type: Any, message: bytes) -> Any:
    try:
        return message_type.FromString(message)
    except DecodeError:
        raise InvalidRequest(f"malformed message: it is not a {message_type.__name__}") from None


def _scan_reply(piece: Piece, version: int, num_rows: int) -> bytes:
    reply = pb.ScanReply(version=version, num_rows=num_rows)
    for tensor, array in ((reply.keys, piece.keys), (reply.rows, piece.rows)):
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
    def __init__(self, store: Store, drain: Drain, failures: Failures, metrics: Metrics) -> None:
        self._store = store
        self._drain = drain
        self._failures = failures
        self._metrics = metrics
        self._scan_bytes = 0
        # Changes take turns anyway. Apart, they cannot use up the threads that status needs.
        self._changes = ThreadPoolExecutor(1, "hotrows-tables")
        self._scans = ThreadPoolExecutor(1, "hotrows-scan")

    def handlers(self) -> dict[str, Any]:
        return {
            "Scan": grpc.unary_stream_rpc_method_handler(self._scan),
            **{
                name: grpc.unary_unary_rpc_method_handler(functools.partial(self._call, method))
                for name, method in METHODS.items()
            },
        }

    @contextlib.asynccontextmanager
    async def _request(self, op: str, context: Any) -> AsyncIterator[None]:
        began = time.perf_counter()
        try:
            try:
                with self._drain:
                    yield
            finally:
                self._metrics.observe[op](time.perf_counter() - began)
        except asyncio.CancelledError:
            self._metrics.count_cancelled()
            raise
        except grpc.aio.InternalError:  # The caller has gone.
            self._metrics.count_cancelled()
        except Exception as error:
            await self._failures.abort(context, error)

    async def _call(self, method: Method, message: bytes, context: Any) -> bytes:
        async with self._request(method.op, context):
            request = _parse(method.request_type, message)
            reply = await asyncio.get_running_loop().run_in_executor(
                self._changes if method.changes else None, method.run, self._store, request
            )
            serialised: bytes = reply.SerializeToString()
            return serialised

    async def _scan(self, message: bytes, context: Any) -> None:
        async with self._request("scan", context):
            entry = self._store.entry(_parse(pb.ScanRequest, message).table)
            counts = entry.table.counts()
            size = counts["row_bytes"] + counts["index_bytes"] + counts["text_bytes"]
            if self._scan_bytes >= _SCAN_BYTES:
                raise Overloaded(
                    "other scans hold 1 GiB of copied rows, the limit; try again later"
                )
            if (seconds := time_remaining(context)) <= 0:
                raise Timeout("the call's time ran out before it started; allow a longer timeout")
            self._scan_bytes += size
            try:
                # A copy, so that a slow caller holds up no write.
                loop = asyncio.get_running_loop()
                copy = await loop.run_in_executor(self._scans, entry.scan, seconds)
                del entry  # Nor does it keep a dropped table's memory.
                for piece in copy.pieces():
                    await context.write(_scan_reply(piece, copy.version, copy.num_rows))
            finally:
                self._scan_bytes -= size
