"""This module moves a call's bytes with no other work: over a socket, or to the end of a file."""

import contextlib
import functools
import multiprocessing
import os
import socket
import ssl
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

_SIZES = struct.Struct("<II")  # A request starts with its own size and that of its reply.
_LARGEST_MESSAGE = 40 << 20

Exchange = Callable[[int, int], Callable[[], object]]
"""Given the sizes of a request and its reply, this returns a function that moves them once."""


def _buffer() -> memoryview:
    # Memory that was never written is one shared page of zeros, which always stays in the cache.
    return memoryview(bytearray(b"\1") * _LARGEST_MESSAGE)


def _receive(connection: socket.socket, into: memoryview, start: int, end: int) -> None:
    while start < end:
        if not (count := connection.recv_into(into[start:end])):
            raise ConnectionError("the bare socket closed in the middle of a message")
        start += count


def _serve(listener: socket.socket, certificate: Path | None) -> None:
    connection, request, reply = listener.accept()[0], _buffer(), _buffer()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        connection = context.wrap_socket(connection, server_side=True)
    while received := connection.recv_into(request):
        request_size, reply_size = _SIZES.unpack_from(request)
        if received < request_size:
            _receive(connection, request, received, request_size)
        connection.sendall(reply[:reply_size])


@contextlib.contextmanager
def bare_socket(certificate: Path | None) -> Iterator[Exchange]:
    """Connect a blocking socket to another process. With a certificate, they use TLS."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        spawn = multiprocessing.get_context("spawn")
        (server := spawn.Process(target=_serve, args=(listener, certificate), daemon=True)).start()
        stack.callback(server.join)
        connection = stack.enter_context(socket.create_connection(listener.getsockname()))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if certificate:
            context = ssl.create_default_context(cafile=certificate)
            secure = context.wrap_socket(connection, server_hostname="127.0.0.1")
            connection = stack.enter_context(secure)
        stack.callback(server.kill)
        request, reply = _buffer(), _buffer()

        def exchange(request_size: int, reply_size: int) -> Callable[[], None]:
            """Return a function that is valid until the next call of this one."""
            message = request[: _SIZES.size + request_size]
            _SIZES.pack_into(message, 0, len(message), reply_size)

            def once() -> None:
                connection.sendall(message)
                _receive(connection, reply, 0, reply_size)

            return once

        exchange(0, 1)()  # This waits until the other process is ready.
        yield exchange


@contextlib.contextmanager
def bare_log(folder: Path) -> Iterator[Exchange]:
    """Open a file to which each request is appended and synced."""
    with open(folder / "bare.log", "wb", buffering=0) as file:

        def append(record: bytes) -> None:
            file.write(record)
            os.fdatasync(file.fileno())

        yield lambda request_size, _: functools.partial(append, os.urandom(request_size))
