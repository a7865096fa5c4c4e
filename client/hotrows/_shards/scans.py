"""This module scans a table on all shards, and merges their sorted rows as they arrive."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk, ScanConsumer, ScanHeader
from hotrows._common.errors import Error, Timeout, Unavailable
from hotrows._shards.failures import combined_error, is_stale, results_of
from hotrows._shards.layouts import StaleLayout
from hotrows._shards.shard_client import ShardClient
from hotrows._transport.grpc.channel import Stream
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.replies import decode_chunk
from hotrows.v1 import hotrows_pb2 as pb


class _ShardScan:
    """A `_ShardScan` holds one shard's stream, and its received rows that are not yet merged."""

    def __init__(self, client: ShardClient, stream: Stream, first: bytes, shards: int) -> None:
        self.client, self.stream, self._shards = client, stream, shards
        header, chunk = decode_chunk(first)
        assert header is not None
        self.header, self._count = header, 0
        self.state_floats = None if chunk.state is None else chunk.state.shape[1]
        self.accept(chunk)

    @property
    def has_more(self) -> bool:
        return self._count < self.header.num_rows

    def accept(self, chunk: Chunk) -> None:
        start, self._count = self._count, self._count + len(chunk.rows)
        if (keys := chunk.keys) is None:
            keys = np.arange(start, self._count) * self._shards + self.client.index
        self.keys: NDArray[Any] = keys
        self._rows, self._state = chunk.rows, chunk.state

    def take(self, last: Any, state_floats: int | None) -> Chunk:
        """Remove and return the rows up to and including the key `last`, or all if it is None."""
        end = len(self.keys) if last is None else int(self.keys.searchsorted(last, "right")[0])
        keys, rows, state = self.keys[:end], self._rows[:end], None
        self.keys, self._rows = self.keys[end:], self._rows[end:]
        if self._state is not None:
            state, self._state = self._state[:end], self._state[end:]
        elif state_floats is not None:  # No update has reached this shard yet.
            state = np.zeros((end, state_floats), np.float32)
        return Chunk(keys, rows, state)


def _merge_next(sources: list[_ShardScan], into: ScanConsumer) -> None:
    """Pass on, in key order, the rows that are sure to precede every later chunk."""
    ends = [source.keys[-1:] for source in sources if source.has_more]
    last = min(ends, key=lambda end: end[0], default=None)
    floats = next((each.state_floats for each in sources if each.state_floats is not None), None)
    keys, rows, states = zip(*(source.take(last, floats) for source in sources), strict=True)
    order = (joined := np.concatenate(keys)).argsort(kind="stable")
    dense = sources[0].header.settings.num_rows is not None
    state = None if floats is None else np.concatenate(states).take(order, 0)
    into.add(Chunk(None if dense else joined[order], np.concatenate(rows).take(order, 0), state))


async def _refill(source: _ShardScan, reach_by: float, deadline: float) -> None:
    began = time.monotonic()
    try:
        source.accept(decode_chunk(await source.stream.receive(deadline))[1])
    except CallFailed as failure:
        cause = failure.rejection or Unavailable(f"the connection broke during a scan ({failure})")
        if time.monotonic() >= deadline:
            cause = Timeout("time ran out during a scan")
            source.client.connection.unanswered(began)
        if isinstance(cause, Unavailable) and time.monotonic() < reach_by:
            raise StaleLayout from None  # The caller restarts the scan once all the shards answer.
        raise combined_error({source.client: cause}, 0) from None


async def scan(
    clients: list[ShardClient],
    request: pb.ScanRequest,
    into: ScanConsumer,
    reach_by: float,
    deadline: float,
) -> None:
    streams, offload = [], clients[0].waiter.offload

    async def start(client: ShardClient) -> _ShardScan:
        stream, first = await client.start_scan(request, reach_by, deadline)
        streams.append(stream)
        return _ShardScan(client, stream, first, len(clients))

    try:
        outcomes: list[_ShardScan | Error] = await clients[0].waiter.gather(map(start, clients))
        if any(map(is_stale, outcomes)):
            raise StaleLayout
        sources = results_of(clients, outcomes)
        headers = [source.header for source in sources]
        if len({header.stamp for header in headers}) > 1:
            raise StaleLayout
        version = tuple(header.version for header in headers if isinstance(header.version, int))
        size = sum(header.num_rows for header in headers)
        steps = max(header.steps for header in headers)
        await offload(into.begin, ScanHeader(version, size, headers[0].settings, steps))
        while True:
            await offload(_merge_next, sources, into)
            if not any(source.has_more for source in sources):
                return
            for source in sources:
                if source.has_more and not len(source.keys):
                    await _refill(source, reach_by, deadline)
    finally:
        for stream in streams:
            stream.cancel()
