"""This benchmark measures lookups of one table: one client's latency, and many clients' throughput.

Lookups use uniform ids, the blocking SDK and an `--in-memory` server. By default, each contender
takes four turns, of 0.3 s for latency and 0.9 s for throughput. The replies before a turn and its
last reply are compared with the expected rows; for "bytes alone", only their size is checked. With
six workers, each client process has four asyncio callers with a connection each. Otherwise it has
one caller.

Valkey holds only the rows that are read. It runs twice: on one thread, and with as many I/O threads
as the lanes have, but at least two. One of its clients is redis-py with hiredis, which sends one
`MGET` and joins the values into an array. The other is our own, in C++, which pipelines `MGET`s of
128 keys and copies the values straight into the array. Each target is judged against the fastest of
Valkey's rows. In a trial of 1,024 ids on one thread of an AMD EPYC, the C++ client took 455 µs, a C
client on hiredis 575 µs, redis-py 1,275 µs, and Valkey GLIDE 1,672 µs.

The clients of the gRPC peers use one long-lived stream of grpcio's public API, as the SDK does.

A lookup by lane spends most of its time in Linux's TCP. Of 57 µs for 64 ids on an H100's host,
14 µs passed in the server between request and reply, 13 µs of them in the launch and on the GPU.
Sending took 11 µs, and the rest was the client's wake-up and its Python.

A lookup by gRPC spends most of its time in hand-offs between threads. Compared with "bytes alone",
hotrows adds a launch, a copy of the rows, and Python at both ends, which runs on caches that each
hand-off leaves cold. A spinning event loop would save only 6%.

Workers are bound by CPU time. A lookup of 1,024 ids takes 430 µs of it, against 175 µs for "bytes
alone": 200 against 100 in the worker, which must receive the rows before it can send them, 145
against 75 in the client, and 75 in the owner. The peer sends one buffer that never leaves the CPU's
cache. Keeping the rows in memory shared with the workers would save one copy.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.measure import Figure, micros
from benchmarks.peers.clients import Contender
from benchmarks.peers.config import COUNTS, Config, at_least, by_grpc, by_lane
from benchmarks.peers.rows import id_sets
from benchmarks.peers.servers import grpc_peer
from benchmarks.peers.timing import MAX_PROCESSES, Timings, concurrent_lookups, interleave, lookups

WORKERS, CALLERS, BATCH = 6, 4, 1024
_PROCESSES = 1, 2, 4, MAX_PROCESSES
_BYTES, _BYTES_WITH_WORKERS = "gRPC, bytes alone", f"bytes alone, {WORKERS} workers"
_WITH_WORKERS = f"hotrows, gRPC, {WORKERS} workers"


class Results(NamedTuple):
    """`Results` holds the timings of every contender, with its name as the inner key."""

    latency: dict[int, dict[str, Timings]]  # The outer key is the number of ids.
    load: dict[int, dict[str, Timings]]  # The outer key is the number of client processes.


def rows_a_second(timed: Timings) -> str:
    return f"{timed.rate * BATCH / 1e6:.3g} M"


def measure(config: Config) -> Results:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        config.fill_valkeys(config.ids_read())
        server, with_workers = enter(config.serve()), enter(config.serve("--workers", str(WORKERS)))
        torch = enter(grpc_peer(config.device, str(config.rows)))
        single = [
            by_lane(server),
            by_grpc(server),
            *config.valkeys,
            Contender("grpc.aio over torch", "torch", torch),
            Contender(_BYTES, "bytes", enter(grpc_peer())),
        ]
        bytes_workers = enter(grpc_peer(processes=WORKERS))
        multiprocess = [
            Contender(_WITH_WORKERS, "grpc", with_workers.address, CALLERS),
            Contender(_BYTES_WITH_WORKERS, "bytes", bytes_workers, CALLERS),
        ]
        results = Results({}, {})
        for count in COUNTS:
            sets = id_sets(config.rows, count)
            ways = {
                each.name: functools.partial(lookups, each, sets, config.turn) for each in single
            }
            results.latency[count] = interleave(ways, config.rounds)
        for busy in _PROCESSES:
            load = functools.partial(concurrent_lookups, config.pool, busy)
            ways = {
                each.name: functools.partial(load, each, config.rows, BATCH, 3 * config.turn)
                for each in single + multiprocess
            }
            results.load[busy] = interleave(ways, config.rounds if busy == MAX_PROCESSES else 1)
    return results


def _valkeys(timings: dict[str, Timings]) -> list[Timings]:
    return [each for name, each in timings.items() if name.startswith("Valkey")]


def figures(results: Results) -> Iterator[Figure]:
    targets = {"lane": {64: 2.5, 1024: 15, 16_384: 20}, "gRPC": {1024: 2.5, 16_384: 4}}
    for way, by_count in targets.items():
        for count, target in by_count.items():
            ours = results.latency[count][f"hotrows, {way}"].p50
            valkey = min(each.p50 for each in _valkeys(results.latency[count]))
            work = f"{count:,} ids by {way}"
            yield at_least(work, micros(ours), f"Valkey {micros(valkey)}", valkey / ours, target)

    for count in COUNTS[:2]:
        grpc, bare = (results.latency[count][name].p50 for name in ("hotrows, gRPC", _BYTES))
        work, peer = f"{count:,} ids by gRPC", f"bytes alone {micros(bare)}"
        yield Figure(
            work, micros(grpc), peer, f"{grpc / bare:.2f}x the time", "1.3x", grpc <= 1.3 * bare
        )

    loads = results.load[MAX_PROCESSES]
    lane, with_workers = loads["hotrows, lane"], loads[_WITH_WORKERS]
    bytes_workers = loads[_BYTES_WITH_WORKERS]
    valkey_load = max(_valkeys(loads), key=lambda each: each.rate)
    for work, load, target in (("lane", lane, 40), (f"gRPC, {WORKERS} workers", with_workers, 10)):
        peer, ratio = f"Valkey {rows_a_second(valkey_load)}", load.rate / valkey_load.rate
        yield at_least(f"rows a second by {work}", rows_a_second(load), peer, ratio, target)
    yield Figure(
        "the same",
        rows_a_second(with_workers),
        f"bytes alone {rows_a_second(bytes_workers)}",
        f"{(share := with_workers.rate / bytes_workers.rate):.0%}",
        "65%",
        share >= 0.65,
    )
