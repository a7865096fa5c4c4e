"""This module drives one run of `hotrows bench`, on a temporary table that it then removes."""

import contextlib
import json
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

import hotrows
from hotrows._common.formatting import format_bytes
from hotrows_server._cli import common
from hotrows_server._cli.bench import plot, processes, report
from hotrows_server._cli.bench.counters import LoadCounters
from hotrows_server._cli.bench.samples import INIT
from hotrows_server._cli.bench.workload import Workload


@contextlib.contextmanager
def _deferring_signals() -> Iterator[Callable[[], None]]:
    """Record signals instead of acting on them, and yield a function that exits if one has come.

    Otherwise an exception could come between creating a table or a process and noting that it must
    be removed, and a second Ctrl-C would interrupt the removal.
    """
    caught: list[int] = []

    def check() -> None:
        if caught:
            raise typer.Exit(128 + caught[0])

    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    check()


def _check_size(workload: Workload, limit: int) -> None:
    if workload.message_bytes > limit:
        raise hotrows.InvalidRequest(
            f"--ids {workload.ids:,} at --dim {workload.dim:,} makes messages of "
            f"{format_bytes(workload.message_bytes)}, over the server's limit of "
            f"{format_bytes(limit)}; lower either, or raise the server's --max-message-mib"
        )


def _measure(
    db: hotrows.Client, target: common.ServerTarget, workload: Workload, leftovers: list[str]
) -> LoadCounters:
    with (
        _deferring_signals() as check_signals,
        report.progress_bar(workload) as show,
        scratch_table(db, workload, leftovers.append) as table,
    ):

        def tick(seconds: float | None, done: processes.RequestCounts) -> None:
            check_signals()
            show(seconds, *done)

        try:
            return processes.run(target.connect_aio, table, workload, tick)
        except hotrows.NotFound:
            raise hotrows.NotFound(
                f"table '{table}' went away during the run: the server restarted, or someone "
                "dropped it"
            ) from None


def run(
    target: common.ServerTarget, workload: Workload, plot_path: Path | None, as_json: bool
) -> None:
    if plot_path is not None:
        plot.check(plot_path)
    leftovers: list[str] = []
    with target.connect() as db:
        state = db._status(timeout=workload.setup_seconds)
        _check_size(workload, state.max_message_bytes)
        db.wait_ready(timeout=workload.setup_seconds)
        try:
            counters = _measure(db, target, workload, leftovers)
        finally:
            for message in leftovers:
                print(f"error: {message}", file=sys.stderr)
        transport = db.transport

    summary = report.summarise(workload, counters)
    title = f"hotrows {state.server_version} on {state.device} ({state.device_name})"
    if as_json:
        about = {name: getattr(state, name) for name in ("server_version", "device", "device_name")}
        source = {"server": target.address, "transport": transport}
        print(json.dumps(source | about | summary, indent=2), flush=True)
    else:
        heading = f"{title}, at {target.address}; calls go by {transport}"
        report.print_figures(heading, workload, counters, summary)
    if warning := report.warning(workload, summary["generator"]):
        print(f"warning: {warning}", file=sys.stderr)
    if not counters.answered:
        raise hotrows.Error("no request was answered")
    if plot_path is not None:
        caption = report.describe(workload)
        if warning:  # The plot may be shared without the printed warning.
            caption += f"\nWarning: {warning.partition('.')[0]}"
        plot.draw(plot_path, counters, title, caption)
    if leftovers:
        raise typer.Exit(1)


# Any server fills a new table faster than this. `--timeout` alone suits only one small request.
_BYTES_PER_SECOND = 10 << 20
_REMOVAL_SECONDS = 30


@contextlib.contextmanager
def scratch_table(
    db: hotrows.Client, workload: Workload, left_behind: Callable[[str], None]
) -> Iterator[str]:
    """Create a temporary table, yield its name, and drop it afterwards.

    A failure to drop it is passed to `left_behind` and not raised, so that it hides no other error.
    """
    name, rows, dim = f"bench-{secrets.token_hex(6)}", workload.rows, workload.dim
    timeout = workload.setup_seconds + workload.table_bytes / _BYTES_PER_SECOND
    may_exist = True
    try:
        try:
            db.create_table(name, dim=dim, num_rows=rows, init=INIT, timeout=timeout)
        except hotrows.OutcomeUnknown:
            raise hotrows.OutcomeUnknown(
                f"the server did not answer the creation of table '{name}'; see that it is "
                "running, and raise --timeout or lower --rows"
            ) from None
        except hotrows.Error as error:
            may_exist = False
            raise type(error)(
                f"cannot make a table of --rows {rows:,} by --dim {dim:,}: {error}"
            ) from None
        yield name
    finally:
        if may_exist:
            try:
                # This fails sooner than the drop would if the server has gone.
                db.wait_ready(timeout=workload.setup_seconds)
                # Changes to tables run one at a time, so the drop waits for a creation that is
                # still running.
                db.drop_table(name, timeout=timeout + _REMOVAL_SECONDS)
            except hotrows.NotFound:
                pass
            except hotrows.Error as error:
                left_behind(
                    f"table '{name}' may be left on the server; remove it with "
                    f"db.drop_table('{name}'). Removing it failed: {error}"
                )
