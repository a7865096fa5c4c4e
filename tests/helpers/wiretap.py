"""This module relays one HTTP/2 connection for inspection."""

import contextlib
import socket
import threading

HEADERS, GOAWAY = 1, 7
END_STREAM = 1


def _relay(source, sink, kept):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            kept += data
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class Wiretap:
    """A `Wiretap` relays one connection to a server, and records what the server sent on it."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(60)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sent = bytearray()
        self._thread = threading.Thread(target=self._run, args=(target,), daemon=True)
        self._thread.start()

    def _run(self, target):
        with self._listener:
            client, _ = self._listener.accept()
        with client, socket.create_connection(target.rsplit(":", 1)) as server:
            threading.Thread(target=_relay, args=(client, server, bytearray()), daemon=True).start()
            _relay(server, client, self._sent)

    def frames(self):
        """Once the server has closed the connection, yield each frame's type and flags."""
        self._thread.join(60)
        at = 0
        while at < len(self._sent):
            yield self._sent[at + 3], self._sent[at + 4]
            at += 9 + int.from_bytes(self._sent[at : at + 3])
