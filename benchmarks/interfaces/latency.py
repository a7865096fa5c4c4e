"""This module times each call through each interface, and judges it against its limit."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.interfaces import cases, rounds
from benchmarks.interfaces.cases import Case
from benchmarks.interfaces.setup import BLOCKING, SYNC, Interface, Setup
from benchmarks.measure import Figure, micros

SOCKET_FACTOR, EXTRA_MICROS, SYNC_FACTOR = 1.5, 60, 1.25


class Cell(NamedTuple):
    """A `Cell` is one call through one interface that should use lanes."""

    call: str
    interface: Interface
    times: dict[str, float]  # The p50 of every contender in the same rounds.
    transport: str

    @property
    def sync(self) -> float:
        return self.times.get(SYNC, 0) if self.interface.server == "log" else 0

    @property
    def limit(self) -> float:
        engine, socket = self.times[self.interface.engine], self.times[self.interface.socket]
        return engine + SOCKET_FACTOR * socket + EXTRA_MICROS + SYNC_FACTOR * self.sync

    @property
    def ratio(self) -> float:
        return self.times[self.interface.name] / self.limit

    @property
    def met(self) -> bool:
        return self.ratio <= 1 and self.transport == "lane"


def _row(entries: Iterable[str]) -> str:
    return f"| {' | '.join(entries)} |"


def measure(setup: Setup, chosen: list[Case], runner: asyncio.Runner) -> tuple[list[Cell], str]:
    """Return the cells and the table of all p50s, whose rows are printed as they are measured."""
    engines = sorted({each.engine for each in setup.interfaces}, key=len)
    columns = [*engines, *sorted(setup.bare, key=len), *(each.name for each in setup.interfaces)]
    lines = [
        "These are the p50s in µs. The ratio of each to its limit is in brackets.\n",
        _row(["call", *columns]),
        "|---" * (len(columns) + 1) + "|",
    ]
    print(*lines, sep="\n", flush=True)
    cells: list[Cell] = []
    for case in chosen:
        contenders = runner.run(rounds.checked_contenders(setup, case, setup.interfaces))
        times = runner.run(rounds.medians(contenders))
        entries = {name: f"{value:,.0f}" for name, value in times.items()}
        for interface in setup.interfaces:
            transport = setup.clients[interface.name].db.transport
            if interface.lanes:
                cells.append(cell := Cell(case.name, interface, times, transport))
                entries[interface.name] += f" ({cell.ratio:.2f})"
            else:
                assert transport.startswith("grpc"), transport
        lines.append(_row([case.name, *(entries.get(name, "") for name in columns)]))
        print(lines[-1], flush=True)
    print()
    return cells, "\n".join(lines)


def ranking(cells: list[Cell]) -> Iterator[Figure]:
    """Yield each call's worst interface, with the worst ratio to its limit first."""
    worst: dict[str, Cell] = {}
    for cell in sorted(cells, key=lambda cell: -cell.ratio):
        worst.setdefault(cell.call, cell)
    for cell in worst.values():
        yield Figure(
            f"{cell.call}: {cell.interface.name}",
            micros(cell.times[cell.interface.name]),
            f"its limit {micros(cell.limit)}",
            f"{cell.ratio:.2f}x",
            "1x",
            cell.met,
        )


def verdicts(cells: list[Cell]) -> Iterator[Figure]:
    """Yield whether all calls met the limit, for each interface, and whether they went by lane."""
    for interface in dict.fromkeys(cell.interface for cell in cells):
        own = [cell for cell in cells if cell.interface == interface]
        worst = max(own, key=lambda cell: cell.ratio)
        limit = f"{interface.engine} + {SOCKET_FACTOR} x {interface.socket} + {EXTRA_MICROS} µs"
        if interface.server == "log":
            limit += f", + {SYNC_FACTOR} x {SYNC} for a write"
        yield Figure(
            f"every call: {interface.name}",
            f"{sum(cell.met for cell in own)} of {len(own)} within the limit",
            limit,
            f"at worst {worst.ratio:.2f}x ({worst.call})",
            "1x",
            all(cell.met for cell in own),
        )
    if cells:
        strays = [cell for cell in cells if cell.transport != "lane"]
        example = [f"{each.call}: {each.interface.name} used {each.transport}" for each in strays]
        count = f"{len(cells) - len(strays)} of {len(cells)}"
        yield Figure("calls that went by lane", count, "", "".join(example[:1]), "all", not strays)


# Each row has a call, its peer, a factor on the peer's time, extra µs, and the limit in words.
_COMPARISONS = (
    (cases.ONE_FEATURES, cases.ONE_LOOKUP, 2, 0, "2x"),
    (cases.SEPARATE_OPS, cases.ONE_LOOKUP, 1, 3 * len(cases.FIELDS), "+3 µs an op"),
    (cases.STRINGS, cases.INTEGERS, 3, 0, "3x"),
)


def comparisons(setup: Setup, chosen: list[Case], runner: asyncio.Runner) -> Iterator[Figure]:
    """Time calls beside simpler ones, on the blocking client. `measure` has checked them."""
    by_name, handles = {case.name: case for case in chosen}, setup.clients[BLOCKING.name]
    for call, peer, factor, extra, target in _COMPARISONS:
        if call in by_name and peer in by_name:
            pair = {
                name: rounds.contender_of(by_name[name], handles, by_name[name].argument_sets())
                for name in (call, peer)
            }
            ours, theirs = runner.run(rounds.medians(pair)).values()
            per_op = (ours - theirs) / len(cases.FIELDS)
            result = f"{per_op:+.1f} µs an op" if extra else f"{ours / theirs:.2f}x"
            met = ours <= factor * theirs + extra
            yield Figure(call, micros(ours), f"{peer} {micros(theirs)}", result, target, met)
