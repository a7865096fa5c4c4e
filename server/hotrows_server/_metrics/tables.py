"""This module writes the metrics of each table in Prometheus's text format.

There can be 60,000 such series. prometheus_client would make several objects for each, and hold
the GIL for a large part of a second.
"""

from hotrows_server._store import Store
from hotrows_server._store.pacing import paced


class _Family:
    """A `_Family` collects the lines of one metric."""

    def __init__(self, name: str, kind: str, help: str) -> None:
        self._name = name
        self.lines = [f"# HELP {name} {help}\n# TYPE {name} {kind}\n"]

    def add(self, labels: str, value: int) -> None:
        self.lines.append(f"{self._name}{{{labels}}} {value}.0\n")


def table_metrics(store: Store) -> str:
    moved = _Family("hotrows_rows_total", "counter", "Ids read or written.")
    size = _Family("hotrows_table_rows", "gauge", "Rows in a table.")
    memory = _Family("hotrows_table_memory_bytes", "gauge", "Memory that a table holds.")
    absent = _Family("hotrows_absent_keys_total", "counter", "Ids read that the table lacked.")
    saturated = _Family(
        "hotrows_saturated_steps_total",
        "counter",
        "Optimizer steps in which a number overflowed, and was held at the largest finite one.",
    )
    cached = _Family("hotrows_cache_reads_total", "counter", "Rows read from a host table.")
    for entry in paced(store.entries()):
        settings, counts = entry.settings, entry.table.counts()
        table = f'table="{entry.name}"'  # The naming rules allow nothing that needs an escape.
        for op, rows in entry.table.rows_by_op().items():
            moved.add(f'op="{op}",{table}', rows)
        size.add(table, counts["size"])
        absent.add(table, counts["absent"])
        saturated.add(table, counts["saturated_steps"])
        parts = [
            ("rows", settings.placement, counts["row_bytes"]),
            ("optimizer", settings.placement, counts["state_bytes"]),
        ]
        if settings.num_rows is None:
            parts.append(("index", "device", counts["index_bytes"]))
        if settings.key_type == "string":
            parts.append(("strings", "host", counts["text_bytes"]))
        if settings.placement == "host":
            parts.append(("cache", "device", counts["cache_bytes"]))
            cached.add(f'result="hit",{table}', counts["cache_hits"])
            cached.add(f'result="miss",{table}', counts["cache_misses"])
        for part, placement, nbytes in parts:
            memory.add(f'part="{part}",placement="{placement}",{table}', nbytes)
    families = moved, size, memory, absent, saturated, cached
    return "".join("".join(family.lines) for family in families)
