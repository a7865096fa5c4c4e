"""This module formats the one-table comparison as a table, and draws its plot."""

from pathlib import Path

from benchmarks.peers.one_table import BATCH, Results, rows_a_second
from benchmarks.peers.timing import MAX_PROCESSES

_LEGEND = (
    "The first table gives one client's median microseconds, with p99 in brackets, and the rows a\n"
    f"second that {MAX_PROCESSES} client processes get at {BATCH:,} ids."
)


def side_by_side(results: Results) -> str:
    columns = [f"{count:,} ids" for count in results.latency]
    lines = [
        _LEGEND,
        "",
        f"| | {' | '.join(columns)} | rows a second |",
        "|---" * (len(columns) + 2) + "|",
    ]
    for name, load in results.load[MAX_PROCESSES].items():
        cells = [
            f"{each[name].p50:,.0f} ({each[name].p99:,.0f})" if name in each else ""
            for each in results.latency.values()
        ]
        lines.append(f"| {name} | {' | '.join(cells)} | {rows_a_second(load)} |")
    return "\n".join(lines)


def draw(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(9, 5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name in results.load[MAX_PROCESSES]:
        points = {busy: each[name] for busy, each in results.load.items()}
        x = [each.rate * BATCH / 1e6 for each in points.values()]
        y = [each.p50 for each in points.values()]
        ours = name.startswith("hotrows")
        axes.plot(x, y, "o-" if ours else "s--", label=name, linewidth=2.2 if ours else 1.2)
        for busy, at in zip(points, zip(x, y, strict=True), strict=True):
            axes.annotate(str(busy), at, (4, -9), textcoords="offset points", fontsize=7)
    axes.set(xscale="log", yscale="log")
    axes.set(xlabel="million rows a second", ylabel="median latency (µs)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    axes.set_title(
        f"Lookups of {BATCH:,} ids, by the number of client processes\n{title}",
        fontsize=10,
        parse_math=False,
    )
    figure.savefig(path)
