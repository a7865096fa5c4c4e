"""This module defines the dashboard's panels for the log, snapshots, disk, loads and releases."""

from .grafana import Line, graph, stat
from .promql import DURATION, LONG_OPS, defined, events, mean, quantile, rate, total

FLUSHES = "hotrows_log_flush_seconds"
NO_DISK = "In memory, or not serving"

DISK: list[Line] = [
    [
        stat(
            "Durability",
            "With sync, a crash loses nothing. With async, a power cut loses about a second of "
            "writes. With snapshots, a crash or a power cut loses everything since the last "
            "snapshot. None means that the server runs with --in-memory.",
            "none",
            "group by (durability) (hotrows_storage_info)",
            name="{{durability}}",
        ),
        stat(
            "Snapshot age",
            "The time since the last snapshot, or since the server started if there has been "
            "none. With a log, an old snapshot does not put data at risk. With several servers, "
            "this shows the oldest.",
            "s",
            "max(hotrows_snapshot_age_seconds)",
            empty=NO_DISK,
        ),
        stat(
            "Unsaved tables",
            "The number of tables that have been written to since they were last saved. The next "
            "snapshot writes each of them in full. With several servers, this shows the highest.",
            "none",
            "max(hotrows_unsaved_tables)",
            empty=NO_DISK,
        ),
        stat(
            "Recovery took",
            "The time that the server took to read its tables and replay the log when it last "
            "started. With several servers, this shows the longest.",
            "s",
            "max(hotrows_recovery_seconds)",
            empty=NO_DISK,
        ),
    ],
    [
        graph(
            "Log flush time",
            "The time taken to sync the log to disk. With sync durability, every write waits for "
            "a flush.",
            "s",
            {f"p{q}": quantile(q / 100, FLUSHES, "durability") for q in (50, 99)},
            empty="No flushes",
        ),
        graph(
            "Log writes and flushes",
            "Logged writes and log flushes per second. Writes that arrive together share a flush.",
            "ops",
            {"writes": rate("hotrows_logged_writes_total"), "flushes": rate(f"{FLUSHES}_count")},
            empty=NO_DISK,
        ),
        graph(
            "Log throughput",
            "Bytes appended to the log per second. Snapshots write up to the same amount again.",
            "Bps",
            {"logged": rate("hotrows_logged_bytes_total")},
            empty=NO_DISK,
        ),
    ],
    [
        graph(
            "Log size",
            "The size of the log that a restart would replay. When the log reaches the limit, the "
            "server takes a snapshot and then removes the log.",
            "bytes",
            {
                "{{instance}} log": "hotrows_log_size_bytes",
                "{{instance}} limit": "hotrows_log_limit_bytes",
            },
            empty=NO_DISK,
        ),
        graph(
            "Snapshots",
            "The number of completed snapshots, both requested and automatic.",
            "short",
            {"snapshots": events("hotrows_snapshots_total")},
            empty=NO_DISK,
        ),
        graph(
            "The last snapshot",
            "How long the last snapshot took, and how long writes waited for it. If writes waited "
            "for nearly all of it, the host had too little memory for a copy of the tables.",
            "s",
            {
                "{{instance}} took": "hotrows_snapshot_duration_seconds",
                "{{instance}} writes waited": "hotrows_snapshot_pause_seconds",
            },
            empty=NO_DISK,
        ),
    ],
    [
        graph(
            "Disk space",
            "The space on the data directory's file system. A snapshot needs enough free space "
            "for the unsaved tables.",
            "bytes",
            {
                "{{instance}} free": "hotrows_disk_free_bytes",
                "{{instance}} total": "hotrows_disk_total_bytes",
                "{{instance}} unsaved tables": "hotrows_unsaved_bytes",
            },
            empty=NO_DISK,
        ),
        graph(
            "Disk errors",
            "Errors in the log and in the other files since the server started, including running "
            "out of space.",
            "short",
            {"{{instance}} {{part}}": "hotrows_disk_errors_total"},
            empty=NO_DISK,
        ),
    ],
]

LOADS: list[Line] = [
    [
        graph(
            "Long requests",
            "The mean duration of finished loads, snapshots and rollbacks. This is a mean because "
            "they can last longer than the histogram's last bucket. Each step of a load counts as "
            "one request.",
            "s",
            {"{{op}}": defined(mean(DURATION, f'{{op=~"{LONG_OPS}"}}', "op"))},
            empty="No loads, snapshots or rollbacks asked for",
        ),
        graph(
            "Drafts",
            "The memory of tables that are being loaded and are not yet live.",
            "bytes",
            {"held": total("hotrows_draft_bytes")},
            empty="No answer from the server",
        ),
        graph(
            "Releases",
            "Releases that were published or rolled back, counted separately by each shard.",
            "short",
            {"{{action}}": events("hotrows_releases_total", "action")},
            empty="No answer from the server",
        ),
    ]
]
