"""These tests check the figures and the layout of `hotrows status --watch`."""

import contextlib
import io
import json
import os
import pty
import select
import signal
import subprocess

import numpy as np
import pytest
from rich.console import Console

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows_server._cli.main import main
from hotrows_server._cli.watch.frames import Scrape, figures, frames
from hotrows_server._cli.watch.view import Screen
from support import make, until


@contextlib.contextmanager
def watching(server, stdout=subprocess.PIPE, **environment):
    command = [*HOTROWS, "status", "--watch", "--interval", "0.1", "--server", server.address]
    with subprocess.Popen(
        [*command, "--timeout", "60"],
        env=os.environ | environment,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def status(monkeypatch):
    """Runs the command in this process, which saves its start, and returns how it exits."""

    def run(server, options):
        words = f"hotrows status --server {server.address} --timeout 60 {options}".split()
        monkeypatch.setattr("sys.argv", words)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return run


def ends_quietly(process):
    return (process.wait(timeout=60), process.stderr.read()) == (0, "")


def drawn(frame, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(Screen(frame))
    return console.file.getvalue().splitlines()


def test_a_frame_has_what_happened_since_the_last(server, remote):
    dense = make(remote)
    keyed = remote.create_table("keyed", dim=2)
    cached = make(remote, name="cached", placement="host", cache_bytes=1 << 16)
    keyed.put([1], [[1, 2]])
    polled = frames(remote, server.address, 0.01)
    assert next(polled)["tables"][0]["rows_read_per_second"] is None

    dense.update([0, 1, 2], np.ones((3, 2)))
    keyed.lookup([1, 2, 3, 4])
    cached.lookup([0])
    with pytest.raises(hotrows.NotFound):
        remote.table("absent")
    frame = next(polled)

    def count(rate):
        return round(rate * frame["interval_seconds"])

    ops = {op: count(figures["requests_per_second"]) for op, figures in frame["ops"].items()}
    assert ops == {"update": 1, "lookup": 2, "get_table": 1}
    assert {name: count(rate) for name, rate in frame["errors_per_second"].items()} == {
        "NotFound": 1
    }
    tables = {table["name"]: table for table in frame["tables"]}
    assert count(tables["T"]["rows_written_per_second"]) == 3
    assert (tables["T"]["size"], tables["T"]["device_bytes"]) == (4, 32)
    assert count(tables["keyed"]["rows_read_per_second"]) == 4
    assert tables["keyed"]["absent_share"] == pytest.approx(0.75)
    assert tables["keyed"]["cache_hit_share"] is None
    assert tables["cached"]["cache_hit_share"] in (0, 1) and tables["cached"]["host_bytes"] == 32

    # A table that is made again starts its counts again.
    remote.drop_table("keyed")
    remote.create_table("keyed", dim=2).lookup([1])
    frame = next(polled)
    assert count(frame["tables"][-1]["rows_read_per_second"]) == 1
    assert frame["restarted_at"] is None


def test_percentiles_are_of_the_interval_alone():
    def reading(at, *counts):
        lines = ['hotrows_info{version="1",device="cpu",device_name="x"} 1']
        for bound, count in zip(("0.001", "0.002", "10.0", "+Inf"), counts, strict=True):
            name = "hotrows_request_duration_seconds_bucket"
            lines.append(f'{name}{{op="pool",le="{bound}"}} {count}')
        return Scrape("\n".join(lines), at)

    before, now = reading(1, 9000, 9000, 9000, 9000), reading(3, 9250, 9750, 9995, 10_000)
    pool = figures(now, before)["ops"]["pool"]
    assert pool["requests_per_second"] == 500
    assert pool["latency_seconds"] == pytest.approx(
        {"p50": 0.0015, "p99": 0.002 + 9.998 * 240 / 245, "p99.9": 10}
    )


def test_watch_continues_when_the_server_goes_away(listen):
    options = "--device", "cpu", *listen
    with LocalServer(*options) as first, hotrows.connect(first.address, timeout=0.3) as db:
        polled = frames(db, first.address, 0.01)
        until(lambda: next(polled)["up"])
        first.stop()
        assert "No answer from" in drawn(next(polled), 80, 24)[0]
        with LocalServer(*options):
            frame = next(frame for frame in polled if frame["up"])
            assert frame["interval_seconds"] is None
            assert "counters were reset" in drawn(frame, 80, 24)[1]
            frame = next(frame for frame in polled if frame.get("interval_seconds"))
            assert frame["ops"] == {} and frame["restarted_at"]


def test_a_small_terminal_shows_the_busiest_tables(server, remote):
    tables = [make(remote, name=f"t{number}") for number in range(39)]
    tables.append(make(remote, name="n" * 128))
    polled = frames(remote, "[bold]x:1[/]:smile:", 0.01)
    next(polled)
    tables[-1].lookup([0, 1, 2])
    tables[30].put([0], [[1, 2]])
    frame = next(polled)
    for width, height in ((40, 10), (60, 12), (80, 24)):
        lines = drawn(frame, width, height)
        assert len(lines) == height and max(map(len, lines)) <= width
        title = next(n for n, line in enumerate(lines) if line.startswith("table"))
        shown = [line.split()[0] for line in lines[title + 1 : -1]]
        assert shown[0].startswith("nnnn") and shown[1] == "t30"
        assert lines[-1] == f"{40 - len(shown)} of 40 tables hidden"
        assert "[bold]x:1[/]:smile:" in lines[0]
    assert not any("hidden" in line for line in drawn(frame, 80, 60))


def test_json_lines_show_no_load_of_its_own(status, server, monkeypatch):
    class Output(io.StringIO):
        def flush(self):
            if self.getvalue().count("\n") == 3 and not lines:
                lines.extend(map(json.loads, self.getvalue().splitlines()))
                signal.raise_signal(signal.SIGTERM)

    lines = []
    monkeypatch.setattr("sys.stdout", Output())
    assert status(server, "--watch --json --interval 0.1") == 0 and len(lines) == 3
    for line in lines:
        assert line["up"] and line["interval_seconds"] > 0 and line["queue_limit_requests"] == 1024
        assert (line["ops"], line["errors_per_second"], line["queue_requests"]) == ({}, {}, 0)


def test_a_pipe_gets_plain_frames_until_it_is_closed(server, remote):
    make(remote, name="n" * 128)
    with watching(server) as process:
        lines = [process.stdout.readline() for _ in range(16)]
        process.stdout.close()
        assert ends_quietly(process)
    assert sum(line.split()[:4] == ["n" * 128, "4", "32", "bytes"] for line in lines) >= 1
    assert sum(line.startswith("hotrows ") for line in lines) == 2
    assert "\x1b" not in "".join(lines)


def test_a_terminal_is_put_back_on_ctrl_c(server):
    ours, theirs = pty.openpty()
    seen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return text in seen

    with watching(server, stdout=theirs, TERM="xterm") as process:
        until(lambda: shows(b"No requests."), 120)
        process.send_signal(signal.SIGINT)
        until(lambda: shows(b"\x1b[?1049l") and shows(b"\x1b[?25h"))  # The screen and the cursor.
        assert ends_quietly(process)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--watch --interval nan", "--interval must be"),
        ("--watch --interval 0", "--interval must be"),
        ("--interval 2", "--interval needs --watch"),
    ],
)
def test_a_bad_interval_is_named(status, server, options, message):
    assert message in status(server, options)


def test_a_rejected_token_ends_it(status, monkeypatch):
    monkeypatch.setenv("HOTROWS_TOKEN", "w" * 32)
    with LocalServer("--device", "cpu", HOTROWS_TOKEN="r" * 32) as server:
        error = status(server, "--watch")
    assert error.startswith("error: ") and "token" in error
