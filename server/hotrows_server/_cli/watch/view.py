"""This module lays out a frame of `hotrows status --watch` to fit the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from hotrows._common.formatting import format_bytes
from hotrows_server._cli.common import count_text, seconds_text, share_text
from hotrows_server._cli.watch.frames import Frame

_OP_TITLES = ["op", "requests/s", "p50", "p99", "p99.9"]
_TABLE_TITLES = ["table", "rows", "memory", "on host", "read/s", "written/s", "absent", "cache hit"]
# A narrow terminal drops these columns, in this order.
_OPTIONAL_COLUMNS = ["on host", "cache hit", "absent", "p99.9", "rows", "memory"]
_SHORTEST_NAME = 12


def _clock(time: str) -> str:
    return time[11:19]


def _heading(frame: Frame) -> Iterator[Text]:
    title = f"hotrows {frame['server_version']} at {frame['server']}"
    yield Text.assemble((title, "bold"), f"  {_clock(frame['time'])}")
    if frame["restarted_at"]:
        seen = _clock(frame["restarted_at"])
        yield Text(f"The server restarted by {seen}, and its counters were reset.", "yellow")

    facts = []
    if (total := frame["memory_total_bytes"]) is not None:
        facts.append(f"{format_bytes(frame['memory_free_bytes'])} free of {format_bytes(total)}")
    if (used := frame["gpu_utilization_share"]) is not None:
        facts.append(f"{used:.0%} busy")
    if (heat := frame["gpu_temperature_celsius"]) is not None:
        facts.append(f"{heat:.0f} C")
    # The device's name comes last, since truncating it loses the least.
    yield Text(f"{frame['device']}: {', '.join(facts) or 'no figures'} ({frame['device_name']})")

    errors = sorted(frame["errors_per_second"].items(), key=lambda error: -error[1])
    rate = sum(rate for _, rate in errors) if frame["interval_seconds"] else None
    named = ", ".join(f"{name} {count_text(rate)}" for name, rate in errors)
    queue = f"queue {frame['queue_requests']:,} of {frame['queue_limit_requests']:,}   "
    error_rate = f"errors/s {count_text(rate)}"
    yield Text.assemble(queue, (f"{error_rate} ({named})", "red") if errors else error_rate)


def _op_rows(frame: Frame) -> list[list[str]]:
    ops = sorted(frame["ops"].items(), key=lambda op: -op[1]["requests_per_second"])
    return [
        [
            name,
            count_text(op["requests_per_second"]),
            *map(seconds_text, op["latency_seconds"].values()),
        ]
        for name, op in ops
    ]


def _table_rows(frame: Frame) -> list[list[str]]:
    def rank(table: dict[str, Any]) -> tuple[float, int]:
        moved = (table["rows_read_per_second"] or 0) + (table["rows_written_per_second"] or 0)
        return -moved, -table["device_bytes"] - table["host_bytes"]

    return [
        [
            table["name"],
            f"{table['size']:,}",
            format_bytes(table["device_bytes"] + table["host_bytes"]),
            format_bytes(table["host_bytes"]) if table["host_bytes"] else "-",
            count_text(table["rows_read_per_second"]),
            count_text(table["rows_written_per_second"]),
            share_text(table["absent_share"]),
            share_text(table["cache_hit_share"]),
        ]
        for table in sorted(frame["tables"], key=rank)
    ]


def _fitted(name: str, width: int) -> str:
    if len(name) <= width:
        return name.ljust(width)
    end = (width - 2) // 2  # Keep the end, since names often differ only there.
    return f"{name[: width - 2 - end]}..{name[-end:]}"


def _grid(titles: list[str], rows: list[list[str]], width: int, height: int) -> list[Text]:
    """Lay out one row on each line. A table of rich's would instead truncate every column."""
    shown = rows if len(rows) < height else rows[: max(height - 2, 0)]
    widths = [max(map(len, column)) for column in zip(titles, *shown, strict=True)]
    columns = list(range(1, len(titles)))

    def room_for_names() -> int:
        return width - sum(widths[column] + 2 for column in columns)

    for title in _OPTIONAL_COLUMNS:
        if title in titles and room_for_names() < min(widths[0], _SHORTEST_NAME):
            columns.remove(titles.index(title))
    lines, name_width = [], max(min(widths[0], room_for_names()), 5)
    for row in [titles, *shown] if shown else []:
        cells = "".join(row[column].rjust(widths[column] + 2) for column in columns)
        lines.append(Text(_fitted(row[0], name_width) + cells, "bold" if row is titles else ""))
    if hidden := len(rows) - len(shown):
        lines.append(Text(f"{hidden:,} of {len(rows):,} {titles[0]}s hidden", "dim"))
    return lines


def lines_of(frame: Frame, width: int, height: int | None) -> list[Text]:
    if not frame["up"]:
        return [
            Text.assemble((f"No answer from {frame['server']}", "bold red"), "  ")
            + Text(_clock(frame["time"])),
            Text(f"Still trying. {frame['error']}"),
        ]
    lines, ops, tables = list(_heading(frame)), _op_rows(frame), _table_rows(frame)
    gap = [Text()] if height is None or height >= 16 else []
    room = len(ops) + len(tables) + 4 if height is None else height - len(lines) - 2 * len(gap)
    # The ops get the lines that the tables do not need, and at least half.
    for_ops = max(room - len(tables) - 1, room // 2)
    idle = "No requests." if frame["interval_seconds"] else "Measuring..."
    op_lines = _grid(_OP_TITLES, ops, width, for_ops) or [Text(idle, "dim")]
    table_lines = _grid(_TABLE_TITLES, tables, width, room - len(op_lines))
    return [*lines, *gap, *op_lines, *gap, *(table_lines or [Text("No tables.", "dim")])]


class Screen:
    """A `Screen` is a frame that is laid out each time it is drawn, so that it follows a resize."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in lines_of(self._frame, options.max_width, options.size.height):
            if self._frame["up"]:  # An error is alone on the screen, and may wrap.
                line.truncate(options.max_width, overflow="ellipsis")
            yield line
