"""These tests check the load that `hotrows bench` sends, and the figures that it reports."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import hotrows
from hotrows_server._cli.bench import plot
from hotrows_server._cli.bench.counters import Histogram
from hotrows_server._cli.bench.report import summarise
from hotrows_server._cli.bench.run import scratch_table
from hotrows_server._cli.bench.samples import Samples
from hotrows_server._cli.bench.sender import Sender
from hotrows_server._cli.bench.workload import Workload
from hotrows_server._cli.main import main
from support import HoldableServer, T, make, metric, rows_of, until

SMALL = "--rows 100 --dim 4 --ids 8 --warmup 0 --timeout 60"


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command in this process, which saves its start, and `meanwhile` in a thread."""

    def run(server, options, meanwhile=lambda: None):
        words = f"hotrows bench --server {server.address} {SMALL} {options}".split()
        monkeypatch.setattr(sys, "argv", words)
        with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit) as stop:
            other = pool.submit(meanwhile)
            main()
        other.result()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def shared_holdable(device):
    with HoldableServer("--device", device, "--max-queue", "64") as server:
        yield server


@pytest.fixture
def held(shared_holdable):
    """A server that keeps writes in its queue until the test releases them."""
    shared_holdable.hold()
    return shared_holdable


@pytest.mark.parametrize("option", ["", "--no-lanes"])
def test_it_reads_by_lane_unless_told_not_to(bench, server, option):
    before = metric(server, "hotrows_lane_reads_total")
    status, printed, _ = bench(server, f"--duration 0.3 --json {option}")
    assert not status and (json.loads(printed)["transport"] == "lane") == (not option)
    assert (metric(server, "hotrows_lane_reads_total") > before) == (not option)


def requests(server, op):
    return metric(server, "hotrows_request_duration_seconds_count", op=op)


def wait_for_load(server, db):
    """Return the bench's table, once it is being read."""
    until(db.tables, 120)
    (name,) = db.tables()
    until(lambda: metric(server, "hotrows_rows_total", table=name, op="lookup"), 120)
    return db.table(name)


def workload_of(**changes):
    usual = {"rows": 100, "dim": 4, "ids": 8, "zipf_exponent": None, "update_share": 0}
    pace = {"clients": None, "rate": 100, "processes": 1, "warmup_seconds": 0, "seconds": 0.2}
    return Workload(**usual | pace | {"timeout_seconds": 60} | changes)


def send(server, workload, seconds_ago=0, meanwhile=lambda counters: None):
    """Run one `Sender` in this process, as if it had been due a while ago. Return its counters."""

    async def run(name):
        async with hotrows.aio.connect(server.address, timeout=60) as client:
            sender = Sender(await client.table(name), workload, 0)
            begin = time.monotonic() - seconds_ago
            await asyncio.gather(sender.run(begin), asyncio.to_thread(meanwhile, sender.counters))
            return sender.counters

    with (
        hotrows.connect(server.address) as db,
        scratch_table(db, workload_of(), pytest.fail) as name,
    ):
        return asyncio.run(run(name))


def test_clients_count_what_the_server_does_and_touch_no_other_table(
    bench, server, remote, tmp_path, monkeypatch
):
    other = make(remote)
    before = {op: requests(server, op) for op in ("lookup", "update")}
    monkeypatch.setenv("HOTROWS_BENCH_UPDATE_SHARE", "0.5")
    options = f"--clients 3 --processes 2 --duration 1 --json --plot {tmp_path / 'a.svg'}"
    status, out, _ = bench(server, options)
    ops = json.loads(out)["ops"]
    assert status == 0
    for op, figures in ops.items():
        assert figures["answered"] == requests(server, op) - before[op] > 0
        assert 0 <= figures["answered"] - figures["requests_per_second"] <= 3
        assert figures["rows_per_second"] == 8 * figures["requests_per_second"]
        times = list(figures["latency_seconds"].values())
        assert times == sorted(times) and times[0] > 0
        assert f"{op}: {figures['answered']:,} answered" in (tmp_path / "a.svg").read_text()
    assert abs(ops["lookup"]["answered"] - ops["update"]["answered"]) <= 2
    assert remote.tables() == ["T"] and rows_of(other) == T
    assert metric(server, "hotrows_rows_total", table="T", op="lookup") == 0


