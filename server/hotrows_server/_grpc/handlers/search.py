"""This module has the handler of Search."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from hotrows._wire import rpcs
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.connections import PerClientLock
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._native import SearchCall
from hotrows_server._store import Store


class SearchHandlers:
    """A `SearchHandlers` runs searches on its own threads, to keep the event loop free."""

    def __init__(self, store: Store, server: GrpcServer) -> None:
        self._engine, self._server = store.engine, server
        # The engine runs one search at a time, while the second thread prepares the next.
        self._threads = ThreadPoolExecutor(2, "hotrows-search")
        self._client_locks = PerClientLock()

    def handlers(self) -> dict[str, Handler]:
        return {"Search": self._search}

    async def _search(self, call: Call) -> bytes:
        message = await call.request()
        with self._server.track(rpcs.SEARCH):
            search = SearchCall(
                self._engine, message, call.time_remaining(), call.connection.number
            )
            try:
                async with self._client_locks.for_call(call):
                    loop = asyncio.get_running_loop()
                    reply = await loop.run_in_executor(self._threads, search.answer)
            except BaseException:
                search.close()  # This also stops a running search whose caller has gone.
                raise
        # Like every request, the search keeps its queue slot until its reply has been sent.
        call.task.add_done_callback(lambda _: search.close())
        return reply
