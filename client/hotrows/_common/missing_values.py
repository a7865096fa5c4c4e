"""This module rejects an input that has a missing value, or a bool among ids."""

import math
import sys
from collections import deque
from collections.abc import Mapping, Set, Sized
from typing import Any, NamedTuple

from hotrows._common.containers import UnusableValueError, columns_of, find_unusable, unwrap
from hotrows._common.errors import InvalidRequest, Reason


class InputSpec(NamedTuple):
    """An `InputSpec` describes the values that an input must hold."""

    description: str
    integers: bool = False
    """If true, a NaN counts as a missing value and a bool is rejected."""
    rows: bool = False
    """If true, an error's position counts rows and not single values."""


KEYS = InputSpec("integers or strings", integers=True)
INTEGERS = InputSpec("integers", integers=True)
NUMBERS = InputSpec("real numbers")
ROWS = InputSpec("real numbers", rows=True)


def complete(what: str, value: Any, spec: InputSpec) -> Any:
    """Return the values as containers that NumPy reads correctly, or raise if one is missing."""
    try:
        return unwrap(value, spec.integers)
    except UnusableValueError as unusable:
        raise _error_for(what, value, spec, unusable) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise not_an_array_error(what, error) from None


def not_an_array_error(what: str, cause: Exception) -> InvalidRequest:
    return InvalidRequest(f"{what} do not form an array: {str(cause)[:200]}")


def _error_for(
    what: str, value: Any, spec: InputSpec, unusable: UnusableValueError
) -> InvalidRequest:
    position, index, unusable = _locate(value, spec, unusable)
    if spec.rows and index:
        problem = f"the value at index {index} is {unusable.shown}"
    else:
        problem = f"position {position} is {unusable.shown}"
        if index not in ([], [position]):
            problem += f" (at index {index})"
    return InvalidRequest(
        f"{what} must be {spec.description}, but {problem}",
        advice="fill in the missing values, or leave them out" if unusable.missing else "",
        reason=Reason.MISSING_VALUE if unusable.missing else None,
        position=position,
    )


def _locate(
    value: Any, spec: InputSpec, unusable: UnusableValueError
) -> tuple[int, list[int], UnusableValueError]:
    """Return the flat position, the index on each axis and the error of the first unusable value.

    This is a binary search. It needs only slicing from the container's library, and does not create
    a Python object for each value of a large array.
    """
    if hasattr(value, "as_py"):  # This is an Arrow scalar, which may hold a list.
        value = value.as_py()
    if not _has_cells(value) or not len(value):
        return 0, [], unusable
    value = list(value) if isinstance(value, deque) else value  # A deque cannot be sliced.
    by_position = getattr(value, "iloc", value)  # Plain indexing in pandas goes by label.
    position, start, stop = 0, 0, len(value)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            position += _count(unwrap(by_position[start:middle], spec.integers), spec)
            start = middle
        except UnusableValueError:
            stop = middle
    cell = by_position[start:stop]
    unusable = find_unusable(cell, spec.integers) or unusable
    for at, column in enumerate(columns_of(cell) or []):
        if find_unusable(column, spec.integers):
            return position + (0 if spec.rows else at), [start, at], unusable
    # In a structured array, each record is a row.
    if getattr(getattr(value, "dtype", None), "names", None):
        return start, [start], unusable
    cell = by_position[start]
    if hasattr(value, "iloc") and _has_cells(cell) and not find_unusable(cell, spec.integers):
        # NaN counts as missing only inside a pandas container.
        cell = sys.modules["pandas"].Series(list(cell))
    inner, index, unusable = _locate(cell, spec, unusable)
    return position + inner, [start, *index], unusable


def _has_cells(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | Set):
        return False
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def _count(cells: Any, spec: InputSpec) -> int:
    """Return how many values, or how many whole rows, are in unwrapped cells."""
    if hasattr(cells, "shape"):
        if spec.rows:
            return math.prod(cells.shape[:-1]) if len(cells.shape) > 1 else 0
        return math.prod(cells.shape)
    nested = [cell for cell in cells if _has_cells(cell)]
    if spec.rows:  # A cell with no nested rows is itself one row.
        return sum(_count(cell, spec) or 1 for cell in nested)
    return len(cells) - len(nested) + sum(_count(cell, spec) for cell in nested)
