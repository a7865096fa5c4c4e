"""A client's channels: gRPC's cannot cross a fork, nor its asyncio ones an event loop."""

import asyncio
from typing import Any

from hotrows._common.errors import Unavailable
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.grpc.channel import Channel
from hotrows._transport.lanes.pool import CLOSED, BlockingLanePool

# What a forked child inherits is never used or freed: either would disturb the parent's calls.
_inherited: list[object] = []


class Channels:
    def __init__(self, endpoint: Endpoint, blocking: bool) -> None:
        self._endpoint = endpoint
        self._blocking = blocking
        self._open: dict[tuple[int, Any], Channel] = {}  # By process and event loop.
        self._closed = False

    def current(self) -> Channel:
        if self._closed:
            raise Unavailable("this client is closed; connect again")
        owner = forks.pid, None if self._blocking else asyncio.get_running_loop()
        return self._open.get(owner) or self._open.setdefault(owner, self._connect())

    def why_no_lane(self) -> str | None:
        """Outside an event loop, an asyncio client speaks of the last one that it was used in."""
        own = {loop: each for (pid, loop), each in self._open.copy().items() if pid == forks.pid}
        channel = own.get(asyncio._get_running_loop()) or next(reversed(own.values()), None)
        if self._closed or channel is None:
            return CLOSED if self._closed else BlockingLanePool(self._endpoint).why_not
        return channel.lanes.why_not

    def _connect(self) -> Channel:
        if forks.spoiled:
            raise Unavailable(
                "this process is a fork of one that had an asyncio client open or a long call "
                "running, which gRPC does not survive; start workers with the 'spawn' method"
            )
        for (pid, loop), channel in self._open.copy().items():
            if pid != forks.pid:
                _inherited.append(channel)
            elif loop is not None and loop.is_closed():
                self._open.pop((pid, loop), None)
        # Imported here: gRPC is slow to import, and reads its settings from the environment then.
        if self._blocking:
            from hotrows._transport.grpc.blocking_channel import BlockingChannel

            return BlockingChannel(self._endpoint)
        from hotrows._transport.grpc.asyncio_channel import AsyncioChannel

        return AsyncioChannel(self._endpoint)

    async def close(self) -> None:
        self._closed = True
        loop = None if self._blocking else asyncio.get_running_loop()
        if (channel := self._open.pop((forks.pid, loop), None)) is not None:
            await channel.close()
