"""This module polls a server's metrics, and turns each pair of scrapes into a frame of rates.

Polling continues while the server is down, and after it restarts.
"""

import datetime
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import hotrows

_QUANTILES = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999}
_READS, _WRITES = ("lookup", "pool"), ("put", "update", "delete")
_POLL_OP = "get_metrics"  # The watch's own requests are left out of its figures.

# These labels distinguish each metric's series. A series' key lists their values in this order.
_LABELS = {
    "hotrows_info": ("version", "device", "device_name"),
    "hotrows_request_duration_seconds_bucket": ("op", "le"),
    "hotrows_errors_total": ("error",),
    "hotrows_rows_total": ("table", "op"),
    "hotrows_table_rows": ("table",),
    "hotrows_table_memory_bytes": ("table", "placement"),
    "hotrows_absent_keys_total": ("table",),
    "hotrows_cache_reads_total": ("table", "result"),
}

# prometheus_client's parser would take most of a second for the series of thousands of tables.
_SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')

_Series = dict[tuple[str, ...], float]


class Scrape:
    """A `Scrape` holds the values of a server's metrics at one time."""

    def __init__(self, text: str, at: float) -> None:
        self.at = at
        self.series: dict[str, _Series] = defaultdict(dict)
        for name, labels, value in _SAMPLE.findall(text):
            key: tuple[str, ...] = ()
            if wanted := _LABELS.get(name):
                key = tuple(map(dict(_LABEL.findall(labels)).__getitem__, wanted))
            series = self.series[name]
            series[key] = series.get(key, 0) + float(value)

    def gauge(self, name: str) -> float | None:
        return self.series[name].get(())

    def integer(self, name: str) -> int | None:
        return None if (value := self.gauge(name)) is None else int(value)

    def follows(self, earlier: "Scrape") -> bool:
        """Return whether this scrape and an earlier one come from the same run of the server."""
        started, requests = "process_start_time_seconds", "hotrows_request_duration_seconds_bucket"
        return self.gauge(started) == earlier.gauge(started) and all(
            self.series[requests].get(key, 0) >= count
            for key, count in earlier.series[requests].items()
        )


def _rates(now: Scrape, before: Scrape | None, name: str) -> _Series:
    if before is None:
        return {}
    rates = {}
    for key, count in now.series[name].items():
        earlier = before.series[name].get(key, 0)
        # A count falls when its table is dropped and made again.
        rates[key] = (count - earlier if count >= earlier else count) / (now.at - before.at)
    return rates


def _quantile(share: float, buckets: list[tuple[float, float]]) -> float:
    """Interpolate as Prometheus's histogram_quantile does, so that this agrees with a dashboard."""
    rank, low, below = share * buckets[-1][1], 0.0, 0.0
    for high, within in buckets[:-1]:
        if within >= rank:
            return low + (high - low) * (rank - below) / (within - below)
        low, below = high, within
    return low


def _ops(now: Scrape, before: Scrape | None) -> dict[str, Any]:
    histograms = defaultdict(list)
    for (op, bound), rate in _rates(now, before, "hotrows_request_duration_seconds_bucket").items():
        histograms[op].append((float(bound), rate))
    ops = {}
    for op, buckets in histograms.items():
        buckets.sort()
        if op != _POLL_OP and buckets[-1][1]:
            latency = {name: _quantile(share, buckets) for name, share in _QUANTILES.items()}
            ops[op] = {"requests_per_second": buckets[-1][1], "latency_seconds": latency}
    return ops


def _share(part: float, whole: float) -> float | None:
    return min(part / whole, 1.0) if whole else None


def _tables(now: Scrape, before: Scrape | None) -> list[dict[str, Any]]:
    moved = _rates(now, before, "hotrows_rows_total")
    absent = _rates(now, before, "hotrows_absent_keys_total")
    cached = _rates(now, before, "hotrows_cache_reads_total")
    memory = now.series["hotrows_table_memory_bytes"]
    tables = []
    for (name,), size in now.series["hotrows_table_rows"].items():
        read, written = (sum(moved.get((name, op), 0) for op in ops) for ops in (_READS, _WRITES))
        hits, misses = (cached.get((name, result), 0) for result in ("hit", "miss"))
        tables.append(
            {
                "name": name,
                "size": int(size),
                "device_bytes": int(memory.get((name, "device"), 0)),
                "host_bytes": int(memory.get((name, "host"), 0)),
                "rows_read_per_second": read if before else None,
                "rows_written_per_second": written if before else None,
                "absent_share": _share(absent.get((name,), 0), read),
                "cache_hit_share": _share(hits, hits + misses),
            }
        )
    return tables


def figures(now: Scrape, before: Scrape | None) -> dict[str, Any]:
    """Return the figures that `--json` prints. Without an earlier scrape there are no rates."""
    version, device, device_name = next(iter(now.series["hotrows_info"]))
    errors = _rates(now, before, "hotrows_errors_total")
    return {
        "interval_seconds": now.at - before.at if before else None,
        "server_version": version,
        "device": device,
        "device_name": device_name,
        "memory_free_bytes": now.integer("hotrows_device_memory_free_bytes"),
        "memory_total_bytes": now.integer("hotrows_device_memory_total_bytes"),
        "gpu_utilization_share": now.gauge("hotrows_gpu_utilization_ratio"),
        "gpu_temperature_celsius": now.gauge("hotrows_gpu_temperature_celsius"),
        "queue_requests": now.integer("hotrows_queue_requests"),
        "queue_limit_requests": now.integer("hotrows_queue_limit_requests"),
        "errors_per_second": {name: rate for (name,), rate in errors.items() if rate},
        "ops": _ops(now, before),
        "tables": _tables(now, before),
    }


Frame = dict[str, Any]


def frames(db: hotrows.Client, address: str, interval: float) -> Iterator[Frame]:
    """Yield a frame at once, and then one each interval."""
    last: Scrape | None = None
    was_down, restarted_at = False, None
    while True:
        began = time.monotonic()
        try:
            text = db._metrics()
        except (hotrows.Unavailable, hotrows.Timeout, hotrows.Overloaded) as error:
            was_down = True
            yield {"time": _clock(), "server": address, "up": False, "error": str(error)}
        else:
            now = Scrape(text, time.monotonic())
            if last is not None and not now.follows(last):
                last, restarted_at = None, _clock()
            about = {"time": _clock(), "server": address, "up": True, "restarted_at": restarted_at}
            # A rate that spans an outage would not describe the last interval.
            yield about | figures(now, None if was_down else last)
            last, was_down = now, False
        # There is always a pause, so that a slow server is not polled continuously.
        time.sleep(max(began + interval - time.monotonic(), interval / 2))


def _clock() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")
