"""This module has the handler of Load."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from hotrows import Overloaded
from hotrows._wire import rpcs
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import stopping_error
from hotrows_server._grpc.handlers.background import run_in_thread
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._service.bulk import answer_load_step
from hotrows_server._store import Store

_MAX_DRAFTS = 64  # Each draft has its own thread.


class LoadHandlers:
    """A `LoadHandlers` runs the steps of each Load call on a draft that ends with the call."""

    def __init__(self, store: Store, server: GrpcServer) -> None:
        self._store, self._server = store, server

    def handlers(self) -> dict[str, Handler]:
        return {"Load": self._load}

    async def _load(self, call: Call) -> None:
        if len(self._store.drafts()) >= _MAX_DRAFTS:
            raise Overloaded(f"{_MAX_DRAFTS} loads are under way, the limit; try again later")
        call.has_pending_work = True
        draft, loop = self._store.draft(), asyncio.get_running_loop()
        # A single thread ensures that, if the caller leaves, the draft is closed after its running
        # step.
        thread = ThreadPoolExecutor(1, "hotrows-load")
        try:
            if not self._server.drain.begun:
                await call.context.send_initial_metadata(self._server.headers())
            while not draft.ended:
                if self._server.drain.begun:
                    raise stopping_error()
                if (message := await call.receive()) is None:
                    return
                with self._server.track(rpcs.LOAD):
                    try:
                        reply = await run_in_thread(
                            thread, draft.cancellation, answer_load_step, draft, message
                        )
                    except Exception as error:
                        reply = pb.LoadReply(error=self._server.errors.to_proto(error))
                    del message
                    # Closing first frees the replaced tables before the reply is sent.
                    if draft.ended:
                        await loop.run_in_executor(thread, draft.close)
                    await call.send(reply.SerializeToString())
        finally:
            thread.submit(draft.close)
            thread.shutdown(wait=False)
