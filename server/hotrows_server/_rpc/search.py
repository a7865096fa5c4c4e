"""The handler of Search."""

from hotrows import Unavailable
from hotrows_server._metrics import Metrics
from hotrows_server._rpc.calls import Call
from hotrows_server._rpc.drain import Drain
from hotrows_server._rpc.gate import Handler
from hotrows_server._store import Store


class SearchHandlers:
    def __init__(self, store: Store, drain: Drain, metrics: Metrics) -> None:
        self._store, self._drain, self._metrics = store, drain, metrics

    def handlers(self) -> dict[str, Handler]:
        return {"Search": self._search}

    async def _search(self, call: Call) -> bytes:
        raise Unavailable("this server cannot search")
