"""This benchmark sends a server five times the load that it can serve, and times its recovery.

Up to twelve asyncio processes on the server's host measure its capacity by gRPC. They then send
five times that rate on schedule for 12 s, however many requests are unanswered. No client uses
lanes. One request in ten is a small update. Every lookup is checked, and the updates applied must
equal those acknowledged. The other requests get `Overloaded`, mostly from the SDK itself. Recovery
ends when a new client gets 20 lookups at about their usual speed.

About a quarter fewer requests are answered than the server could serve, because rejections use the
server's time and the flood uses the host's.

gRPC itself drops a few percent of a flood of unary calls. Python must accept each new call even to
reject it, so about a thousand calls wait inside gRPC, and a lower limit would drop ordinary bursts.
Streams do not have this cost.

Recovery from a flood of 16,384-id lookups has not been profiled. The queue holds about 220 such
lookups, which take 0.6 to 0.8 s to answer, or about half of the recovery on the H200's host. On a
faster host with an H100, recovery took under 0.9 s both by the SDK and by unary calls.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import hotrows
from benchmarks.measure import Figure
from benchmarks.serving import load
from examples.local_server import LocalServer

SECONDS, LOAD_FACTOR = 12, 5


def lookup_seconds(db: hotrows.Client) -> float:
    began = time.monotonic()
    try:
        db.read([hotrows.Lookup("rows", np.arange(64))])
    except hotrows.Overloaded:
        return math.inf
    return time.monotonic() - began


def recovered_at(address: str, usual: float) -> float:
    """Return the start time of the first new client to get 20 lookups at about the usual speed."""
    give_up = time.monotonic() + 60
    while (began := time.monotonic()) < give_up:
        with hotrows.connect(address, timeout=60, lanes=False) as db:
            times = [lookup_seconds(db)]
            while len(times) < 20 and max(times) < 0.05:
                times.append(lookup_seconds(db))
        if max(times) < 0.05 and statistics.median(times) < 3 * usual:
            break
    return began


def overload(pool: ProcessPoolExecutor, device: str, count: int, unary: bool) -> Iterator[Figure]:
    with (
        LocalServer("--device", device) as server,
        hotrows.connect(server.address, timeout=60, lanes=False) as db,
    ):
        load.make_tables(db)
        process = psutil.Process(server.process.pid)
        usual = statistics.median(lookup_seconds(db) for _ in range(200))
        work = load.Workload(server.address, count, unary)
        trials = [load.measure_capacity(pool, work, callers, 1.5) for callers in (8, 1, 2, 8)]
        capacity = max(rate for rate, _ in trials)

        start = time.monotonic() + 0.3
        share, end = LOAD_FACTOR * capacity / load.PROCESSES, start + SECONDS
        runs = [pool.submit(load.open_loop, work, share, start, end) for _ in range(load.PROCESSES)]
        peaks, others_times = [0.0, 0.0, 0.0], []
        while (now := time.monotonic()) < end:
            third = max(0, int(3 * (now - start) / SECONDS))
            peaks[third] = max(peaks[third], process.memory_info().rss / 1e6)
            others_times.append(lookup_seconds(db))
            time.sleep(0.02)
        recovery = recovered_at(server.address, usual) - end

        outcomes: Counter[str] = sum((run.result() for run in runs), Counter())
        written = outcomes["written"] + sum(each["written"] for _, each in trials)
        miscounted = abs(int(db.table("count")[0][0]) - written)
    answered = outcomes["read"] + outcomes["written"]
    others = outcomes["sent"] - answered - outcomes["Overloaded"] - outcomes["CANCELLED"]
    offered = outcomes["sent"] / SECONDS
    yield Figure(
        f"overload, {count:,} ids a lookup, {'unary' if unary else 'by the SDK without lanes'}",
        f"{offered:,.0f} a second sent, {answered / SECONDS:,.0f} answered",
        f"it carries {capacity:,.0f}",
        f"{offered / capacity:.1f}x the load",
        f"{LOAD_FACTOR}x",
        offered >= 0.98 * LOAD_FACTOR * capacity,
    )
    yield Figure(
        "its answers",
        f"{answered:,} right",
        f"{outcomes['Overloaded']:,} Overloaded, {outcomes['CANCELLED']:,} dropped by gRPC",
        f"{others + miscounted} wrong or other" + (f" {dict(outcomes)}" if others else ""),
        "0",
        others + miscounted == 0,
    )
    yield Figure(
        "its peak memory in the last third",
        f"{peaks[2]:,.0f} MB",
        f"the first two {peaks[0]:,.0f}, {peaks[1]:,.0f} MB",
        f"{peaks[2] / max(peaks[:2]):.2f}x",
        "1.1x",
        peaks[2] <= 1.1 * max(peaks[:2]),
    )
    served = [seconds for seconds in others_times if math.isfinite(seconds)]
    yield Figure(
        "another client's lookups meanwhile",
        f"median {1e3 * statistics.median(others_times):.0f} ms",
        "",
        f"{len(served)} of {len(others_times)} answered",
        "",
        True,
    )
    yield Figure("its recovery", f"{recovery:.2f} s", "", "", "1 s", recovery <= 1)


def run(device: str) -> Iterator[Figure]:
    with load.processes() as pool:
        for count, unary in ((1024, False), (16_384, False), (16_384, True)):
            yield from overload(pool, device, count, unary)
