"""These tests run the benchmarks of a shared server at tiny sizes, and assert no timings."""

import multiprocessing
import time

import numpy as np
import pytest

from benchmarks.measure import print_table
from benchmarks.sharing import (
    abandoned,
    cases,
    heavy_requests,
    huge_bag,
    isolation,
    many_tables,
    small_calls,
)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(cases, "SIZE_DIVISOR", 500)
    monkeypatch.delenv(cases.CASES_VARIABLE, raising=False)
    for name in ("HEAVY_ALONE_SECONDS", "SMALL_ALONE_SECONDS", "TOGETHER_SECONDS"):
        monkeypatch.setattr(isolation, name, 0.06)


def failures(figures):
    return [figure.work for figure in figures if figure.ours.startswith("failed")]


def test_a_stall_counts_for_every_call_that_it_delays():
    ours, theirs = multiprocessing.Pipe()

    def call(number):
        if number == 0:
            time.sleep(0.1)
            ours.send(time.monotonic())

    with ours, theirs:
        timings = small_calls.pace(call, 100, theirs)
    assert len(timings.due) >= 10
    assert (timings.answered - timings.due)[5] >= 0.049 and timings.longest >= 0.1


def test_only_calls_that_overlap_a_heavy_request_count():
    due = np.arange(6.0)
    timings = small_calls.Timings(due, due, due + 0.5)
    assert timings.during([(0.7, 1.2), (3.4, 4.1)]).due.tolist() == [1, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "benchmark, rows", [(isolation, 40), (huge_bag, 2), (abandoned, 8), (many_tables, 4)]
)
def test_every_case_runs(benchmark, rows):
    _, figures = print_table(benchmark.run("cpu"))
    assert failures(figures) == [] and len(figures) == rows


@pytest.mark.slow
def test_a_wrong_result_fails_its_case_and_no_other(monkeypatch):
    monkeypatch.setenv(cases.CASES_VARIABLE, "^(bag|create)$")
    monkeypatch.setattr(heavy_requests.known_rows, "sums_of", lambda *_: 0)
    text, figures = print_table(isolation.run("cpu"))
    assert failures(figures) == ["bag"] and not figures[0].met
    assert ["create" in figure.work for figure in figures[1:]] == [True] * 3
    assert "This is a partial run" in text