def test_a_stall_shows_in_the_percentiles_of_a_fixed_rate(bench, held):
    def release():
        until(lambda: metric(held, "hotrows_queue_requests") == 20, 120)
        held.release()  # All were sent, though none was answered.

    status, out, _ = bench(held, "--rate 40 --duration 0.5 --update-share 1 --json", release)
    update = json.loads(out)["ops"]["update"]
    assert (status, update["answered"], update["failed"]) == (0, 20, 0)
    # Each waited at least until the last was due.
    assert update["latency_seconds"]["p50"] > 0.22 and update["latency_seconds"]["p99"] > 0.47


def test_latency_is_from_when_a_request_was_due_and_the_warm_up_is_left_out(server):
    before = requests(server, "lookup")
    workload = workload_of(warmup_seconds=0.1)
    summary = summarise(workload, send(server, workload, seconds_ago=5.3))
    lookup, generator = summary["ops"]["lookup"], summary["generator"]
    assert (lookup["answered"], requests(server, "lookup") - before) == (20, 30)
    assert lookup["latency_seconds"]["p50"] > 5 and lookup["requests_per_second"] == 0
    assert (generator["kept_rate"], generator["late"]) == (False, 20)


def test_a_rate_that_cannot_be_kept_is_said_and_ends(bench, server):
    _, out, errors = bench(server, "--rate 1e9 --duration 0.1 --processes 1 --timeout 0.5")
    assert "the generator did not keep the rate. Of 100,000,000 requests" in errors
    assert re.search(r"^lookup .*( +failed){5}$", out, re.MULTILINE)
    assert re.search(r"99,9\d\d,\d{3} Unsent", out)


def test_overload_is_a_result_and_rejections_are_not_fast_requests(held, tmp_path):
    def release(counters):
        errors = counters.ops["update"].errors
        until(lambda: errors["Overloaded"] + metric(held, "hotrows_queue_requests") == 150)
        held.release()

    workload = workload_of(rate=1000, seconds=0.15, update_share=1)
    counters = send(held, workload, meanwhile=release)
    plot.draw(tmp_path / "a.png", counters, "a title", "a caption")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    update = summarise(workload, counters)["ops"]["update"]
    assert update["errors"] == {"Overloaded": 150 - update["answered"]}
    assert update["latency_seconds"]["p50"] is None
    assert update["answered_latency_seconds"]["p50"] > 0


def test_requests_in_flight_are_bounded_when_none_is_answered(held):
    # As one of 256 processes, it may have 8 in flight.
    workload = workload_of(rate=256_000, processes=256, update_share=1, timeout_seconds=0.2)

    def release(_):
        time.sleep(
            workload.seconds + workload.timeout_seconds + 0.05
        )  # Until the last is too late.
        held.release()

    counters = send(held, workload, meanwhile=release)
    assert counters.answered <= 8 and counters.errors == {"Unsent": 200 - counters.answered}


def test_a_wrong_row_is_a_failure(bench, server, remote):
    def spoil():
        table = wait_for_load(server, remote)
        table.put([7], [table[7] + np.float32([0, 0, 0, 1])])

    error, out, _ = bench(server, "--duration 100", spoil)
    assert re.search(r"wrong row: id 7 has \S+ in column 3", error) and not out
    assert remote.tables() == []


