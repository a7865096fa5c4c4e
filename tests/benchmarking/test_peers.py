"""These tests check that the comparison with peers runs and verifies replies, but not its speed."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.peers.clients import Contender
from benchmarks.peers.rows import truth
from support import QUICK, ROOT, need_tool


def test_a_wrong_row_stops_it():
    ids, peer = np.array([3, 9]), Contender("a peer", "redis", "")
    peer.check(ids, truth(ids))
    with pytest.raises(AssertionError, match="a peer is wrong"):
        peer.check(ids, truth(ids[::-1]))


@pytest.mark.slow
@pytest.mark.skipif(QUICK, reason="HOTROWS_TEST_QUICK is set, and this runs a whole benchmark")
def test_it_writes_its_table_and_its_plot(tmp_path):
    need_tool("redis-server")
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
    assert {"| hotrows, lane", "| hotrows, gRPC", "| Redis", "| grpc.aio over torch"} < names
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")
