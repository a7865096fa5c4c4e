"""This benchmark compares four shards on one host with a single server.

Calls use the blocking SDK over loopback and `--in-memory` servers, and the shards' rows must match
the single server's. For throughput, every server is pinned to one core, and 16 client processes
share the other cores for three turns of 0.8 s; that part needs 16 cores. The reshard is timed in
process, with its sources in the page cache.

Four shards on one GPU are four processes, which the driver runs in turn. Each change of process
costs 0.2 to 0.4 ms whatever the work, and a lookup needs all four. Host placement and
`CUDA_DEVICE_MAX_CONNECTIONS=1` change little. Shards with a GPU each would not take turns; neither
they nor NVIDIA's MPS have been measured.

Pools of short bags scale less well, because each shard reads a quarter of the rows but returns a
whole row for every bag. Sending those 64 KB takes about a fifth of a shard's time, nearly all of it
in Linux's TCP. Depending on the host, four shards gave 2.4x to 2.8x with bags of 32, and just under
3x to 3.4x with bags of 100.
"""

import contextlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hotrows
from benchmarks.measure import Figure, call_times, micros
from examples.local_server import LocalServer, LocalShards
from hotrows_server._cli.reshard.copying import reshard

SHARDS, ROWS, DIM = 4, 10_000_000, 64
BAGS, TURNS, SECONDS = 256, 3, 0.8
INIT = hotrows.Uniform(-1, 1, seed=1)
Address = str | list[str]


def connect_with_table(address: Address, **options: Any) -> hotrows.Client:
    db = hotrows.connect(address, timeout=120, **options)
    db.create_table("t", dim=DIM, num_rows=ROWS, init=INIT, exist_ok=True)
    db.wait_ready()
    return db


def draw(*shape: int) -> NDArray[np.int64]:
    return np.random.default_rng(os.getpid()).integers(ROWS, size=shape)


def compared(work: str, times: list[float], target: float | None = None) -> Figure:
    ours, one = times
    wanted = "" if target is None else f"{target}x"
    met = target is None or ours <= target * one
    result = f"{ours / one:.2f}x the time"
    return Figure(work, micros(ours), f"one server {micros(one)}", result, wanted, met)


