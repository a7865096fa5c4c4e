"""This module plots latency by percentile.

It imports matplotlib only when needed, since that is optional and slow to import.
"""

import importlib
import math
from pathlib import Path
from typing import Any

from hotrows import Error, InvalidRequest
from hotrows_server._cli.bench.counters import LoadCounters

_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Reject a path, or a missing matplotlib, that would otherwise fail only after the run."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidRequest(f"--plot must end in .png, .svg or .pdf, unlike {str(path)!r}")
    try:
        is_new = not path.exists()
        path.open("ab").close()  # Appending preserves an earlier plot if this run fails.
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise InvalidRequest(f"--plot cannot write {str(path)!r}: {error.strerror}") from None
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise InvalidRequest(
            f"--plot needs matplotlib ({error}); install it, or hotrows with its `plot` extra"
        ) from None


def _x_coordinates(within: list[int], total: int) -> list[float]:
    """Return the x coordinates for cumulative counts: at x, one request in x is slower.

    The slowest request would be at infinity, so it is drawn as if half a request were slower.
    """
    return [total / max(total - count, 0.5) for count in [0, *within]] if within else []


def draw(path: Path, counters: LoadCounters, title: str, caption: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(9, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    x_limit = 10
    times: list[float] = []
    for op, counts in counters.ops.items():
        failed = counts.errors.total()
        answered, color = counts.latency.count, {"lookup": "C0", "update": "C1"}[op]
        bounds, within = counts.latency.steps()
        milliseconds = [1e3 * bound for bound in bounds + bounds[-1:]]
        label = f"{op}: {answered:,} answered" + (f", {failed:,} failed" if failed else "")
        line: dict[str, Any] = {"where": "post", "color": color, "linewidth": 2}
        axes.step(_x_coordinates(within, answered + failed), milliseconds, label=label, **line)
        if failed and answered:
            label = f"{op}: the answered alone"
            axes.step(_x_coordinates(within, answered), milliseconds, "--", label=label, **line)
            label = f"{op}: failures from here on"
            axes.axvline(1 + answered / failed, color=color, linestyle=":", label=label)
        x_limit, times = max(x_limit, 2 * (answered + failed)), times + milliseconds
    low, high = min(times) / 1.5, max(times) * 1.5
    axes.set(xscale="log", yscale="log", xlim=(1, x_limit), ylim=(low, high))
    axes.set(xlabel="percentile", ylabel="latency (ms)")
    ticks = [2, *(10**nines for nines in range(1, int(math.log10(x_limit)) + 1))]
    axes.set_xticks(ticks, [f"p{100 - 100 / tick:.12g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1e4 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="best")
    figure.suptitle(title, parse_math=False)
    axes.set_title(caption, fontsize=9, color="0.3", parse_math=False)
    try:
        figure.savefig(path, format=path.suffix[1:].lower())
    except OSError as error:
        raise Error(f"--plot cannot write {str(path)!r}: {error.strerror}") from None
