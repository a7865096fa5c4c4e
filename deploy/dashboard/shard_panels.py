"""This module defines the dashboard's panels for shards, which omit servers that are not shards."""

from .grafana import Line, graph, stat
from .promql import DURATION, LONG_OPS, defined, events, rate, total

# After a reshard, a pod's old series can remain beside its new series. A join fails on such
# duplicates, so topk keeps one series per instance.
INFO = "topk by (instance) (1, hotrows_shard_info)"
SHARD = "{{cluster}} {{shard}}"
NO_SHARDS = "No shard answers"


def of_shards(expr: str) -> str:
    """Label each server's series with its cluster, its shard index and the number of shards."""
    return f"({expr}) * on (instance) group_left (cluster, shard, shards) {INFO}"


def by_shard(expr: str, *labels: str) -> str:
    return total(of_shards(expr), ", ".join(["cluster", "shard", *labels]))


def imbalance(each: str) -> str:
    return defined(f"max by (cluster) ({each}) / avg by (cluster) ({each}) - 1")


HEALTH = f"max by (cluster, shard, shards) ({of_shards('hotrows_healthy')})"
SERVING = f"sum by (cluster, shards) ({HEALTH})"
# The expected number of shards is a label. To compare it with the number of shards that are
# serving, count_values turns that number into a label too.
WHOLE = f'count_values by (cluster) ("shards", {SERVING})'
COUNTED = f'count_values by (cluster, shards) ("serving", {SERVING})'

ROWS = by_shard("hotrows_table_rows")
IDS = by_shard(rate("hotrows_rows_total", "instance"))
BUCKETS = by_shard(rate(f'{DURATION}_bucket{{op!~"{LONG_OPS}"}}', "instance, le"), "le")

SHARDS: list[Line] = [
    [
        stat(
            "Shards up",
            "The number of shards that are serving in each cluster. Every write needs all the "
            "shards.",
            "none",
            f"{COUNTED} and on (cluster, shards) {WHOLE} or 0 * {COUNTED}",
            colors={None: "red", 1: "green"},
            name="{{cluster}}: {{serving}} of {{shards}}",
            empty=NO_SHARDS,
        ),
    ],
    [
        graph(
            "Serving, by shard",
            "This is 1 while a shard is serving, and 0 while it is recovering or stopping. A gap "
            "means that the shard was unreachable.",
            "none",
            {SHARD: HEALTH},
            empty=NO_SHARDS,
            stacked=True,
        ),
        graph(
            "Requests by shard",
            "Requests per second. One client call makes a request to each shard that it needs.",
            "reqps",
            {SHARD: by_shard(rate(f"{DURATION}_count", "instance"))},
            empty=NO_SHARDS,
        ),
        graph(
            "p99 by shard",
            "The p99 latency of all ops except loads, snapshots and rollbacks. A client's call "
            "waits for its slowest shard.",
            "s",
            {SHARD: defined(f"histogram_quantile(0.99, {BUCKETS})")},
            empty="No requests to shards",
        ),
    ],
    [
        graph(
            "Rows by shard",
            "The number of rows on each shard, summed over all tables.",
            "short",
            {SHARD: ROWS},
            empty="No tables on shards",
        ),
        graph(
            "Memory by shard",
            "The memory of each shard's tables, on the device and on the host.",
            "bytes",
            {SHARD + " {{placement}}": by_shard("hotrows_table_memory_bytes > 0", "placement")},
            empty="No tables on shards",
        ),
        graph(
            "Imbalance",
            "How far the fullest shard and the busiest shard are above the mean. If the ids read "
            "and written are unbalanced but the rows held are not, a few keys are hot.",
            "percentunit",
            {"{{cluster}} rows held": imbalance(ROWS), "{{cluster}} ids": imbalance(IDS)},
            empty="No tables on shards",
        ),
    ],
    [
        graph(
            "Staged switches",
            "Loads, releases and rollbacks that are waiting for their client to commit or drop "
            "them. A switch that stays staged for minutes was interrupted. Run hotrows status on "
            "all the shards to resolve it.",
            "short",
            {SHARD: by_shard("hotrows_staged_switches")},
            empty=NO_SHARDS,
        ),
        graph(
            "Switches",
            "Staged switches that were committed or dropped, counted separately by each shard.",
            "short",
            {
                SHARD + " {{outcome}}": by_shard(
                    events("hotrows_switches_total", "instance, outcome"), "outcome"
                )
            },
            empty=NO_SHARDS,
        ),
        graph(
            "Misrouted requests",
            "Requests that were rejected because they contained another shard's keys. Look for a "
            "client that treats one shard as a whole server, or for a load balancer in front of "
            "the shards.",
            "reqps",
            {SHARD: by_shard(rate("hotrows_misrouted_requests_total", "instance"))},
            empty=NO_SHARDS,
        ),
    ],
]
