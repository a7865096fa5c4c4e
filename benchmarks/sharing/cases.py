"""This module selects the cases of a benchmark, and keeps one failure from losing the others."""

import contextlib
import os
import re
import time
import traceback
from collections.abc import Iterable, Iterator

import hotrows
from benchmarks.measure import Figure
from examples.local_server import LocalServer

CASES_VARIABLE = "HOTROWS_BENCH_CASES"
SIZE_DIVISOR = 1  # Only the tests change this, to run every case quickly.


def scaled(count: int) -> int:
    return max(1, count // SIZE_DIVISOR)


def timeout_on(device: str) -> float:
    """Return the seconds after which a request fails its case."""
    return 120 if device == "cpu" else 15


def is_selected(name: str) -> bool:
    return re.search(os.environ.get(CASES_VARIABLE, ""), name) is not None


def partial_run_note() -> Iterator[str]:
    if pattern := os.environ.get(CASES_VARIABLE):
        yield f"This is a partial run, with `{CASES_VARIABLE}='{pattern}'`."


def reporting_failure(name: str, figures: Iterable[Figure]) -> Iterator[Figure]:
    """Yield a case's figures. If the case raises an error, end with a row that is missed."""
    began = time.monotonic()
    try:
        yield from figures
    except Exception as error:
        traceback.print_exc()
        seconds = time.monotonic() - began
        yield Figure(name, f"failed after {seconds:.1f} s", "", type(error).__name__, "", False)


def connect(address: str, device: str) -> hotrows.Client:
    db = hotrows.connect(address, timeout=timeout_on(device))
    db.wait_ready()  # This also waits for the first lane.
    return db


@contextlib.contextmanager
def serving(device: str, *options: str) -> Iterator[tuple[LocalServer, hotrows.Client]]:
    """Yield a new server and a client of it."""
    with LocalServer("--device", device, *options) as server:
        try:
            with connect(server.address, device) as db:
                yield server, db
        finally:
            server.process.kill()  # A kill waits neither for a stuck request nor for a snapshot.


def millis(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f} ms" if abs(seconds) < 0.1 else f"{1e3 * seconds:,.0f} ms"
