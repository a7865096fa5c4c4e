"""This module drains a stopping server: running requests finish, and new ones are rejected."""

import asyncio
from collections.abc import Iterable

from hotrows import Unavailable
from hotrows_server._grpc.calls import Call


def stopping_error() -> Unavailable:
    return Unavailable("the server is stopping, and did not run this request")


class Drain:
    """A `Drain` counts the running requests. Each request enters it as a context manager."""

    def __init__(self) -> None:
        self.begun = False
        self._active = 0
        self._finished = asyncio.Event()

    def __enter__(self) -> None:
        if self.begun:
            raise stopping_error()
        self._active += 1

    def __exit__(self, *_: object) -> None:
        self._active -= 1
        if self.begun and not self._active:
            self._finished.set()

    async def run(self, calls: Iterable[Call], seconds: float) -> int:
        """Start the drain, and return how many requests are still unfinished after `seconds`."""
        self.begun = True
        for call in calls:
            if call.waiting:
                call.end(stopping_error())
        if self._active:
            try:
                await asyncio.wait_for(self._finished.wait(), seconds)
            except TimeoutError:
                return self._active
        return 0


async def flush(calls: Iterable[Call], seconds: float) -> None:
    """Wait until the calls' last replies and errors have been sent. Do this before gRPC stops.

    A stopping gRPC server pings each client, and closes the socket once the client has answered. If
    that client is still sending, the socket is reset, and the client can lose what came after the
    ping. A writer would then never learn that its request did not run.
    """
    if tasks := [call.task for call in calls]:
        await asyncio.wait(tasks, timeout=seconds)
