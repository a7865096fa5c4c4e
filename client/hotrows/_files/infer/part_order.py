"""This module infers the order of a folder's parts from their names, and detects missing parts."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief

_ONE_OF = re.compile(r"(.*?)([0-9]{1,9})[-_]of[-_]([0-9]{1,9})(?![0-9]).*")
_LATER_PART = re.compile(r"part[-_.]0*[1-9]")


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _counted_sets(paths: Sequence[str]) -> dict[tuple[str, int], list[int]]:
    """Return the numbers of parts named like part-00002-of-00003 by prefix and total."""
    sets = defaultdict(list)
    for path in paths:
        folder, name = os.path.split(path)
        if found := _ONE_OF.fullmatch(name):
            sets[os.path.join(folder, found[1]), int(found[3])].append(int(found[2]))
    return sets


def check_complete(paths: Sequence[str]) -> None:
    """Reject a set of parts named like part-2-of-3 if one is missing.

    Gaps in other numberings are allowed, because Spark writes no part for an empty partition.
    """
    for (prefix, total), numbers in _counted_sets(paths).items():
        present = set(numbers)
        if len(present) < total:
            start = 1 if total in present else 0  # Some tools count from 1.
            missing = next(n for n in range(start, total + 1) if n not in present)
            which = f"0 or {total}" if missing == 0 and len(present) == total - 1 else missing
            raise InvalidRequest(
                f"it has {len(present):,} of the {total:,} parts named {prefix}*, and lacks number "
                f"{which}; fetch the rest, or to load only these, take 'of' out of their names"
            )


def order_problem(paths: Sequence[str]) -> str | None:
    """Return why the parts may be incomplete or out of order, or None if their names rule that out.

    The paths are sorted, and relative to the folder that is being loaded.
    """
    folders = sorted({os.path.dirname(path) for path in paths})
    if folders[1:]:
        return f"its rows are split among folders, such as {brief(folders[-1])}"
    names = [os.path.basename(path) for path in paths]
    sets = _counted_sets(names).items()
    if any(total == len(set(numbers)) == len(names) for (_, total), numbers in sets):
        return None  # The parts form exactly one complete set.
    if not names[1:]:
        return f"no part comes before {brief(names[0])}" if _LATER_PART.match(names[0]) else None
    parts = [natural_order(name) for name in names]
    unordered = f"names such as {brief(names[0])} and {brief(names[-1])} do not give an order"
    if len(set(map(len, parts))) > 1:
        return unordered
    varying = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
    if len(varying) != 1 or isinstance(varying[0][0], str):
        return unordered
    for expected, number in enumerate(varying[0]):
        if number != expected:
            return f"no part numbered {expected} comes before {brief(names[expected])}"
    return None
