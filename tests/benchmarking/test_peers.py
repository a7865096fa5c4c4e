"""These tests check that the comparison with peers runs and verifies replies, but not its speed."""

import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

from benchmarks.peers import one_table
from benchmarks.peers.clients import Contender
from benchmarks.peers.compiled_client import built_library, compiled_client
from benchmarks.peers.config import COUNTS
from benchmarks.peers.rows import truth
from benchmarks.peers.servers import fill_valkey, valkey_server
from benchmarks.peers.timing import MAX_PROCESSES, Timings
from support import QUICK, ROOT, need_tool


def test_a_wrong_row_stops_it():
    ids, peer = np.array([3, 9]), Contender("a peer", "redis-py", "")
    peer.check(ids, truth(ids))
    with pytest.raises(AssertionError, match="a peer is wrong"):
        peer.check(ids, truth(ids[::-1]))


def test_the_compiled_client_reads_keys_of_every_length_and_rejects_an_absent_one():
    need_tool("valkey-server")
    keys = np.array([0, 1, 255, 256, 65_535, 65_536, 2**24 - 1, 2**24, 2**32 - 1])
    with valkey_server(1) as address, built_library() as library:
        fill_valkey(address, keys)
        with compiled_client(library, address) as fetch:
            for count in (1, 128, 129, 5000):
                ids = np.resize(keys, count)
                np.testing.assert_array_equal(fetch(ids), truth(ids))
            with pytest.raises(ConnectionError):
                fetch(np.array([1, 2]))


def test_targets_are_judged_against_the_fastest_valkey():
    timings = defaultdict(lambda: Timings(np.full(1000, 10.0), 0.01))
    for name, micros in (("Valkey, a", 400.0), ("Valkey, b", 20.0), ("Valkey, c", 300.0)):
        timings[name] = Timings(np.full(1000, micros), micros / 1000)
    results = one_table.Results(dict.fromkeys(COUNTS, timings), {MAX_PROCESSES: timings})
    against = [each for each in one_table.figures(results) if each.peer.startswith("Valkey")]
    assert {(each.result, each.met) for each in against} == {("2.0x as fast", False)}


@pytest.mark.slow
@pytest.mark.skipif(QUICK, reason="HOTROWS_TEST_QUICK is set, and this runs a whole benchmark")
def test_it_writes_its_table_and_its_plot(tmp_path):
    need_tool("valkey-server")
    page = tmp_path / "RESULTS.md"
    sections = ["peers one_table (cpu)\nold", "peers criteo (cpu)", "peers neighbours (cpu)"]
    sections += ["peers two_cores (cpu)\nold", "gather (cuda)\nz"]
    page.write_text("a\n" + "".join(f"## {section}\n" for section in sections))
    command = [sys.executable, "-m", "benchmarks.peers", "--device", "cpu", "--output", page]
    command += ["--plot", tmp_path / "peers.png"]
    command += ["--rows", "100000", "--turn", "0.02", "--rounds", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert "Traceback" not in done.stderr, done.stderr
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("a", "z") and "old" not in lines
    names = {line.split(" | ")[0] for line in lines}
    assert {"| hotrows, lane", "| hotrows, gRPC", "| Valkey, C++", "| grpc.aio over torch"} < names
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")
