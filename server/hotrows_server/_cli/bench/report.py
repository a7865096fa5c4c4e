"""This module shows the progress of `hotrows bench`, and reports its results as text or JSON."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from hotrows_server._cli import common
from hotrows_server._cli.bench.counters import (
    LATE_SECONDS,
    UNSENT,
    Histogram,
    LoadCounters,
    OpCounters,
)
from hotrows_server._cli.bench.workload import Workload
from hotrows_server._cli.common import count_text, seconds_text

# If a sending process uses more than this share of a core, requests wait for it.
_BUSY = 0.8


@contextlib.contextmanager
def progress_bar(workload: Workload) -> Iterator[Callable[..., None]]:
    """Yield a function that shows the elapsed seconds, if known, and the counts so far."""
    total = workload.warmup_seconds + workload.seconds
    bar = progress.Progress(
        progress.TextColumn("{task.description:<11}"),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[counts]}"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("preparing", total=total, counts="")

    def show(seconds: float | None, answered: int, failed: int) -> None:
        if seconds is None or seconds < 0:
            return
        if seconds < workload.warmup_seconds:
            bar.update(task, completed=seconds, description="warming up")
            return
        stage = "measuring" if seconds < total else "finishing"
        counts = f"{answered:,} answered, {failed:,} failed"
        bar.update(task, completed=min(seconds, total), description=stage, counts=counts)

    with bar:
        yield show


def _plural(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def describe(workload: Workload) -> str:
    ids = "uniform" if workload.zipf_exponent is None else f"Zipf {workload.zipf_exponent:g}"
    if workload.clients is None:
        pace = f"{workload.rate:,.10g} requests a second from"
    else:
        pace = f"{_plural(workload.clients, 'client', 'clients')} in"
    return (
        f"{_plural(workload.ids, 'id', 'ids')} a request ({ids}), "
        f"{100 * workload.update_share:g}% updates, "
        f"on {_plural(workload.rows, 'row', 'rows')} of dim {workload.dim:,}\n"
        f"{pace} {_plural(workload.processes, 'process', 'processes')}, for {workload.seconds:g} s "
        f"after {workload.warmup_seconds:g} s of warm-up"
    )


def warning(workload: Workload, generator: dict[str, Any]) -> str | None:
    """Return a warning if the load generator, and not only the server, limited the results."""
    busy = generator["busy_share"] > _BUSY
    advice = "raise --processes if cores are free, or run it on another host"
    cause = f"A sending process was {generator['busy_share']:.0%} busy: {advice}."
    if generator.get("kept_rate", True):
        return f"the generator may have limited these figures. {cause}" if busy else None
    if not busy and generator["waited_for_answers"]:
        cause = (
            "The server fell behind, and the generator stops sending at "
            f"{workload.max_unanswered * workload.processes:,} unanswered requests."
        )
    elif not busy:
        cause = "It was not given a core in time: run it on a host with more to spare."
    return (
        f"the generator did not keep the rate. Of {generator['sent'] + generator['unsent']:,} "
        f"requests, {generator['late']:,} were sent over {seconds_text(LATE_SECONDS)} late, which "
        f"counts as latency, and {generator['unsent']:,} never. {cause}"
    )


def print_figures(
    title: str, workload: Workload, counters: LoadCounters, summary: dict[str, Any]
) -> None:
    console = common.console()
    console.print(f"{title}\n{describe(workload)}\n", soft_wrap=True)
    titles = ("requests/s", "rows/s", *PERCENTILES)
    columns = [Column(title, justify="right", overflow="fold") for title in titles]
    grid = Table(Column("op", overflow="fold"), *columns, box=None, pad_edge=False)
    for op, figures in summary["ops"].items():
        rates = [count_text(figures[f"{what}_per_second"]) for what in ("requests", "rows")]
        times = [
            "failed" if seconds is None and figures["failed"] else seconds_text(seconds)
            for seconds in figures["latency_seconds"].values()
        ]
        grid.add_row(op, *rates, *times)
        if figures["failed"] and figures["answered"]:
            answered = map(seconds_text, figures["answered_latency_seconds"].values())
            grid.add_row(" answered", "", "", *answered, style="dim")
    console.print(grid)
    console.print(f"\n{counters.answered:,} answered, {counters.errors.total():,} failed")
    examples = counters.examples | {UNSENT: "not sent within --timeout of when it was due"}
    for name, count in counters.errors.most_common():
        console.print(f"  {count:,} {name}: {examples[name]}", soft_wrap=True)
    if delay := summary["generator"].get("send_delay_seconds"):
        console.print(
            "Latency is from when a request was due. Sending was late by "
            f"{seconds_text(delay['p50'])} at p50 and {seconds_text(delay['p99'])} at p99."
        )


PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
_MAX_LATE_SHARE = 0.01


def _percentiles(durations: Histogram, failed: int = 0) -> dict[str, float | None]:
    return {name: durations.quantile(share, failed) for name, share in PERCENTILES.items()}


def _op(workload: Workload, counters: OpCounters) -> dict[str, Any]:
    failed, rate = counters.errors.total(), counters.answered_in_time / workload.seconds
    return {
        "answered": counters.latency.count,
        "failed": failed,
        "errors": dict(counters.errors.most_common()),
        "requests_per_second": rate,
        "rows_per_second": rate * workload.ids,
        # A failure ranks as slower than any answer. If failures were timed, a rejection would look
        # like a fast request. If they were left out, timeouts would hide the slowest requests.
        "latency_seconds": _percentiles(counters.latency, failed),
        "answered_latency_seconds": _percentiles(counters.latency),
    }


def _generator(workload: Workload, counters: LoadCounters) -> dict[str, Any]:
    figures = {"busy_share": counters.busy_share}
    if workload.rate is None:
        return figures
    unsent = counters.errors[UNSENT]
    return figures | {
        "kept_rate": not unsent and counters.late <= _MAX_LATE_SHARE * counters.send_delay.count,
        "sent": counters.send_delay.count,
        "late": counters.late,
        "unsent": unsent,
        "waited_for_answers": counters.waited_for_answers,
        "send_delay_seconds": _percentiles(counters.send_delay),
    }


def summarise(workload: Workload, counters: LoadCounters) -> dict[str, Any]:
    """Return a run's results in the form that `--json` prints."""
    return {
        "load": dataclasses.asdict(workload),
        "ops": {op: _op(workload, counts) for op, counts in counters.ops.items()},
        "generator": _generator(workload, counters),
    }
