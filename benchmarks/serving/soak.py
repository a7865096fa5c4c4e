"""This benchmark checks five minutes of reads and writes while clients and workers are killed.

Six client processes, blocking and asyncio, use a server with three workers and a synced log. Four
of the clients read and write by lane, and the other two by gRPC. About every 0.6 s, a client or a
worker gets SIGKILL. Every read, of up to 16,384 ids, is checked, and a tenth of the reads have
timeouts of under 2 ms.

Each client repeatedly adds 1 to its own row of two tables. A killed client is replaced by another,
which sends the last write again. So at every moment a row must hold the number of its client's
writes, and the two tables must agree. One write in fifty also updates 4 MB of the client's own rows
in a third table, which the client then reads back. Messages of that size use several lanes at once.

The server's own counter says how many writes came by lane. A few writes of the four clients go by
gRPC instead, because the SDK checks its connection by gRPC after a worker has died.
"""

import asyncio
import contextlib
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

import hotrows
from benchmarks.measure import Figure
from benchmarks.peers.rows import DIM, fill, truth
from examples.local_server import LocalServer
from hotrows import Lookup, Pool, Update

SECONDS = 300
ROWS, CLIENTS, WORKERS = 100_000, 6, 3
LANE_CLIENTS = 4  # The clients with the lowest numbers use lanes.
LARGE_ROWS, LARGE_EVERY = 16_384, 50
HANG = 20.0  # A call that takes more seconds than this counts as hung.
# These index a client's counters, which are in shared memory so that they survive a kill.
WRITES, READS, LANE_READS, TIMEOUTS, WRONG, MISCOUNTED, FAILED, LONGEST = range(8)


