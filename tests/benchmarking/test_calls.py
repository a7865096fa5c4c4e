"""These tests check that the benchmark of calls runs and judges correctly, but not its speed."""

import asyncio

import pytest

import hotrows_server
from benchmarks.interfaces import calls, cases, latency, rounds
from benchmarks.interfaces.setup import INTERFACES
from benchmarks.measure import print_table
from hotrows_server._native import tls_library
from support import need_tool

BY_NAME = {interface.name: interface for interface in INTERFACES}
TIMES = {"in process": 40, "CPU in process": 140, "socket": 100, "TLS socket": 200}
TIMES |= {"append and sync": 400}


def cell(call, interface, micros, transport="lane"):
    return latency.Cell(call, BY_NAME[interface], TIMES | {interface: micros}, transport)


@pytest.mark.parametrize(
    "interface, limit", [("asyncio", 250), ("TLS", 400), ("log", 750), ("CPU server", 350)]
)
def test_each_interface_has_its_own_limit(interface, limit):
    assert cell("put", interface, limit).met
    assert not cell("put", interface, limit + 1).met


def test_the_worst_ratio_comes_first():
    cells = [cell("a", "blocking", 200), cell("a", "TLS", 300), cell("b", "blocking", 500)]
    rows = [(figure.work, figure.result, figure.met) for figure in latency.ranking(cells)]
    assert rows == [("b: blocking", "2.00x", False), ("a: blocking", "0.80x", True)]


def test_a_fast_call_that_left_its_lane_misses_its_target():
    figures = list(latency.verdicts([cell("a", "TLS", 1, "grpc: no OpenSSL")]))
    assert [figure.met for figure in figures] == [False, False]
    assert "no OpenSSL" in figures[1].result


def test_a_wrong_write_stops_it():
    case = cases.put(4)._replace(send=lambda h, ids, rows: h.trained.put(ids, 2 * rows))
    with hotrows_server.open(device="cpu") as db:
        trained = db.create_table("trained", dim=cases.DIM, num_rows=cases.ROWS)
        handles = cases.Handles(*[trained] * len(cases.Handles._fields))
        with pytest.raises(AssertionError, match="Not equal"):
            asyncio.run(cases.checked_call(case, handles, case.draw()))


@pytest.mark.slow
def test_it_times_the_selected_calls_through_every_interface(monkeypatch):
    need_tool("openssl")
    monkeypatch.setenv(calls.CALLS_VARIABLE, "^(lookup|delete) of 1$|separate|26 x 1$")
    monkeypatch.setattr(rounds, "ROUNDS", 1)
    text, figures = print_table(calls.run("cpu"))
    assert "This is a partial run" in text
    rows = [line.split(" | ") for line in text.splitlines()]
    (heading,) = (row for row in rows if row[0] == "| call")
    (delete,) = (row for row in rows if row[0] == "| delete of 1")
    assert {"in process", "TLS socket", "append and sync", "asyncio TLS", "log"} < set(heading)
    assert len(delete) == len(heading) and all(delete)
    by_work = {figure.work: figure for figure in figures}
    assert {"every call: asyncio", cases.SEPARATE_OPS, cases.ONE_FEATURES} < by_work.keys()
    by_lane = by_work["calls that went by lane"]
    assert by_lane.met == bool(tls_library()), by_lane