@pytest.mark.parametrize(("number", "sending"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_leaves_no_table_and_no_process(bench, server, remote, number, sending):
    before = set(psutil.Process().children())

    def interrupt():
        until(lambda: set(psutil.Process().children()) - before, 120)
        if sending:
            wait_for_load(server, remote)
        os.kill(os.getpid(), number)

    assert bench(server, "--duration 100 --update-share 0.5", interrupt)[:2] == (128 + number, "")
    assert set(psutil.Process().children()) <= before and remote.tables() == []


def test_a_process_that_dies_ends_the_run(bench, server, remote):
    before = set(psutil.Process().children())

    def kill():
        until(lambda: set(psutil.Process().children()) - before, 120)
        (set(psutil.Process().children()) - before).pop().kill()

    assert "has died" in bench(server, "--duration 100", kill)[0]
    assert set(psutil.Process().children()) <= before and remote.tables() == []


def test_a_table_whose_creation_timed_out_is_removed(remote, monkeypatch):
    def unanswered(*arguments, create=remote.create_table, **settings):
        create(*arguments, **settings)
        raise hotrows.OutcomeUnknown("time ran out")

    monkeypatch.setattr(remote, "create_table", unanswered)
    with (
        pytest.raises(hotrows.OutcomeUnknown, match="did not answer the creation"),
        scratch_table(remote, workload_of(), pytest.fail),
    ):
        pytest.fail("there was no table to use")
    assert remote.tables() == []


def test_a_table_that_cannot_be_removed_is_named(server):
    messages = []
    with (
        hotrows.connect(server.address) as db,
        scratch_table(db, workload_of(), messages.append) as name,
    ):
        db.close()
    assert len(messages) == 1 and f"db.drop_table('{name}')" in messages[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rate nan", "--rate must be"),
        ("--rate 0", "--rate must be"),
        ("--rate 1 --duration 0.5", "less than one request"),
        ("--duration inf", "--duration must be"),
        ("--warmup -1", "--warmup must be"),
        ("--timeout inf", "--timeout must be"),
        ("--update-share 20", "--update-share must be"),
        ("--zipf-exponent nan", "--zipf-exponent must be"),
        ("--ids 0", "--ids must be"),
        ("--clients 0", "--clients must be"),
        ("--dim 20000", "--dim must be"),
        ("--clients 2 --rate 5", "--clients or --rate, not both"),
        ("--clients 2 --processes 3", "more than --clients"),
        ("--distribution uniform --zipf-exponent 1", "does not go with"),
        ("--ids 100000 --dim 1024", "over the server's limit of 256 MiB"),
        ("--rows 100000000000 --dim 1024", "--rows 100,000,000,000 by --dim 1,024: .*free"),
        ("--plot a.jpeg", "must end in .png, .svg or .pdf"),
        ("--plot absent/a.png", "cannot write 'absent/a.png': No such file"),
        ("--plot a.png", "needs matplotlib"),
    ],
)
def test_bad_options_are_named(bench, server, remote, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert re.search(message, bench(server, options)[0])
    assert remote.tables() == [] and not list(tmp_path.iterdir())


def test_checking_a_plots_path_spares_an_earlier_plot(tmp_path):
    (tmp_path / "a.PNG").write_text("earlier")
    plot.check(tmp_path / "a.PNG")
    assert (tmp_path / "a.PNG").read_text() == "earlier"


@pytest.mark.parametrize("exponent", [None, 0.8, 1, 2])
def test_ids_follow_their_distribution(exponent):
    rows = 10_000
    ids = Samples(workload_of(rows=rows, zipf_exponent=exponent), seed=0).ids
    counts = np.bincount(ids, minlength=rows)
    assert len(counts) == rows
    if exponent is None:
        assert counts.min() > 0 and counts.var() == pytest.approx(counts.mean(), rel=0.1)
        return
    weights = np.arange(1, rows + 1.0) ** -exponent
    shares = np.sort(counts)[::-1].cumsum() / len(ids)
    assert shares == pytest.approx(weights.cumsum() / weights.sum(), abs=0.01)
    assert np.ptp(np.argsort(counts)[-10:]) > rows / 2  # The hot rows are not side by side.


def test_percentiles_are_within_half_a_percent_and_never_under():
    seconds = np.random.default_rng(0).lognormal(-7, 2, 2000)
    durations, others = Histogram(), Histogram()
    for number, value in enumerate(seconds):
        (durations if number % 2 else others).add(value)
    durations.merge(others)
    for share in (0.5, 0.9, 0.99, 0.999):
        exact = np.sort(seconds)[round(share * 2000) - 1]
        assert exact <= durations.quantile(share) <= exact * 1.0051
    assert durations.quantile(1) == seconds.max()
    assert durations.quantile(0.5, failed=2000) == seconds.max()
    assert durations.quantile(0.5, failed=2001) is None
