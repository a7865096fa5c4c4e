"""This command times this build against another on one machine, to show what a change costs.

    pip install --no-deps --target before OTHER_CHECKOUT
    python -m benchmarks.compare before

Each build runs in its own process, with its own servers and tables of a million rows. The builds
alternate in turns of 25 ms, and both are started five times. The result is the median of the turns'
ratios.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hotrows
import hotrows_server
from benchmarks.measure import HEADING, Figure, micros
from examples.local_server import LocalServer

ROWS, DIM, BATCHES = 1 << 20, 64, 64
# The placement of threads and pages moves a process's times by a few percent, so several are timed.
STARTS, TURNS, TURN_SECONDS = 5, 8, 0.025
STRING_BYTES = "bytes a string key"

Work = Callable[[], object]


def _cycling(call: Callable[[Any], object], batches: list[Any]) -> Work:
    cycle = itertools.cycle(batches)
    return lambda: call(next(cycle))


def _fill(db: hotrows.Client, strings: np.ndarray) -> None:
    optimizer, init = hotrows.Adagrad(), hotrows.Normal(0.1)
    db.create_table("dense", dim=DIM, num_rows=ROWS, init=init, optimizer=optimizer)
    db.create_table("half", dim=DIM, num_rows=ROWS, init=init, optimizer=optimizer, dtype="float16")
    db.load("strings", np.ones((ROWS, DIM), np.float32), keys=strings)


def _workloads(stack: contextlib.ExitStack, device: str) -> tuple[dict[str, Work], float]:
    """Return the calls to time, and the bytes that a string key takes besides its row."""
    rng = np.random.default_rng(0)
    strings = np.array([f"user-{number:010}" for number in rng.permutation(ROWS)], object)
    ids = rng.integers(ROWS, size=(BATCHES, 1024))
    gradients = rng.normal(size=(1024, DIM)).astype(np.float32)
    local = stack.enter_context(hotrows_server.open(device=device))
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    server = stack.enter_context(LocalServer("--device", device, "--data", folder))
    clients = {
        "in process": local,
        "by lane": stack.enter_context(hotrows.connect(server.address, timeout=60)),
        "by gRPC": stack.enter_context(hotrows.connect(server.address, timeout=60, lanes=False)),
    }
    _fill(local, strings)
    _fill(clients["by lane"], strings)
    work = {}
    for way, db in clients.items():
        db.wait_ready()
        dense, words = db.table("dense"), db.table("strings")
        assert words.lookup(strings[ids[0]].tolist()).found.all()
        work[f"lookup of 64 integers, {way}"] = _cycling(dense.lookup, list(ids[:, :64].copy()))
        work[f"lookup of 1,024 integers, {way}"] = _cycling(dense.lookup, list(ids))
        work[f"lookup of a list of 1,024 integers, {way}"] = _cycling(dense.lookup, ids.tolist())
        work[f"lookup of 1,024 strings, {way}"] = _cycling(words.lookup, strings[ids].tolist())
        work[f"update of 1,024 rows, {way}"] = _cycling(
            functools.partial(dense.update, grads=gradients), list(ids)
        )
    dense, half = local.table("dense"), local.table("half")
    work["lookup of 1,024 integers as float16, in process"] = _cycling(
        functools.partial(dense.lookup, dtype="float16"), list(ids)
    )
    work["update of 1,024 float16 rows, in process"] = _cycling(
        functools.partial(half.update, grads=gradients), list(ids)
    )
    assert clients["by lane"].transport == "lane"
    info = local.table("strings").info()
    return work, (info.host_bytes + info.device_bytes - info.row_bytes) / ROWS


def _median_micros(work: Work) -> float:
    times, until = [], time.perf_counter() + TURN_SECONDS
    while (began := time.perf_counter()) < until:
        work()
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times)


def _serve_timings(device: str) -> None:
    """Time each workload that is named on standard input."""
    with contextlib.ExitStack() as stack:
        work, string_bytes = _workloads(stack, device)
        print(json.dumps([hotrows.__file__, list(work), string_bytes]), flush=True)
        for line in sys.stdin:
            print(_median_micros(work[line.strip()]), flush=True)


class _BuildProcess(contextlib.AbstractContextManager["_BuildProcess"]):
    """A `_BuildProcess` is a child process that imports one build and times its workloads."""

    def __init__(self, device: str, path: str | None) -> None:
        paths = filter(None, [path and os.path.abspath(path), os.environ.get("PYTHONPATH")])
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.compare", "--device", device, "--serve-timings"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def answer(self) -> Any:
        assert self._process.stdout is not None
        return json.loads(self._process.stdout.readline())

    def time(self, name: str) -> float:
        print(name, file=self._process.stdin, flush=True)
        return float(self.answer())


def _measure(device: str, before: str) -> dict[str, list[tuple[float, float]]]:
    """Return each workload's figures, as pairs of this build's and the other's."""
    pairs = defaultdict(list)
    for _ in range(STARTS):
        with _BuildProcess(device, None) as ours, _BuildProcess(device, before) as theirs:
            (our_file, names, our_bytes), (their_file, _, their_bytes) = (
                ours.answer(),
                theirs.answer(),
            )
            if our_file == their_file:
                sys.exit(f"Both runs import {our_file}. An editable install hides PYTHONPATH.")
            pairs[STRING_BYTES].append((our_bytes, their_bytes))
            for turn, name in itertools.product(range(TURNS + 1), names):
                order = (ours, theirs) if turn % 2 else (theirs, ours)
                times = {timer: timer.time(name) for timer in order}
                if turn:  # The first turn is a warm-up.
                    pairs[name].append((times[ours], times[theirs]))
    return pairs


def _figures(pairs: dict[str, list[tuple[float, float]]]) -> Iterator[Figure]:
    for name, measured in sorted(pairs.items()):
        ours, theirs = np.median(measured, axis=0)
        if name == STRING_BYTES:
            more = ours - theirs
            yield Figure(name, f"{ours:.0f}", f"{theirs:.0f}", f"{more:+.0f}", "+16", more <= 16)
            continue
        loss = 100 * (statistics.median(a / b for a, b in measured) - 1)
        most = 15 if "strings" in name else 3
        yield Figure(name, micros(ours), micros(theirs), f"{loss:+.1f}%", f"+{most}%", loss < most)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare")
    parser.add_argument("before", nargs="?", help="a folder that the other build is installed in")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--serve-timings", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_timings:
        return _serve_timings(options.device)
    if options.before is None:
        parser.error("give the folder of the other build")
    figures = list(_figures(_measure(options.device, options.before)))
    print(HEADING, *figures, sep="\n")
    if not all(figure.met for figure in figures):
        sys.exit("\nSome targets were missed.")


if __name__ == "__main__":
    main()
