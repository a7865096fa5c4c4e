"""This module rejects an input that has a missing value, or a bool among ids, and reports its
position.
"""

import math
import sys
from collections import deque
from collections.abc import Mapping, Set, Sized
from typing import Any, NamedTuple

from hotrows._common.containers import Unusable, columns_of, fault_in, unwrap
from hotrows._common.errors import InvalidRequest, Reason


class Expected(NamedTuple):
    """An `InputSpec` describes the values that an input must hold."""

    description: str
    integers: bool = False
    """If true, a NaN counts as a missing value and a bool is rejected."""
    rows: bool = False
    """If true, an error's position counts rows and not single values."""


KEYS = Expected("integers or strings", integers=True)
INTEGERS = Expected("integers", integers=True)
NUMBERS = Expected("real numbers")
ROWS = Expected("real numbers", rows=True)


def complete(what: str, value: Any, expected: Expected) -> Any:
    """Return the values as lists or arrays that NumPy reads correctly, or raise if one is
    missing.
    """
    try:
        return unwrap(value, expected.integers)
    except Unusable as found:
        raise _refusal(what, value, expected, found) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise no_array(what, error) from None


def no_array(what: str, cause: Exception) -> InvalidRequest:
    return InvalidRequest(f"{what} do not form an array: {str(cause)[:200]}")


def _refusal(what: str, value: Any, expected: Expected, found: Unusable) -> InvalidRequest:
    position, index, found = _locate(value, expected, found)
    if expected.rows and index:
        problem = f"the value at index {index} is {found.shown}"
    else:
        problem = f"position {position} is {found.shown}"
        if index not in ([], [position]):
            problem += f" (at index {index})"
    return InvalidRequest(
        f"{what} must be {expected.description}, but {problem}",
        advice="fill in the missing values, or leave them out" if found.missing else "",
        reason=Reason.MISSING_VALUE if found.missing else None,
        position=position,
    )


def _locate(value: Any, expected: Expected, found: Unusable) -> tuple[int, list[int], Unusable]:
    """Return the flat position, the index on each axis and the error of the first unusable value.

    This is a binary search. It needs only slicing from the container's library, and does not create
    a Python object for each value of a large array.
    """
    if hasattr(value, "as_py"):  # This is an Arrow scalar, which may hold a list.
        value = value.as_py()
    if not _has_cells(value) or not len(value):
        return 0, [], found
    value = list(value) if isinstance(value, deque) else value  # A deque cannot be sliced.
    position, start, stop = 0, 0, len(value)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            position += _count(unwrap(_slice(value, start, middle), expected.integers), expected)
            start = middle
        except Unusable:
            stop = middle
    cell = _slice(value, start, stop)
    found = fault_in(cell, expected.integers) or found
    for at, column in enumerate(columns_of(cell) or []):
        if fault_in(column, expected.integers):
            return position + (0 if expected.rows else at), [start, at], found
    # In a structured array, each record is a row.
    if getattr(getattr(value, "dtype", None), "names", None):
        return start, [start], found
    cell = getattr(value, "iloc", value)[start]
    if hasattr(value, "iloc") and _has_cells(cell) and not fault_in(cell, expected.integers):
        # NaN counts as missing only inside a pandas container.
        cell = sys.modules["pandas"].Series(list(cell))
    inner, index, found = _locate(cell, expected, found)
    return position + inner, [start, *index], found


def _has_cells(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | Set):
        return False
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def _slice(value: Any, start: int, stop: int) -> Any:
    return getattr(value, "iloc", value)[start:stop]


def _count(cells: Any, expected: Expected) -> int:
    """Return how many values, or how many whole rows, are in unwrapped cells."""
    if hasattr(cells, "shape"):
        if expected.rows:
            return math.prod(cells.shape[:-1]) if len(cells.shape) > 1 else 0
        return math.prod(cells.shape)
    nested = [cell for cell in cells if _has_cells(cell)]
    if expected.rows:  # A cell with no nested rows is itself one row.
        return sum(_count(cell, expected) or 1 for cell in nested)
    return len(cells) - len(nested) + sum(_count(cell, expected) for cell in nested)
