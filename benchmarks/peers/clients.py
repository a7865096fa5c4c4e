"""This module provides a client for each contender, as a function from ids to an array of rows."""

import contextlib
import queue
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Literal, NamedTuple

import grpc
import numpy as np

import hotrows
from benchmarks.peers.compiled_client import compiled_client
from benchmarks.peers.rows import DIM, Ids, Rows, truth
from benchmarks.peers.servers import redis_py_client, valkey_keys
from hotrows._wire.grpc_calls import OPTIONS

Fetch = Callable[[Ids], Rows]
_METHOD = "/Peer/Stream"


class Contender(NamedTuple):
    """A `Contender` is one server in the comparison, with the kind of client that reads from it."""

    name: str
    kind: Literal["lane", "grpc", "redis-py", "compiled", "torch", "bytes"]
    address: str
    # If set, each client process has this many asyncio callers, with a connection each.
    callers: int | None = None
    library: str = ""  # This is the path of the compiled client.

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
    kind, address = contender.kind, contender.address
    if kind in ("lane", "grpc"):
        with sdk(address, kind == "lane") as db:
            yield db.table("t").__getitem__
    elif kind == "compiled":
        with compiled_client(contender.library, address) as fetch:
            yield fetch
    elif kind == "redis-py":
        with contextlib.closing(redis_py_client(address)) as client:
            yield lambda ids: as_rows(b"".join(client.mget(valkey_keys(ids))))
    else:
        with grpc.insecure_channel(address, OPTIONS) as channel:
            yield from _stream(channel)


def _stream(channel: Any) -> Iterator[Fetch]:
    """Yield a function that sends requests on one long-lived stream, as the SDK does."""
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    call = channel.stream_stream(_METHOD)(iter(requests.get, None))
    call.initial_metadata()

    def fetch(ids: Ids) -> Rows:
        requests.put(ids.tobytes())
        return as_rows(next(call))

    yield fetch
    requests.put(None)
    call.code()


@contextlib.asynccontextmanager
async def async_client(contender: Contender) -> AsyncIterator[Callable[[Ids], Awaitable[Rows]]]:
    if contender.kind == "grpc":
        async with hotrows.aio.connect(contender.address, timeout=120, lanes=False) as db:
            yield (await db.table("t")).__getitem__
        return
    async with grpc.aio.insecure_channel(contender.address, OPTIONS) as channel:
        call: Any = channel.stream_stream(_METHOD)()
        await call.initial_metadata()

        async def fetch(ids: Ids) -> Rows:
            await call.write(ids.tobytes())
            return as_rows(await call.read())

        yield fetch
        await call.done_writing()
        await call.code()