def _large_writes(writes: Any) -> Any:
    """Return how many of a client's first `writes` writes are large. The very first one is."""
    return -(-writes // LARGE_EVERY)


class _Client:
    """A `_Client` reads and writes through the blocking or asyncio SDK, and counts outcomes."""

    def __init__(self, db: Any, number: int, counts: Any) -> None:
        self._db, self._number, self._counts = db, number, counts
        self._rng = np.random.default_rng()
        self._own_ids = number * LARGE_ROWS + np.arange(LARGE_ROWS)
        # Rows differ, so a misplaced part of a message shows. Small integers keep the sums exact.
        self._increment = truth(self._own_ids) % 251

    async def _call(self, method: str, *args: Any, **options: Any) -> Any:
        began = time.monotonic()
        try:
            result = getattr(self._db, method)(*args, **options)
            return await result if asyncio.iscoroutine(result) else result
        finally:
            self._counts[LONGEST] = max(self._counts[LONGEST], time.monotonic() - began)

    async def write(self) -> None:
        number, count = self._number, int(self._counts[WRITES]) + 1
        ops = [Update(name, [number], [[-1]]) for name in "ab"]
        if large := _large_writes(count) > _large_writes(count - 1):
            ops.append(Update("large", self._own_ids, -self._increment))
        await self._call("write", ops, write_id=f"{number}-{count}")
        self._counts[WRITES] = count
        a, b = await self._call("read", [Lookup(name, range(CLIENTS)) for name in "ab"])
        self._counts[MISCOUNTED] += a.rows[number, 0] != count or (a.rows != b.rows).any()
        if large:
            (own,) = await self._call("read", [Lookup("large", self._own_ids)])
            self._counts[MISCOUNTED] += (own.rows != _large_writes(count) * self._increment).any()

    async def read(self) -> None:
        rng = self._rng
        ids = rng.integers(ROWS, size=(int(2 ** rng.uniform(0, 12)), 4))
        # Some reads time out just as their replies arrive. No later call may get such a reply.
        timeout = rng.uniform(0, 0.002) if rng.random() < 0.1 else None
        try:
            ops = [Lookup("t", ids), Pool("t", ids[:64])]
            rows, pooled = await self._call("read", ops, timeout=timeout)
        except (hotrows.Timeout, hotrows.Unavailable):
            if timeout is None:
                raise
            self._counts[TIMEOUTS] += 1
            return
        right = truth(ids)
        same = np.array_equal(rows.rows, right) and np.array_equal(pooled.rows, right[:64].sum(1))
        self._counts[WRONG] += not same
        self._counts[READS] += 1
        self._counts[LANE_READS] += self._db.transport == "lane"

    async def run(self, readers: int, end: float) -> None:
        await self._call("wait_ready")  # This also waits for a lane.
        while time.monotonic() < end:
            try:
                await asyncio.gather(self.write(), *(self.read() for _ in range(readers)))
            except hotrows.Error as error:
                print(f"client {self._number}: {error!r}", flush=True)
                self._counts[FAILED] += 1


def _work(address: str, number: int, shared: Any, end: float) -> None:
    connect = hotrows.aio.connect if number % 2 else hotrows.connect
    db = connect(address, timeout=2 * HANG, lanes=number < LANE_CLIENTS)
    asyncio.run(_Client(db, number, _counts(shared)[number]).run(4, end))


def _counts(shared: Any) -> Any:
    return np.frombuffer(shared).reshape(CLIENTS, -1)


class Outcome(NamedTuple):
    """An `Outcome` holds the counters and the resource use of one soak run."""

    counts: Any  # One row of counters for each client.
    lane_writes: int  # The server counts these, so they include writes that were sent again.
    killed_clients: int
    killed_workers: int
    hung: int
    memory: list[float]  # The median of each third, in MB.
    files: list[float]


def _by_thirds(samples: list[float]) -> list[float]:
    return [statistics.median(third) for third in np.array_split(np.array(samples), 3)]


def _lane_writes(db: hotrows.Client) -> int:
    (count,) = re.findall(r'^hotrows_lane_requests_total{op="update"} (.*)', db._metrics(), re.M)
    return int(float(count))


def soak(server: LocalServer, seconds: float) -> Outcome:
    context, owner = multiprocessing.get_context("spawn"), psutil.Process(server.process.pid)
    shared, rng = context.RawArray("d", CLIENTS * 8), random.Random(0)
    with hotrows.connect(server.address, timeout=60, lanes=False) as db:
        fill(db.create_table("t", dim=DIM, num_rows=ROWS), np.arange(ROWS))
        for name, dim, rows in (("a", 1, 1), ("b", 1, 1), ("large", DIM, LARGE_ROWS)):
            db.create_table(name, dim=dim, num_rows=CLIENTS * rows, optimizer=hotrows.SGD(lr=1))
        end = time.monotonic() + seconds

        def start(number: int, until: float = end) -> Any:
            arguments = server.address, number, shared, until
            (client := context.Process(target=_work, args=arguments, daemon=True)).start()
            return client

        clients = [start(number) for number in range(CLIENTS)]
        killed_clients = killed_workers = crashed = 0
        memory: list[float] = []
        files: list[float] = []
        while time.monotonic() < end:
            time.sleep(rng.uniform(0.2, 1))
            with contextlib.suppress(psutil.NoSuchProcess):
                workers = owner.children()
                memory.append(sum(each.memory_info().rss for each in (owner, *workers)) / 1e6)
                files.append(owner.num_fds())
                if rng.random() < 0.25 and len(workers) > 1:
                    rng.choice(workers).kill()
                    killed_workers += 1
                    continue
            (victim := clients[number := rng.randrange(CLIENTS)]).kill()
            victim.join()
            crashed += victim.exitcode > 0
            clients[number] = start(number)
            killed_clients += 1
        for client in clients:
            client.join(HANG)
        hung = sum(client.is_alive() for client in clients)
        for client in clients:
            client.kill()
            client.join()

        counts = _counts(shared)
        for number in range(CLIENTS):  # Retry any write that a kill left unacknowledged.
            asyncio.run(_Client(db, number, counts[number]).write())
        counts[0, FAILED] += crashed + sum(client.exitcode > 0 for client in clients)
        lane_writes = _lane_writes(db)
    hung += int((counts[:, LONGEST] > HANG).sum())
    return Outcome(
        counts, lane_writes, killed_clients, killed_workers, hung, *map(_by_thirds, (memory, files))
    )


def run(device: str) -> Iterator[Figure]:
    options = "--device", device, "--workers", str(WORKERS), "--write-id-seconds", "60"
    with tempfile.TemporaryDirectory() as data, LocalServer(*options, "--data", data) as server:
        counts, lane_writes, clients, workers, hung, memory, files = soak(server, SECONDS)
        assert "Traceback" not in server.log(), server.log()
    total, large = counts.sum(0).astype(int), int(_large_writes(counts[:, WRITES]).sum())
    faults = {
        "wrong reads": total[WRONG],
        "lost or doubled writes": total[MISCOUNTED],
        "other errors": total[FAILED],
        "hangs": hung,
    }
    yield Figure(
        f"{SECONDS} s, with {clients} clients and {workers} workers killed",
        f"{total[READS]:,} reads ({total[LANE_READS]:,} by lane), {total[TIMEOUTS]:,} given up, "
        f"{total[WRITES]:,} writes ({large:,} of 4 MB); "
        f"the slowest {counts[:, LONGEST].max():.2f} s",
        "",
        ", ".join(f"{count} {name}" for name, count in faults.items()),
        "0",
        not any(faults.values()),
    )
    expected = int(counts[:LANE_CLIENTS, WRITES].sum())
    yield Figure(
        "writes that came by lane",
        f"{lane_writes:,}",
        f"writes of the clients with lanes {expected:,}",
        f"{lane_writes / expected:.1%}",
        "90%",
        lane_writes >= 0.9 * expected,
    )
    yield Figure(
        "the memory of all its processes, by thirds",
        f"{', '.join(f'{each:,.0f}' for each in memory)} MB",
        f"the owner's files {', '.join(f'{each:.0f}' for each in files)}",
        f"{memory[2] / max(memory[:2]):.2f}x",
        "1.05x",
        memory[2] <= 1.05 * max(memory[:2]),
    )
