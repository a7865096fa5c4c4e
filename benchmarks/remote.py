"""A lookup over gRPC, one at a time, against a stream that only returns as many bytes."""

import contextlib
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator

import grpc
import numpy as np

import hotrows
from benchmarks.bytes_server import ROW_BYTES
from benchmarks.measure import Figure, call_times, micros
from examples.local_server import LocalServer
from hotrows._transport.channel import OPTIONS

ROWS, DIM, SETS = 10_000_000, 64, 512
Exchange = Callable[[bytes], bytes]


@contextlib.contextmanager
def bytes_stream() -> Iterator[Exchange]:
    command = [sys.executable, "-m", "benchmarks.bytes_server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        with grpc.insecure_channel(
            f"127.0.0.1:{int(server.stdout.readline())}", OPTIONS
        ) as channel:
            requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            method: Callable[..., Iterator[bytes]] = channel.stream_stream("/Bytes/Stream")
            replies = method(iter(requests.get, None))

            def exchange(request: bytes) -> bytes:
                requests.put(request)
                return next(replies)

            yield exchange
            requests.put(None)


def compare(table: hotrows.Table, exchange: Exchange, count: int) -> Figure:
    rng = np.random.default_rng(count)
    ids = [rng.choice(ROWS, count, replace=False) for _ in range(SETS)]
    rows = rng.normal(size=(count, DIM)).astype(np.float32)
    table.put(ids[0], rows)
    assert np.array_equal(table[ids[0]], rows)
    requests = [each.tobytes() for each in ids]
    assert len(exchange(requests[0])) == rows.nbytes == count * ROW_BYTES
    time, peer = call_times(
        lambda i: table[ids[i % SETS]],
        lambda i: exchange(requests[i % SETS]),
        repeats=100,
        rounds=20,
    )
    return Figure(
        f"remote lookup of {count:,} ids",
        micros(time),
        f"bytes alone {micros(peer)}",
        f"{time / peer:.2f}x the time",
        "1.3x",
        time / peer <= 1.3,
    )


def run(device: str) -> Iterator[Figure]:
    with (
        LocalServer("--device", device) as server,
        hotrows.connect(server.address, timeout=120) as db,
        bytes_stream() as exchange,
    ):
        table = db.create_table("t", dim=DIM, num_rows=ROWS, init=hotrows.Uniform(-1, 1))
        for count in (64, 1024):
            yield compare(table, exchange, count)
