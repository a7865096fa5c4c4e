"""This module defines the options of `hotrows bench`."""

import dataclasses
import enum
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from hotrows import InvalidRequest
from hotrows_server._cli import common
from hotrows_server._cli.bench.workload import Workload

_ZIPF_EXPONENT = 1.05
# One process can send this many requests a second with time to spare.
_RATE_PER_PROCESS = 1000


class Distribution(enum.StrEnum):
    """A `Distribution` is a value of the `--distribution` option."""

    ZIPF = "zipf"
    UNIFORM = "uniform"


def _option(name: str, metavar: str, description: str, default: str | bool = True) -> Any:
    variable = f"HOTROWS_BENCH_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", envvar=variable, metavar=metavar, help=description, show_default=default
    )


def _default_processes(clients: int | None, rate: float | None) -> int:
    wanted = clients or 1
    if rate is not None and math.isfinite(rate):
        wanted = math.ceil(rate / _RATE_PER_PROCESS)
    return max(1, min(wanted, len(os.sched_getaffinity(0)), 256))


@common.with_server_options
def bench(
    target: common.Target,
    ids: Annotated[int, _option("ids", "N", "Ids in a request.")] = 256,
    distribution: Annotated[
        Distribution, _option("distribution", "zipf|uniform", "How ids are drawn.")
    ] = Distribution.ZIPF,
    zipf_exponent: Annotated[
        float | None,
        _option("zipf-exponent", "X", "The larger, the hotter the hot ids.", str(_ZIPF_EXPONENT)),
    ] = None,
    update_share: Annotated[
        float, _option("update-share", "0..1", "The share of updates. The rest are lookups.")
    ] = 0.0,
    clients: Annotated[
        int | None, _option("clients", "N", "Callers that each wait for an answer, then send.", "1")
    ] = None,
    rate: Annotated[
        float | None,
        _option("rate", "N", "In place of --clients: requests a second, timed from when due."),
    ] = None,
    processes: Annotated[
        int | None, _option("processes", "N", "Processes that send.", "up to one a core")
    ] = None,
    duration: Annotated[float, _option("duration", "SECONDS", "How long to measure.")] = 10.0,
    warmup: Annotated[float, _option("warmup", "SECONDS", "How long to send before that.")] = 2.0,
    rows: Annotated[int, _option("rows", "N", "Rows in the table.")] = 1_000_000,
    dim: Annotated[int, _option("dim", "N", "Values in a row.")] = 64,
    lanes: Annotated[
        bool, typer.Option(envvar="HOTROWS_BENCH_LANES", help="Read by lane where there is one.")
    ] = True,
    plot: Annotated[
        Path | None, _option("plot", "FILE", "Draw the latencies in a .png, .svg or .pdf.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Measure a running server under load, on a table that is made for this and then removed."""
    if clients is not None and rate is not None:
        raise InvalidRequest(
            "give --clients or --rate, not both: clients wait for their answers, and a fixed "
            "rate does not"
        )
    if distribution is Distribution.UNIFORM and zipf_exponent is not None:
        raise InvalidRequest("--zipf-exponent does not go with --distribution uniform")
    if distribution is Distribution.ZIPF and zipf_exponent is None:
        zipf_exponent = _ZIPF_EXPONENT
    workload = Workload(
        rows=rows,
        dim=dim,
        ids=ids,
        zipf_exponent=zipf_exponent,
        update_share=update_share,
        clients=1 if clients is None and rate is None else clients,
        rate=rate,
        processes=_default_processes(clients, rate) if processes is None else processes,
        warmup_seconds=warmup,
        seconds=duration,
        timeout_seconds=target.timeout,
    )
    # Imported here, so that the other commands start sooner.
    from hotrows_server._cli.bench.run import run

    run(dataclasses.replace(target, lanes=lanes), workload, plot, as_json)
