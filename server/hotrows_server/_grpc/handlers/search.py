"""The handler of Search."""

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
    """Nothing of a search runs on the event loop."""

    def __init__(self, store: Store, server: GrpcServer) -> None:
        self._engine, self._server = store.engine, server
        # The engine runs one search at a time. A second thread readies the next meanwhile.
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
                search.close()  # Which also stops it, if its caller has gone.
                raise
        # As any request does, it keeps its place until its reply has left.
        call.task.add_done_callback(lambda _: search.close())
        return reply
