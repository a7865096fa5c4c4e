"""This module serves /metrics for Prometheus, and /healthz for probes without a certificate."""

import contextlib
import gzip
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client.exposition import ThreadingWSGIServer, gzip_accepted

_MAX_CLIENTS = 64
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Handler(WSGIRequestHandler):
    """A `_Handler` answers one HTTP request, with a timeout and without logging it."""

    timeout = 10  # Seconds. A silent client would otherwise keep its thread for ever.

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingWSGIServer):
    """A `_Server` is an HTTP server with a thread for each client and a limit on clients."""

    def __init__(self, address: tuple[str, int], handler: Any) -> None:
        self.address_family, _, _, _, target = socket.getaddrinfo(
            *address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        self._clients: dict[socket.socket, None] = {}
        super().__init__(target[:2], handler)  # type: ignore[arg-type]

    def process_request(self, request: Any, client_address: Any) -> None:
        # The oldest clients are disconnected, so that silent ones cannot block a health check.
        for old in list(self._clients)[: 1 - _MAX_CLIENTS]:
            self._clients.pop(old, None)
            with contextlib.suppress(OSError):
                old.shutdown(socket.SHUT_RDWR)
        self._clients[request] = None
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, *_: Any) -> None:
        """Log nothing when a client disconnects or times out."""


def serve_http(
    host: str, port: int, metrics: Callable[[], str], healthy: Callable[[], bool]
) -> int:
    """Serve HTTP on background threads, and return the port."""

    def scrape(environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        body, headers = metrics().encode(), [("Content-Type", _METRICS_TYPE)]
        if gzip_accepted(environ.get("HTTP_ACCEPT_ENCODING", "")):
            body = gzip.compress(body, compresslevel=1)
            headers.append(("Content-Encoding", "gzip"))
        start("200 OK", headers)
        return [body]

    def answer(environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/healthz":
            return scrape(environ, start)
        serving = healthy()
        start("200 OK" if serving else "503 Service Unavailable", [("Content-Type", "text/plain")])
        return [b"SERVING\n" if serving else b"NOT_SERVING\n"]

    server = make_server(host, port, answer, _Server, _Handler)
    threading.Thread(target=server.serve_forever, name="hotrows-http", daemon=True).start()
    return server.server_port
