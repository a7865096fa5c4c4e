"""This module exports the request metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotrows_server._metrics.counters import DISCONNECTS, KINDS, OPS, STATUSES, RequestCounters
from hotrows_server._metrics.families import counter_family, histogram_family, summed
from hotrows_server._native import OP_LABELS, LaneServer


class RequestCollector(Collector):
    """A `RequestCollector` sums the counters of the owner, the workers and the lane threads."""

    def __init__(self, own: RequestCounters) -> None:
        self.counters = [own]
        self.lanes: LaneServer | None = None

    def collect(self) -> Iterator[Metric]:
        durations = {op: [each.durations[op].counts() for each in self.counters] for op in OPS}
        sends = {kind: [each.sends[kind].counts() for each in self.counters] for kind in KINDS}
        counts = {
            name: sum(each.count(name) for each in self.counters)
            for name in (*STATUSES, *DISCONNECTS, "streams")
        }
        by_lane = dict.fromkeys(OP_LABELS, 0.0)
        for thread in self.lanes.counts() if self.lanes else ():
            for op, histogram in thread["durations"].items():
                durations[op].append(histogram)
                by_lane[op] += sum(histogram[1])
            for kind, histogram in thread["sends"].items():
                sends[kind].append(histogram)
            for name, (count, _, _) in (thread["errors"] | thread["disconnects"]).items():
                counts[name] += count

        yield histogram_family(
            "hotrows_request_duration_seconds",
            "Time from a request's arrival until its reply is ready to send.",
            "op",
            {op: summed(parts) for op, parts in durations.items()},
        )
        yield histogram_family(
            "hotrows_send_seconds",
            "Time from a reply being ready until it has left.",
            "kind",
            {kind: summed(parts) for kind, parts in sends.items()},
        )
        errors = CounterMetricFamily(
            "hotrows_errors", "Requests that failed.", labels=["status", "error"]
        )
        for name, status in STATUSES.items():
            errors.add_metric([status, name], counts[name])
        yield errors
        disconnects = {reason: counts[reason] for reason in DISCONNECTS}
        yield counter_family(
            "hotrows_disconnects", "Clients that the server disconnected.", "reason", disconnects
        )
        yield counter_family("hotrows_lane_requests", "Requests that came by lane.", "op", by_lane)
        reads = {"answered": by_lane["lookup"] + by_lane["pool"] + by_lane["read"]}
        yield counter_family("hotrows_lane_reads", "Reads that came by lane.", "result", reads)
        yield GaugeMetricFamily("hotrows_streams", "Open gRPC calls.", counts["streams"])
        yield GaugeMetricFamily(
            "hotrows_lanes",
            "Lanes that clients have open.",
            self.lanes.client_lanes if self.lanes else 0,
        )
