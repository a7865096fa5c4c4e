"""The handler of Load. A draft lives as long as its call."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from hotrows import InvalidRequest, Overloaded
from hotrows._common.dtypes import FLOATS, INT64, UINT64
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import Drain, stopping_error
from hotrows_server._grpc.failures import ErrorReporter
from hotrows_server._grpc.handlers.rows import stream_headers
from hotrows_server._grpc.handlers.timed import timed
from hotrows_server._metrics import Metrics
from hotrows_server._store import Store
from hotrows_server._store.draft import Draft
from hotrows_server._store.filling import Keys

_MAX_DRAFTS = 64  # Each has a thread.
_KEY_DTYPES: dict[int, np.dtype[Any]] = {pb.DTYPE_INT64: INT64, pb.DTYPE_UINT64: UINT64}


def _array(what: str, tensor: pb.Tensor, dtypes: dict[int, np.dtype[Any]]) -> NDArray[Any]:
    if (dtype := dtypes.get(tensor.dtype)) is None or tensor.ints or tensor.floats:
        kinds = " or ".join(map(pb.DType.Name, dtypes))
        raise InvalidRequest(f"{what} must be given in `data`, as {kinds}")
    data = tensor.data
    shape = tuple(tensor.shape) or (len(data) // dtype.itemsize,)
    sane = len(shape) <= 2 and all(0 <= extent < 2**31 for extent in shape)
    if not sane or math.prod(shape) * dtype.itemsize != len(data):
        raise InvalidRequest(f"{what} of shape {shape[:3]} do not match their {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape)


def _keys(rows: pb.LoadRequest.Rows) -> Keys:
    if not rows.HasField("keys"):
        return None
    if rows.keys.strings or rows.keys.dtype == pb.DTYPE_STRING:
        return Strings((len(rows.keys.strings),), rows.keys.SerializeToString())
    return _array("keys", rows.keys, _KEY_DTYPES)


def _step(draft: Draft, message: bytes) -> pb.LoadReply:
    try:
        request = pb.LoadRequest.FromString(message)
        if not request.HasField("rows"):
            return draft.step(request)
        rows = request.rows
        state = _array("state", rows.state, FLOATS) if rows.HasField("state") else None
        return draft.add(_keys(rows), _array("rows", rows.rows, FLOATS), state)
    except DecodeError:
        draft.discard()
        raise InvalidRequest("malformed message: it is not a LoadRequest") from None
    except InvalidRequest:
        draft.discard()
        raise


class LoadHandlers:
    def __init__(self, store: Store, drain: Drain, errors: ErrorReporter, metrics: Metrics) -> None:
        self._store = store
        self._drain = drain
        self._errors = errors
        self._metrics = metrics

    def handlers(self) -> dict[str, Handler]:
        return {"Load": self._load}

    async def _load(self, call: Call) -> None:
        if len(self._store.drafts()) >= _MAX_DRAFTS:
            raise Overloaded(f"{_MAX_DRAFTS} loads are under way, the limit; try again later")
        call.has_pending_work = True
        draft, loop = self._store.draft(), asyncio.get_running_loop()
        # One thread, so that the draft is closed after the step that a caller left it in.
        thread = ThreadPoolExecutor(1, "hotrows-load")
        try:
            if not self._drain.begun:
                engine = self._store.engine
                headers = stream_headers(engine.max_message_bytes, engine.epoch, engine.shard[1])
                await call.context.send_initial_metadata(headers)
            while not draft.over:
                if self._drain.begun:
                    raise stopping_error()
                if (message := await call.receive()) is None:
                    return
                with timed("load", self._drain, self._metrics):
                    try:
                        reply = await loop.run_in_executor(thread, _step, draft, message)
                    except Exception as error:
                        reply = pb.LoadReply(error=self._errors.to_proto(error))
                    del message
                    if draft.over:  # So that what it replaced is gone by the time of the reply.
                        await loop.run_in_executor(thread, draft.close)
                    await call.send(reply.SerializeToString())
        finally:
            thread.submit(draft.close)
            thread.shutdown(wait=False)
