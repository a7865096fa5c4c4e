"""Keeps one client from filling a queue of threads."""

import asyncio
import weakref

from hotrows_server._grpc.calls import Call, Connection


class PerClientLock:
    """A client has one request in the queue at a time, so clients take turns."""

    def __init__(self) -> None:
        self._locks: weakref.WeakKeyDictionary[Connection, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )

    def for_call(self, call: Call) -> asyncio.Lock:
        return self._locks.setdefault(call.connection, asyncio.Lock())