def switching_cost(table: hotrows.Table, ids: NDArray[np.int64]) -> Figure:
    """Measure what it costs the GPU to change from one shard's process to another's."""
    own = [ids // SHARDS * SHARDS + shard for shard in range(SHARDS)]
    in_turn, same = call_times(
        lambda i: table.lookup(own[i % SHARDS][i % 512]),
        lambda i: table.lookup(own[0][i % 512]),
        repeats=100,
    )
    work, extra = "1,024 ids of one of those shards, each in turn", f"+{micros(in_turn - same)}"
    return Figure(work, micros(in_turn), f"always the same {micros(same)}", extra, "", True)


def latency(device: str) -> Iterator[Figure]:
    where = "the CPU backend" if device == "cpu" else "one GPU"
    ids, grads = draw(512, 1024), np.ones((1024, DIM), np.float32)
    with LocalServer("--device", device) as one, LocalShards(SHARDS, "--device", device) as many:
        for way, lanes in (("lane", True), ("gRPC", False)):
            with (
                connect_with_table(many.address, lanes=lanes) as a,
                connect_with_table(one.address, lanes=lanes) as b,
            ):
                split, whole = a.table("t"), b.table("t")
                assert (split[ids[0]] == whole[ids[0]]).all()
                assert a.transport.lower().startswith(way.lower())
                calls = [lambda i, t=t: t.lookup(ids[i % 512]) for t in (split, whole)]
                work = f"lookup of 1,024 ids by {way}, {SHARDS} shards on {where}"
                yield compared(work, call_times(*calls, repeats=300 if lanes else 60), 2.5)
        with connect_with_table(many.address) as a, connect_with_table(one.address) as b:
            tables = a.table("t"), b.table("t")
            if device != "cpu":
                yield switching_cost(tables[0], ids)
            calls = [lambda i, t=t: t.update(ids[i % 512], grads) for t in tables]
            yield compared(
                "update of 1,024 ids by lane, on the same", call_times(*calls, repeats=40)
            )
            assert a.transport.startswith("lane") and b.transport == "lane", a.transport
            assert (tables[0][ids[0]] == tables[1][ids[0]]).all()


def pools_a_second(address: Address, size: int, cores: set[int], start: float) -> float:
    os.sched_setaffinity(0, cores)
    ids, done = draw(128, BAGS, size), 0
    with connect_with_table(address) as db:
        table = db.table("t")
        assert np.allclose(table.pool(ids[0]).rows, table[ids[0]].sum(1), atol=1e-4)
        while time.monotonic() < start:
            table.pool(ids[-1])
        began = time.monotonic()
        while (now := time.monotonic()) < start + SECONDS or not done:
            table.pool(ids[done % 128])
            done += 1
    return done / (now - began)


def pin(server: LocalServer, cores: Sequence[int]) -> None:
    for thread in os.listdir(f"/proc/{server.process.pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def assign_cores(cores: set[int]) -> tuple[list[int], set[int]]:
    """Return a core for each shard and the cores for clients. No shard shares a physical core."""
    left, own = set(cores), []
    for _ in range(SHARDS):
        own.append(core := min(left))
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        listed = siblings.read_text() if siblings.exists() else ""
        left -= {core, *map(int, re.findall("[0-9]+", listed))}
    return own, left


def throughput() -> Iterator[Figure]:
    if len(os.sched_getaffinity(0)) < 4 * SHARDS:
        print(f"Skipping the shards' throughput: it needs {4 * SHARDS} cores", file=sys.stderr)
        return
    (cores, theirs), clients = assign_cores(os.sched_getaffinity(0)), 4 * SHARDS
    with (
        LocalServer("--device", "cpu") as one,
        LocalShards(SHARDS, "--device", "cpu") as many,
        ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool,
    ):
        addresses: list[Address] = [many.address, one.address]
        for address in addresses:
            connect_with_table(address).close()
        for server, core in zip((one, *many.servers), (cores[0], *cores), strict=False):
            pin(server, [core])

        def rate(address: Address, size: int, wait: float = 0.5) -> float:
            work = address, size, theirs, time.monotonic() + wait
            runs = [pool.submit(pools_a_second, *work) for _ in range(clients)]
            return BAGS * size * sum(run.result() for run in runs)

        rate(one.address, 1, 1.5)  # This warm-up starts the client processes.
        for size in (32, 100):
            turns = [[rate(address, size) for address in addresses] for _ in range(TURNS)]
            ours, alone = map(statistics.median, zip(*turns, strict=True))
            yield Figure(
                f"pools of {BAGS} x {size} ids, {SHARDS} CPU shards with a core each",
                f"{ours / 1e6:.1f} M ids a second",
                f"one {alone / 1e6:.1f} M",
                f"{ours / alone:.2f}x",
                "3x",
                ours >= 3 * alone,
            )


def footprint_and_reshard(device: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        old, new = ([f"{folder}/{n}/{i}" for i in range(n)] for n in (SHARDS, SHARDS - 1))
        with (
            LocalShards(SHARDS, "--device", device, data=f"{folder}/{SHARDS}") as many,
            connect_with_table(many.address) as db,
        ):
            db.table("t").put([0], np.ones((1, DIM)))
            most = max(each.tables[0].device_bytes for each in db._shard_statuses().values())
        size = 4 * ROWS * DIM
        yield Figure(
            f"a dense table's memory on each of {SHARDS} shards",
            f"{most / 1e6:,.1f} MB",
            f"its rows {size / 1e6:,.0f} MB",
            f"1/{size / most:.2f}",
            f"1/{SHARDS}",
            most * SHARDS <= 1.02 * size,
        )
        began = time.perf_counter()
        outcome = reshard(old, new, None, lambda _: None)
        seconds = time.perf_counter() - began
    assert sum(outcome.rows["t"]) == ROWS
    work = f"reshard it, {SHARDS} to {SHARDS - 1}"
    yield Figure(work, f"{seconds:.1f} s", "", f"{size / seconds / 1e6:,.0f} MB/s", "", True)


def run(device: str) -> Iterator[Figure]:
    for each in dict.fromkeys(("cpu", device)):
        yield from latency(each)
    yield from throughput()
    yield from footprint_and_reshard(device)
