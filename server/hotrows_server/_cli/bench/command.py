"""This module defines the options of `hotrows bench`."""

import dataclasses
import enum
import functools
import math
import os
from pathlib import Path
from typing import Annotated

from hotrows import InvalidRequest
from hotrows_server._cli import common
from hotrows_server._cli.bench.workload import Workload

_ZIPF_EXPONENT = 1.05
# One process can send this many requests a second with time to spare.
_RATE_PER_PROCESS = 1000

_option = functools.partial(common.option, prefix="HOTROWS_BENCH_")


class Distribution(enum.StrEnum):
    """A `Distribution` is a value of the `--distribution` option."""

    ZIPF = "zipf"
    UNIFORM = "uniform"


def _default_processes(clients: int | None, rate: float | None) -> int:
    needed = clients or 1
    if rate is not None and math.isfinite(rate):
        needed = math.ceil(rate / _RATE_PER_PROCESS)
    return max(1, min(needed, len(os.sched_getaffinity(0)), 256))


@common.with_server_options
def bench(
    target: common.ServerTarget,
    ids: Annotated[int, _option("--ids", "Ids in a request.", "N")] = 256,
    distribution: Annotated[
        Distribution, _option("--distribution", "How ids are drawn.", "zipf|uniform")
    ] = Distribution.ZIPF,
    zipf_exponent: Annotated[
        float | None,
        _option(
            "--zipf-exponent",
            "The larger, the hotter the hot ids.",
            "X",
            show_default=str(_ZIPF_EXPONENT),
        ),
    ] = None,
    update_share: Annotated[
        float, _option("--update-share", "The share of updates. The rest are lookups.", "0..1")
    ] = 0.0,
    clients: Annotated[
        int | None,
        _option(
            "--clients", "Callers that each wait for an answer, then send.", "N", show_default="1"
        ),
    ] = None,
    rate: Annotated[
        float | None,
        _option("--rate", "In place of --clients: requests a second, timed from when due.", "N"),
    ] = None,
    processes: Annotated[
        int | None,
        _option("--processes", "Processes that send.", "N", show_default="up to one a core"),
    ] = None,
    duration: Annotated[float, _option("--duration", "How long to measure.", "SECONDS")] = 10.0,
    warmup: Annotated[float, _option("--warmup", "How long to send before that.", "SECONDS")] = 2.0,
    rows: Annotated[int, _option("--rows", "Rows in the table.", "N")] = 1_000_000,
    dim: Annotated[int, _option("--dim", "Values in a row.", "N")] = 64,
    lanes: Annotated[
        bool, _option("--lanes/--no-lanes", "Send calls by lane where there is one.")
    ] = True,
    plot: Annotated[
        Path | None, _option("--plot", "Draw the latencies in a .png, .svg or .pdf.", "FILE")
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
