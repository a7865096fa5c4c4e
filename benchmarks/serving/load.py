"""This module generates gRPC load from many asyncio client processes, which check every reply."""

import asyncio
import contextlib
import multiprocessing
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import grpc
import numpy as np
import uvloop
from numpy.typing import NDArray

import hotrows
from hotrows._transport.grpc.forks import SETTLE
from hotrows._wire.grpc_calls import OPTIONS
from hotrows._wire.protocol import ERROR_TRAILER
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub

ROWS, DIM = 1_000_000, 64
PROCESSES = max(1, min(12, len(os.sched_getaffinity(0)) - 1))
_SETS = 64
_WRITE_EVERY = 10
_TIMEOUT = 30


def make_tables(db: hotrows.Client) -> None:
    """Create `rows`, whose row i holds i, and `count`, to whose only value each write adds 1."""
    table = db.create_table("rows", dim=DIM, num_rows=ROWS)
    for ids in np.array_split(np.arange(ROWS), 10):
        table.put(ids, np.repeat(ids.astype(np.float32)[:, None], DIM, 1))
    db.create_table("count", dim=1, num_rows=1, optimizer=hotrows.SGD(lr=1))


class Workload(NamedTuple):
    """A `Workload` says which server to call, with how many ids a lookup, and through which API."""

    address: str
    ids: int
    unary: bool = False  # If true, use the generated stubs, as another language would.


class _Client:
    """A `_Client` sends lookups and updates through the SDK, and counts their outcomes."""

    def __init__(self, work: Workload) -> None:
        self.outcomes: Counter[str] = Counter()
        self._ids = np.random.default_rng().integers(ROWS, size=(_SETS, work.ids))
        self._db = hotrows.aio.connect(work.address, timeout=_TIMEOUT, lanes=False)

    async def _read(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return (await self._db.read([hotrows.Lookup("rows", ids)]))[0].rows

    async def _write(self) -> None:
        await self._db.write([hotrows.Update("count", [0], [[-1]])])

    async def request(self) -> None:
        number = self.outcomes["sent"] = self.outcomes["sent"] + 1
        try:
            if number % _WRITE_EVERY:
                rows = await self._read(ids := self._ids[number % _SETS])
                outcome = "read" if np.array_equal(rows[:, number % DIM], ids) else "wrong"
            else:
                await self._write()
                outcome = "written"
        except hotrows.Error as error:
            outcome = type(error).__name__
        except grpc.aio.AioRpcError as error:
            outcome = str(error.trailing_metadata().get(ERROR_TRAILER) or error.code().name)
        self.outcomes[outcome] += 1

    async def wait_until(self, start: float) -> None:
        await self._read(self._ids[0][:1])
        await asyncio.sleep(start - time.monotonic())

    async def close(self) -> None:
        await self._db.close()


class _UnaryClient(_Client):
    """A `_UnaryClient` sends the same requests as unary calls through the generated stubs."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._channel = grpc.aio.insecure_channel(work.address, OPTIONS)
        self._stub: Any = HotrowsStub(self._channel)  # type: ignore[no-untyped-call]

    async def _read(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        tensor = pb.Tensor(dtype=pb.DTYPE_INT64, data=ids.tobytes())
        request = pb.ReadRequest(ops=[pb.ReadOp(lookup=pb.Lookup(table="rows", ids=tensor))])
        reply = await self._stub.Read(request, timeout=_TIMEOUT)
        return np.frombuffer(reply.results[0].rows.data, np.float32).reshape(-1, DIM)

    async def _write(self) -> None:
        update = pb.Update(table="count", ids=pb.Tensor(ints=[0]), gradients=pb.Tensor(floats=[-1]))
        await self._stub.Write(pb.WriteRequest(ops=[pb.WriteOp(update=update)]), timeout=_TIMEOUT)

    async def close(self) -> None:
        await self._channel.close()
        await asyncio.sleep(SETTLE)


@contextlib.asynccontextmanager
async def _started(work: Workload, start: float) -> AsyncIterator[_Client]:
    client = (_UnaryClient if work.unary else _Client)(work)
    await client.wait_until(start)
    yield client
    await client.close()


def closed_loop(work: Workload, callers: int, start: float, end: float) -> Counter[str]:
    """Run callers that each send their next request as soon as they have a reply."""

    async def run() -> Counter[str]:
        async def caller() -> None:
            while time.monotonic() < end:
                await client.request()

        async with _started(work, start) as client:
            await asyncio.gather(*(caller() for _ in range(callers)))
        return client.outcomes

    return uvloop.run(run())


def open_loop(work: Workload, rate: float, start: float, end: float) -> Counter[str]:
    """Send requests at a fixed rate, however many are unanswered."""

    async def run() -> Counter[str]:
        started = 0
        async with _started(work, start) as client, asyncio.TaskGroup() as requests:
            while (now := time.monotonic()) < end:
                # Bursts are limited, so that a client that is behind still reads its replies.
                for _ in range(min(int((now - start) * rate) - started, 64)):
                    requests.create_task(client.request())
                    started += 1
                await asyncio.sleep(0.001)
        return client.outcomes

    return uvloop.run(run())


def _ready(_: int) -> None:
    time.sleep(0.5)


@contextlib.contextmanager
def processes() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_ready, range(PROCESSES)))
        yield pool


def measure_capacity(
    pool: ProcessPoolExecutor, work: Workload, callers: int, seconds: float
) -> tuple[float, Counter[str]]:
    """Return the requests a second that the server answers, with their outcomes."""
    start = time.monotonic() + 0.3
    runs = [
        pool.submit(closed_loop, work, callers, start, start + seconds) for _ in range(PROCESSES)
    ]
    outcomes: Counter[str] = sum((run.result() for run in runs), Counter())
    assert outcomes["read"] + outcomes["written"] == outcomes["sent"], outcomes
    return outcomes["sent"] / seconds, outcomes
