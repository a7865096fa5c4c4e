"""This module relays loopback connections, and can make them slow or silent."""

import contextlib
import math
import socket
import threading
import time

_PIECE_BYTES = 8192


class Network(contextlib.AbstractContextManager["Network"]):
    """A `Network` is one link that all the connections to its ports share.

    It carries `bytes_per_second`, and delays each piece of data by `delay` seconds.
    """

    def __init__(self) -> None:
        self.bytes_per_second, self.delay = math.inf, 0.0
        self.down = False  # While this is set, new connections are silent from the start.
        self.sent_bytes = self.received_bytes = 0  # These count from the clients' side.
        self.open_connections = self.closed_connections = 0
        self._listeners: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []
        self._silent: set[socket.socket] = set()
        self._lock, self._free_at = threading.Lock(), 0.0

    def route(self, port: int) -> int:
        """Return a port that leads to this one."""
        with self._lock:
            if port not in self._listeners:
                self._listeners[port] = socket.create_server(("127.0.0.1", 0))
                threading.Thread(target=self._accept, args=(port,), daemon=True).start()
            return int(self._listeners[port].getsockname()[1])

    def silence(self) -> None:
        """Discard all further data on the existing connections, and tell neither end."""
        self._silent.update(self._sockets)

    def _accept(self, port: int) -> None:
        with contextlib.suppress(OSError):
            for _ in range(10_000):
                near, _ = self._listeners[port].accept()
                far = socket.create_connection(("127.0.0.1", port))
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._lock:
                    self._sockets += near, far
                    self.open_connections += 1
                if self.down:
                    self._silent.update((near, far))
                for way in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._relay, args=way, daemon=True).start()

    def _relay(self, source: socket.socket, sink: socket.socket, from_client: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_PIECE_BYTES):
                if source not in self._silent:
                    time.sleep(self._reserve(len(data), from_client) + self.delay)
                    sink.sendall(data)
        with self._lock:
            self.open_connections -= from_client
            self.closed_connections += from_client
        if source not in self._silent:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def _reserve(self, size: int, from_client: bool) -> float:
        """Count some bytes, and return the seconds until the link has carried them."""
        with self._lock:
            if from_client:
                self.sent_bytes += size
            else:
                self.received_bytes += size
            # The link may catch up on a little lost time, so that a busy machine does not slow it.
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.1) + size / self.bytes_per_second
            return max(self._free_at - now, 0)

    def __exit__(self, *_: object) -> None:
        for each in (*self._listeners.values(), *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
