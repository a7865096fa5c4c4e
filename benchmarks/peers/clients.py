"""This module provides a client for each contender, as a function from ids to an array of rows."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Literal, NamedTuple

import grpc
import numpy as np

import hotrows
from benchmarks.peers.rows import DIM, Ids, Rows, truth
from benchmarks.peers.servers import redis_client, redis_keys
from hotrows._transport.grpc.batches import core, round_trip
from hotrows._wire.grpc_calls import OPTIONS

Fetch = Callable[[Ids], Rows]
_METHOD = "/Peer/Stream"


class Contender(NamedTuple):
    """A `Contender` is one server in the comparison, with the kind of client that reads from it."""

    name: str
    kind: Literal["lane", "grpc", "redis", "torch", "bytes"]
    address: str
    # If set, each client process has this many asyncio callers, with a connection each.
    callers: int | None = None

    def check(self, ids: Ids, rows: Rows) -> None:
        assert rows.shape == (len(ids), DIM), f"{self.name} returned {rows.shape}"
        assert self.kind == "bytes" or np.array_equal(rows, truth(ids)), f"{self.name} is wrong"


def as_rows(data: bytes) -> Rows:
    return np.frombuffer(data, np.float32).reshape(-1, DIM)


@contextlib.contextmanager
def sdk(address: str, lanes: bool) -> Iterator[hotrows.Client]:
    with hotrows.connect(address, timeout=120, lanes=lanes) as db:
        db.wait_ready()
        for _ in range(200 if lanes else 0):
            if db.transport == "lane":
                break
            time.sleep(0.01)
        assert (db.transport == "lane") == lanes, db.transport
        yield db
        assert (db.transport == "lane") == lanes, db.transport


@contextlib.contextmanager
def blocking_client(contender: Contender) -> Iterator[Fetch]:
    _, kind, address, _ = contender
    if kind in ("lane", "grpc"):
        with sdk(address, kind == "lane") as db:
            yield db.table("t").__getitem__
    elif kind == "redis":
        with contextlib.closing(redis_client(address)) as client:
            yield lambda ids: as_rows(b"".join(client.mget(redis_keys(ids))))
    else:
        with grpc.insecure_channel(address, OPTIONS) as channel:
            yield from _stream(channel)


def _stream(channel: Any) -> Iterator[Fetch]:
    """Yield a function that gives gRPC a request and its reply as one batch, as the SDK does."""
    opening = core.SendInitialMetadataOperation((), 0), core.ReceiveInitialMetadataOperation(0)
    batches = [(opening, None), ((core.ReceiveStatusOnClientOperation(0),), None)]
    flags = core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
    call = channel._channel.segregated_call(flags, _METHOD.encode(), None, None, (), None, batches)
    call.next_event()

    def fetch(ids: Ids) -> Rows:
        call.operate(batch := round_trip(ids.tobytes()), None)
        call.next_event()
        return as_rows(batch[1].message())

    yield fetch
    call.cancel(grpc.StatusCode.CANCELLED.value[0], "")
    call.next_event()


@contextlib.asynccontextmanager
async def async_client(contender: Contender) -> AsyncIterator[Callable[[Ids], Awaitable[Rows]]]:
    if contender.kind == "grpc":
        async with hotrows.aio.connect(contender.address, timeout=120, lanes=False) as db:
            yield (await db.table("t")).__getitem__
        return
    async with grpc.aio.insecure_channel(contender.address, OPTIONS) as channel:
        call: Any = channel.stream_stream(_METHOD)()
        await call.initial_metadata()
        loop = asyncio.get_running_loop()

        async def fetch(ids: Ids) -> Rows:
            await core.execute_batch(call._cython_call, batch := round_trip(ids.tobytes()), loop)
            return as_rows(batch[1].message())

        yield fetch
        await call.done_writing()
        await call.code()
