"""This benchmark times a DLRM with 26 tables against torch on the same GPU.

Each table has a million float32 rows. A time is a whole call, from inputs on the host to scores on
the host, over eight sets of uniform ids. The layers are 13-512-256-64 and 415-512-256-1, with TF32
off. torch's inputs are already in pinned memory; hotrows gets plain arrays, and each call builds
its 26 `Lookup`s. With a server, the peer reads rows straight into pinned memory and replays a CUDA
graph. It uses the same transport as the run that it is compared with.

At batch 4,096, hotrows spends about 240 µs on the GPU, 160 µs of it in float32 products that torch
computes too. The rest is host time: Python, and validating 0.85 MB of ids as they are copied to
pinned memory, which the peers skip. Depending on the host, hotrows is 1.5 to 2.2 times as fast as
eager torch, and 35 to 366 µs slower than torch's CUDA graph.

A run by gRPC spends most of its time in gRPC: where a run took 1,240 µs, a pool with an equally
large request took 900 µs. Depending on the host, it is 3.6 to 5.6 times as fast as fetching the
rows by gRPC.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import hotrows
import hotrows_server
from benchmarks.compute.dlrm import DIM, FEATURES, TABLES, Dlrm, export
from benchmarks.gpu import SETS, use_device
from benchmarks.measure import Figure, call_times, micros
from examples.local_server import LocalServer
from hotrows import Lookup, Stack

NAMES, ROWS = [f"t{i}" for i in range(TABLES)], 1_000_000
BATCHES, REMOTE_BATCH = (32, 512, 4096), 512


def serve(db: hotrows.Client, path: Path) -> hotrows.Model:
    for name in NAMES:
        db.create_table(name, dim=DIM, num_rows=ROWS, init=hotrows.Normal(std=0.3))
    return db.load_model("dlrm", path)


class Inputs:
    """`Inputs` holds batches as plain arrays for hotrows, and in pinned memory for torch."""

    def __init__(self, batch: int) -> None:
        random = np.random.default_rng(batch)
        self.dense = random.standard_normal((SETS, batch, FEATURES), np.float32)
        self.ids = random.integers(ROWS, size=(SETS, len(NAMES), batch))
        self.pinned = [
            (torch.from_numpy(dense).pin_memory(), torch.from_numpy(ids).pin_memory())
            for dense, ids in zip(self.dense, self.ids, strict=True)
        ]

    def lookups(self, turn: int) -> list[Lookup]:
        return [Lookup(name, ids) for name, ids in zip(NAMES, self.ids[turn % SETS], strict=True)]

    def run(self, model: hotrows.Model, turn: int) -> NDArray[Any]:
        inputs = {"dense": self.dense[turn % SETS], "sparse": Stack(self.lookups(turn))}
        return model.run(inputs)["score"]


def capture_graph(function: Any, *examples: Any) -> Any:
    """Return the function as a CUDA graph, from tensors on the host to one on the host."""
    static_inputs, graph = [each.cuda() for each in examples], torch.cuda.CUDAGraph()
    function(*static_inputs)
    with torch.cuda.graph(graph):
        out = function(*static_inputs)

    def replay(*inputs: Any) -> Any:
        for static_input, each in zip(static_inputs, inputs, strict=True):
            static_input.copy_(each, non_blocking=True)
        graph.replay()
        return out.cpu()

    return replay


def at_batch(ours: hotrows.Model, theirs: Any, batch: int) -> Iterator[Figure]:
    inputs = Inputs(batch)
    replay = capture_graph(theirs, *inputs.pinned[0])
    calls: tuple[Callable[[int], Any], ...] = (
        functools.partial(inputs.run, ours),
        lambda turn: theirs(*(x.cuda(non_blocking=True) for x in inputs.pinned[turn % SETS])).cpu(),
        lambda turn: replay(*inputs.pinned[turn % SETS]),
    )
    for call in calls[1:]:
        np.testing.assert_allclose(calls[0](1), call(1).numpy(), atol=1e-4)
    run, eager, graph = call_times(*calls, repeats=200)
    work = f"DLRM in process, batch {batch:,}"
    faster = eager / run
    yield Figure(
        work, micros(run), f"eager torch {micros(eager)}", f"{faster:.2f}x", "2x", faster >= 2
    )
    peer, more = f"torch's CUDA graph {micros(graph)}", run - graph
    yield Figure(work, micros(run), peer, f"{more:+,.0f} µs", "+150 µs", more <= 150)


def in_process(device: str, model: Dlrm, path: Path) -> Iterator[Figure]:
    with hotrows_server.open(device=device) as db:
        ours, every = serve(db, path), torch.arange(ROWS, device="cuda")
        tables = [torch.from_dlpack(db.table(name)[every]) for name in NAMES]
        for batch in BATCHES:
            yield from at_batch(ours, functools.partial(model.with_tables, tables), batch)
        inputs, half = Inputs(BATCHES[-1]), db.load_model("half", path, dtype="float16")
        np.testing.assert_allclose(inputs.run(half, 1), inputs.run(ours, 1), atol=1e-2)
        (run,) = call_times(functools.partial(inputs.run, half), repeats=200)
        yield Figure(f"DLRM in float16, batch {BATCHES[-1]:,}", micros(run), "", "", "", True)


def on_a_server(device: str, model: Dlrm, path: Path) -> Iterator[Figure]:
    inputs = Inputs(REMOTE_BATCH)
    # The peer reads straight into pinned memory, and replays a CUDA graph.
    rows = torch.empty(len(NAMES), REMOTE_BATCH, DIM).pin_memory()
    replay = capture_graph(lambda x, z: model(x, z.transpose(0, 1)), inputs.pinned[0][0], rows)

    def fetch_and_score(db: hotrows.Client, turn: int) -> Any:
        lookups = inputs.lookups(turn)
        for lookup, out in zip(lookups, rows.numpy(), strict=True):
            lookup.out = out
        db.read(lookups)
        return replay(inputs.pinned[turn % SETS][0], rows)

    with (
        LocalServer("--device", device) as server,
        hotrows.connect(server.address, timeout=120) as by_lane,
        hotrows.connect(server.address, timeout=120, lanes=False) as by_grpc,
    ):
        serve(by_grpc, path)
        for way, db in (("lane", by_lane), ("gRPC", by_grpc)):
            db.wait_ready()
            ours = functools.partial(inputs.run, db.model("dlrm"))
            theirs = functools.partial(fetch_and_score, db)
            np.testing.assert_allclose(ours(1), theirs(1).numpy(), atol=1e-4)
            run, fetched = call_times(ours, theirs, repeats=100)
            assert db.transport.startswith(way.lower()), db.transport
            work, faster = f"DLRM by {way}, batch {REMOTE_BATCH}", fetched / run
            peer = f"rows by {way}, then torch {micros(fetched)}"
            figure = Figure(work, micros(run), peer, f"{faster:.2f}x", "4x", faster >= 4)
            yield figure if way == "gRPC" else figure._replace(target="", met=True)


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    torch.backends.cuda.matmul.allow_tf32 = False
    model = Dlrm().eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        export(model, path := Path(folder) / "dlrm.onnx")
        yield from in_process(device, model.cuda(), path)
        yield from on_a_server(device, model, path)
