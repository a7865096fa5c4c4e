"""A scan over shards, whose sorted rows are merged as they come."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk, ScanConsumer, ScanHeader
from hotrows._common.errors import Error, Timeout, Unavailable
from hotrows._shards.failures import is_stale, named, results_of
from hotrows._shards.layouts import Stale
from hotrows._shards.shard_client import ShardClient
from hotrows._transport.grpc.channel import DuplexStream
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.replies import decode_piece
from hotrows.v1 import hotrows_pb2 as pb


class _Feed:
    """One shard's rows that have come, and have yet to be merged."""

    def __init__(
        self, member: ShardClient, stream: DuplexStream, first: bytes, shards: int
    ) -> None:
        self.member, self.stream, self._shards = member, stream, shards
        head, piece = decode_piece(first)
        assert head is not None
        self.head, self._count = head, 0
        self.state_floats = None if piece.state is None else piece.state.shape[1]
        self.hold(piece)

    @property
    def has_more(self) -> bool:
        return self._count < self.head.num_rows

    def hold(self, piece: Chunk) -> None:
        start, self._count = self._count, self._count + len(piece.rows)
        if (keys := piece.keys) is None:
            keys = np.arange(start, self._count) * self._shards + self.member.index
        self.keys: NDArray[Any] = keys
        self._rows, self._state = piece.rows, piece.state

    def take(self, last: Any, state_floats: int | None) -> Chunk:
        """Take the rows up to a key, or all with None."""
        end = len(self.keys) if last is None else int(self.keys.searchsorted(last, "right")[0])
        keys, rows, state = self.keys[:end], self._rows[:end], None
        self.keys, self._rows = self.keys[end:], self._rows[end:]
        if self._state is not None:
            state, self._state = self._state[:end], self._state[end:]
        elif state_floats is not None:  # No update has reached this shard yet.
            state = np.zeros((end, state_floats), np.float32)
        return Chunk(keys, rows, state)


def _merge_next(feeds: list[_Feed], into: ScanConsumer) -> None:
    """Pass on the rows that no later piece can come before."""
    ends = [feed.keys[-1:] for feed in feeds if feed.has_more]
    last = min(ends, key=lambda end: end[0], default=None)
    floats = next((feed.state_floats for feed in feeds if feed.state_floats is not None), None)
    keys, rows, states = zip(*(feed.take(last, floats) for feed in feeds), strict=True)
    order = (joined := np.concatenate(keys)).argsort(kind="stable")
    dense = feeds[0].head.settings.num_rows is not None
    state = None if floats is None else np.concatenate(states).take(order, 0)
    into.add(Chunk(None if dense else joined[order], np.concatenate(rows).take(order, 0), state))


async def _refill(feed: _Feed, reach_by: float, deadline: float) -> None:
    try:
        feed.hold(decode_piece(await feed.stream.receive(deadline))[1])
    except CallFailed as failure:
        cause = failure.refusal or Unavailable(f"the connection broke during a scan ({failure})")
        if time.monotonic() >= deadline:
            cause = Timeout("time ran out during a scan")
        if isinstance(cause, Unavailable) and time.monotonic() < reach_by:
            raise Stale from None  # It starts over once all the shards answer.
        raise named({feed.member: cause}, 0) from None


async def scan(
    members: list[ShardClient],
    request: pb.ScanRequest,
    into: ScanConsumer,
    reach_by: float,
    deadline: float,
) -> None:
    streams, offload = [], members[0].offload

    async def start(member: ShardClient) -> _Feed:
        stream, first = await member.start_scan(request, reach_by, deadline)
        streams.append(stream)
        return _Feed(member, stream, first, len(members))

    try:
        outcomes: list[_Feed | Error] = await members[0].at_once(map(start, members))
        if any(map(is_stale, outcomes)):
            raise Stale
        feeds = results_of(members, outcomes)
        heads = [feed.head for feed in feeds]
        if len({head.stamp for head in heads}) > 1:
            raise Stale
        version = tuple(head.version for head in heads if isinstance(head.version, int))
        size, steps = sum(head.num_rows for head in heads), max(head.steps for head in heads)
        await offload(into.begin, ScanHeader(version, size, heads[0].settings, steps))
        while True:
            await offload(_merge_next, feeds, into)
            if not any(feed.has_more for feed in feeds):
                return
            for feed in feeds:
                if feed.has_more and not len(feed.keys):
                    await _refill(feed, reach_by, deadline)
    finally:
        for stream in streams:
            stream.cancel()
