"""These tests check that a benchmark replaces its own section of RESULTS.md, and no other."""

import re
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import benchmarks.tables.cpu
import benchmarks.tables.growth
from benchmarks import results
from benchmarks.__main__ import ON_A_GPU, ON_ANY_DEVICE, main
from benchmarks.measure import Figure
from benchmarks.peers import __main__ as peers
from benchmarks.peers.timing import MAX_PROCESSES, Timings

CPU = results.Machine("cpu", "Some CPU, 2 cores", "torch 1")
GPU = results.Machine("cuda:1", "Some GPU, 16 cores", "torch 2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "RESULTS.md"


def headings(path):
    return re.findall(r"^## (.*)", path.read_text(), re.MULTILINE)


def run_command(monkeypatch, *arguments, main=main):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--device", "cpu", *map(str, arguments)])
    main()


def test_a_section_states_its_hardware_and_command(path):
    results.write_section(path, "gather", GPU, "run it", "| 1 µs |")
    assert path.read_text() == results.PREAMBLE + (
        "\n## gather (cuda)\n\n- Hardware: Some GPU, 16 cores\n- Software: torch 2\n"
        "- Command: `run it`\n\n| 1 µs |\n"
    )


@pytest.mark.parametrize("replaced", range(3))
def test_a_run_replaces_only_its_own_section(path, replaced):
    sections = [("dense", GPU), ("dense", CPU), ("dense_cpu", CPU)]
    for number, (name, machine) in enumerate(sections):
        results.write_section(path, name, machine, "run it", f"body {number}")
    before = path.read_text()
    results.write_section(path, *sections[replaced], "run it", r"new \1")
    assert path.read_text() == before.replace(f"body {replaced}", r"new \1")


def test_another_gpu_replaces_the_section_of_the_first(path):
    results.write_section(path, "gather", GPU, "run it", "old")
    results.write_section(path, "gather", results.Machine("cuda:0", "Other", ""), "run it", "new")
    assert headings(path) == ["gather (cuda)"]
    assert "Some GPU" not in path.read_text()


def test_a_missed_target_is_written_before_the_command_fails(path, monkeypatch):
    figure = Figure("work", "2 µs", "peer 1 µs", "0.5x", "1x", False)
    monkeypatch.setattr(benchmarks.tables.cpu, "run", lambda _: [figure])
    with pytest.raises(SystemExit, match="missed"):
        run_command(monkeypatch, "cpu", "--output", path)
    text = path.read_text()
    assert "`python -m benchmarks cpu --device cpu`" in text
    assert results.describe_machine("cpu").hardware in text
    assert text.endswith("| work | 2 µs | peer 1 µs | 0.5x | 1x | MISSED |\n")


def test_a_benchmark_that_fails_keeps_its_section_and_those_before_it(path, monkeypatch):
    def fail(_):
        yield Figure("partial", "", "", "", "", True)
        raise AssertionError("a wrong row")

    results.write_section(path, "growth", CPU, "run it", "earlier")
    monkeypatch.setattr(
        benchmarks.tables.cpu, "run", lambda _: [Figure("work", "", "", "", "", True)]
    )
    monkeypatch.setattr(benchmarks.tables.growth, "run", fail)
    with pytest.raises(AssertionError, match="a wrong row"):
        run_command(monkeypatch, "cpu", "growth", "--output", path)
    assert headings(path) == ["growth (cpu)", "cpu (cpu)"]
    assert "earlier" in path.read_text() and "partial" not in path.read_text()


@pytest.mark.parametrize("output", [".", "missing/RESULTS.md"])
def test_a_bad_output_path_is_rejected_before_the_run(tmp_path, monkeypatch, capsys, output):
    monkeypatch.setattr(benchmarks.tables.cpu, "run", lambda _: pytest.fail("the benchmark ran"))
    with pytest.raises(SystemExit):
        run_command(monkeypatch, "cpu", "--output", tmp_path / output)
    assert "is not a file in an existing folder" in capsys.readouterr().err


def test_the_comparison_writes_a_section_for_each_part_that_has_figures(path, monkeypatch):
    figures = [Figure("work", "", "", "", "", True)]
    timings = {"Valkey": Timings(np.array([100.0, 200.0]), 1.0)}
    measured = peers.one_table.Results({64: timings}, {MAX_PROCESSES: timings})
    for name in ("valkey_contenders", "redis_py_client", "synchronized_pool"):
        monkeypatch.setattr(peers, name, MagicMock())
    monkeypatch.setattr(peers.one_table, "measure", lambda _: measured)
    monkeypatch.setattr(peers.one_table, "figures", lambda _: figures)
    monkeypatch.setitem(peers.OTHER_PARTS, "criteo", (peers.criteo, lambda _: []))
    monkeypatch.setitem(peers.OTHER_PARTS, "two_cores", (peers.neighbours, lambda _: figures))
    results.write_section(path, "peers criteo", CPU, "run it", "earlier")
    arguments = "one_table", "criteo", "two_cores", "--rounds", 1, "--output", path
    run_command(monkeypatch, *arguments, main=peers.main)
    assert headings(path) == [
        f"peers {part} (cpu)" for part in ("criteo", "one_table", "two_cores")
    ]
    text = path.read_text()
    assert "earlier" in text and "](peers-cpu.png)" in text and "| Valkey | 150 (199) |" in text
    assert "`python -m benchmarks.peers two_cores --device cpu --rounds 1`" in text
    assert path.with_name("peers-cpu.png").read_bytes().startswith(b"\x89PNG")


def test_the_committed_sections_match_the_benchmarks():
    found = headings(results.DEFAULT_PATH)
    names = {*ON_ANY_DEVICE, *ON_A_GPU, *(f"peers {part}" for part in peers.PARTS)}
    assert len(set(found)) == len(found)
    assert {re.sub(r" \((cpu|cuda)\)$", "", heading) for heading in found} == names
