"""These benchmarks time lookups beside a trainer, beside idle connections, and on two cores.

The trainer is four processes that send Adagrad updates of 8,192 ids by lane, to the table that is
read. They first send as fast as they can, to find the server's capacity, and then at half of that
rate. One client reads without a pause.

A server with thousands of connections scans their sockets at most twice a minute, which took 60 ms
on an AMD EPYC. The idle figure is a point or two higher if that scan falls in its few seconds.
"""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator

import numpy as np
import psutil

import hotrows
from benchmarks.measure import Figure, micros
from benchmarks.peers.clients import sdk
from benchmarks.peers.config import COUNTS, Config, by_grpc, by_lane
from benchmarks.peers.rows import DIM, Ids, id_sets
from benchmarks.peers.timing import Timings, interleave, lookups
from examples.local_server import LocalServer
from hotrows._transport.lanes.connecting import Dialler
from hotrows_server._grpc.tuning import allow_many_files

UPDATE_IDS, TRAINERS, IDLE = 8192, 4, 2000
_CONNECT_SECONDS = 0.7  # The trainers get this long to connect.
# These bytes are HTTP/2's preface, an empty SETTINGS frame, and an ACK of the server's settings.
_HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0\0\0\0\4\1\0\0\0\0"


def _train(address: str, sets: Ids, start: float, end: float, interval: float) -> int:
    """Send updates one at a time, on a schedule of `interval` seconds, and return their number."""
    grads, sent = np.random.default_rng(0).normal(size=(UPDATE_IDS, DIM)).astype(np.float32), 0
    with hotrows.connect(address, timeout=120) as db:
        table = db.table("t")
        table.update(sets[0], grads)
        while (due := max(start + sent * interval, time.monotonic())) < end or not sent:
            time.sleep(max(0, due - time.monotonic()))
            table.update(sets[sent % len(sets)], grads)
            sent += 1
    return sent


def _beside_a_trainer(config: Config, server: LocalServer) -> Iterator[Figure]:
    # The updates avoid the rows that are read, so that the reads can still be checked.
    drawn = np.random.default_rng(0).integers(config.rows, size=64 * UPDATE_IDS)
    sets = np.resize(drawn[~np.isin(drawn, config.ids_read())], (32, UPDATE_IDS))
    seconds, rates = 3 * config.turn, []

    def train(rate: float, count: int | None) -> Timings:
        start = time.monotonic() + _CONNECT_SECONDS
        end = start + seconds + 0.2
        runs = [
            config.pool.submit(_train, server.address, sets, start + n / rate, end, TRAINERS / rate)
            for n in range(TRAINERS)
        ]
        time.sleep(_CONNECT_SECONDS)
        reads = read(count) if count else Timings(np.empty(0), 0)
        rates.append(sum(run.result() for run in runs) / (end - start))
        return reads

    def read(count: int) -> Timings:
        return lookups(by_lane(server), id_sets(config.rows, count), seconds)

    for _ in range(2):
        train(np.inf, None)
    most = max(rates)
    for count in COUNTS[:2]:
        rates.clear()
        ways = {
            "alone": functools.partial(read, count),
            "beside": functools.partial(train, most / 2, count),
        }
        alone, beside = (each.p99 for each in interleave(ways, config.rounds).values())
        yield Figure(
            f"p99 of {count:,} ids by lane, beside {np.mean(rates):,.0f} updates a second "
            f"(it can take {most:,.0f})",
            micros(beside),
            f"alone {micros(alone)}",
            f"{beside - alone:+,.0f} µs",
            "+200 µs",
            beside - alone < 200,
        )


@contextlib.contextmanager
def _idle_connections(server: LocalServer) -> Iterator[None]:
    allow_many_files()
    host, port = server.address.split(":")
    with contextlib.ExitStack() as stack, sdk(server.address, True) as db:
        connection = db._body._transport._connection  # type: ignore[attr-defined]
        dialler, offer = Dialler(connection.endpoint), connection.lanes().pool._offer
        for _ in range(IDLE):
            stack.enter_context(dialler.dial(offer))
            plain = stack.enter_context(socket.create_connection((host, int(port)), 10))
            plain.sendall(_HTTP2_HELLO)
            plain.recv(1024)
        yield


def _idle_share(server: LocalServer, seconds: float, work: str) -> Figure:
    family = [owner := psutil.Process(server.process.pid), *owner.children()]
    for process in family:
        process.cpu_percent()
    time.sleep(seconds)
    used = sum(process.cpu_percent() for process in family)
    return Figure(work, "", "", f"{used:.1f}% of a core", "2%", used < 2)


def _beside_idle_connections(config: Config, server: LocalServer) -> Iterator[Figure]:
    sets, quiet = id_sets(config.rows, 64), 25 * config.turn
    with sdk(server.address, True):
        yield _idle_share(server, quiet, "idle, with a lane open")
    contenders = by_lane(server), by_grpc(server)
    ways = {each.name: functools.partial(lookups, each, sets, config.turn) for each in contenders}
    before = interleave(ways, config.rounds)
    with _idle_connections(server):
        beside = interleave(ways, 2 * config.rounds)
        connections = f"{IDLE:,} idle lanes and {IDLE:,} idle gRPC connections"
        yield _idle_share(server, quiet, f"idle, with {connections}")
    after = interleave(ways, config.rounds)
    for name, way in zip(ways, ("lane", "gRPC"), strict=True):
        ours, without = beside[name].p50, (before[name].p50 + after[name].p50) / 2
        yield Figure(
            f"64 ids by {way}, beside those",
            micros(ours),
            f"without {micros(without)}",
            f"{ours / without:.2f}x the time",
            "1.1x",
            ours <= 1.1 * without,
        )


def figures(config: Config) -> Iterator[Figure]:
    with config.serve() as server:
        yield from _beside_a_trainer(config, server)
        yield from _beside_idle_connections(config, server)


def on_two_cores(config: Config) -> Iterator[Figure]:
    def confine(cores: set[int]) -> None:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    every = os.sched_getaffinity(0)
    confine(set(sorted(every)[:2]))  # The server inherits this affinity.
    try:
        with config.serve() as server:
            for count in COUNTS:
                sets = id_sets(config.rows, count)
                ways = {
                    each.name: functools.partial(lookups, each, sets, config.turn)
                    for each in (by_lane(server), by_grpc(server))
                }
                lane, grpc = (each.p50 for each in interleave(ways, config.rounds).values())
                yield Figure(
                    f"{count:,} ids by lane, with client and server on two cores",
                    micros(lane),
                    f"by gRPC {micros(grpc)}",
                    f"{grpc / lane:.1f}x as fast",
                    "1x",
                    lane < grpc,
                )
    finally:
        confine(every)
