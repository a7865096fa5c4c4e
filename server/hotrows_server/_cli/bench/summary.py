"""A run's figures, as `--json` prints them."""

import dataclasses
from typing import Any

from hotrows_server._cli.bench.counters import UNSENT, Durations, LoadCounters, OpCounters
from hotrows_server._cli.bench.load import Load

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
_MOST_LATE_SHARE = 0.01


def _percentiles(durations: Durations, failed: int = 0) -> dict[str, float | None]:
    return {name: durations.quantile(share, failed) for name, share in PERCENTILES.items()}


def _op(load: Load, tally: OpCounters) -> dict[str, Any]:
    failed, rate = tally.errors.total(), tally.answered_in_time / load.seconds
    return {
        "answered": tally.latency.count,
        "failed": failed,
        "errors": dict(tally.errors.most_common()),
        "requests_per_second": rate,
        "rows_per_second": rate * load.ids,
        # A failure ranks as slower than any answer. Timed, a refusal would pass for a fast
        # request; left out, a timeout would take the tail with it.
        "latency_seconds": _percentiles(tally.latency, failed),
        "answered_latency_seconds": _percentiles(tally.latency),
    }


def _generator(load: Load, tally: LoadCounters) -> dict[str, Any]:
    figures = {"busy_share": tally.busy_share}
    if load.rate is None:
        return figures
    unsent = tally.errors[UNSENT]
    return figures | {
        "kept_rate": not unsent and tally.late <= _MOST_LATE_SHARE * tally.send_delay.count,
        "sent": tally.send_delay.count,
        "late": tally.late,
        "unsent": unsent,
        "waited_for_answers": tally.held_back,
        "send_delay_seconds": _percentiles(tally.send_delay),
    }


def summarise(load: Load, tally: LoadCounters) -> dict[str, Any]:
    return {
        "load": dataclasses.asdict(load),
        "ops": {op: _op(load, counts) for op, counts in tally.ops.items()},
        "generator": _generator(load, tally),
    }
