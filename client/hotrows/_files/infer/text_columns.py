"""This module chooses the key and value columns of a text file, or raises if they are ambiguous."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._files.infer.key_choice import (
    KeyCandidate,
    KeyEvidence,
    has_many_repeats,
    is_key_name,
    key_or_value_message,
    look_like_ids,
    pick_key,
)
from hotrows._files.infer.text_cells import is_integer, is_number, is_value, is_vector, parse_number
from hotrows._files.infer.text_header import SampleRow, TextLayout, line_error
from hotrows._files.source import ReadOptions

# pandas gives these names to its index.
_INDEX_NAME = re.compile(r"|Unnamed: 0(\.[0-9]+)?|index|level_0")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})\]?")
# With fewer rows, as in a file typed by hand, a dimension may well hold only whole numbers.
_ENOUGH_ROWS = 5


@dataclass(frozen=True)
class TextColumn:
    """A `TextColumn` is a sample of one column of a text file: its first non-blank cells."""

    index: int
    name: str | None
    cells: list[str]
    is_index: bool = False  # Whether it is pandas' index, or an empty column with no name.

    def __str__(self) -> str:
        return f"column {self.shown}"

    @property
    def shown(self) -> str:
        return brief(self.name) if self.name else str(self.index)

    @cached_property
    def numbers(self) -> list[float]:
        return [parse_number(cell) for cell in self.cells if is_number(cell)]

    @cached_property
    def is_vector(self) -> bool:
        return not self.is_numeric and 2 * sum(map(is_vector, self.cells)) > len(self.cells)

    @cached_property
    def is_numeric(self) -> bool:
        # A majority of fractions is enough. A damaged value is then reported with its line, and
        # does not turn the column into keys.
        fractions = sum(not value.is_integer() for value in self.numbers)
        return all(map(is_value, self.cells)) or 2 * fractions >= len(self.cells)

    @cached_property
    def is_whole(self) -> bool:
        return bool(self.numbers) and all(value.is_integer() for value in self.numbers)

    @property
    def is_integers(self) -> bool:
        return self.is_whole and any(map(is_integer, self.cells))

    @property
    def counts_up(self) -> bool:
        return self.cells == [str(row) for row in range(len(self.cells))]


class TextColumnChoice(NamedTuple):
    """A `TextColumnChoice` holds the chosen key and value columns, and the unused columns."""

    key: TextColumn | None
    values: list[TextColumn]
    unused: list[TextColumn]


def value_names(dim: int) -> list[str]:
    return [f"v{column}" for column in range(dim)]


def _columns(rows: list[SampleRow], width: int, names: list[str] | None = None) -> list[TextColumn]:
    columns = []
    leading = True
    for index in range(width):
        name = names[index].strip() if names else None
        cells = [cell for _, row in rows if index < len(row) and (cell := row[index].strip())]
        leading = leading and name is not None and bool(_INDEX_NAME.fullmatch(name))
        columns.append(TextColumn(index, name, cells, leading or (name == "" and not cells)))
    return columns


def _beside_fractions(column: TextColumn, others: list[TextColumn]) -> bool:
    return any(other.numbers and not other.is_whole for other in others if other is not column)


def _looks_like_float_ids(column: TextColumn, others: list[TextColumn]) -> bool:
    """Return whether a column has mostly distinct whole numbers while another has fractions.

    That is how ids look when they are saved in an array of floats.
    """
    return column.is_whole and look_like_ids(column.numbers) and _beside_fractions(column, others)


def starts_with_key(rows: list[SampleRow], names: list[str]) -> bool:
    """Return whether space-separated lines start with a key, or raise if that is ambiguous.

    Only the first word can be a key. `names` are the words of a header or comment line, which may
    not be column names at all.
    """
    line, cells = rows[0]
    first, *others = nearby = _columns(rows, min(len(cells), 8))
    if not first.is_numeric or not first.numbers:
        return True
    if others and (first.is_integers or _looks_like_float_ids(first, others)):
        raise line_error(key_or_value_message(first.shown), line)
    for index, cell in enumerate(cells):
        if is_number(cell) and parse_number(cell).is_integer():
            column = TextColumn(index, None, [row[index] for _, row in rows if index < len(row)])
            named = len(names) == len(cells) and is_key_name(names[index]) and column.is_whole
            if named or (rows[1:] and _looks_like_float_ids(column, nearby)):
                also = "delimiter=' ' and " if index else ""
                raise line_error(key_or_value_message(column.shown, also), line)
    return False


class TextColumnChooser:
    """A `TextColumnChooser` picks the key and value columns from a sample of CSV or TSV rows."""

    def __init__(self, options: ReadOptions, layout: TextLayout) -> None:
        self._options = options
        self._has_header = layout.header is not None
        self._line = (layout.header or layout.rows[0]).line
        names = layout.header.cells if layout.header else None
        self._all = _columns(layout.rows, layout.width, names)

    def choose(self) -> TextColumnChoice:
        options = self._options
        key = None
        if options.key_column is not None and options.key_column is not False:
            key = self._find("key_column", options.key_column)
        values = self._given_values()
        taken = {column.index for column in values} | ({key.index} if key else set())
        if key and len(taken) == len(values):
            raise self._error(f"{key} is both key_column= and vector_column=")
        free = [column for column in self._all if column.index not in taken]
        if options.key_column is None:
            key = self._key(free, values)
        if not values:
            values = self._values([column for column in free if column is not key], key)
        used = {column.index for column in values}
        unused = [column for column in free if column is not key and column.index not in used]
        return TextColumnChoice(key, values, unused)

    def _error(self, cause: str) -> InvalidRequest:
        return line_error(cause, self._line)

    def _find(self, option: str, given: object) -> TextColumn:
        if isinstance(given, str):
            named = [column for column in self._all if column.name == given.strip()]
            if len(named) > 1:
                raise self._error(f"several columns are {option}={brief(given)}; give an index")
            if named:
                return named[0]
        elif type(given) is int and 0 <= given < len(self._all):
            return self._all[given]
        known = f"0 to {len(self._all) - 1}"
        if self._has_header:
            known = brief([column.name for column in self._all])
        error = self._error(f"{option}={brief(given)} is not one of the columns, {known}")
        raise error._with(reason=Reason.COLUMN_NOT_FOUND)

    def _given_values(self) -> list[TextColumn]:
        given = self._options.vector_column
        if given is None:
            return []
        several = given if isinstance(given, list) else [given]
        values = [self._find("vector_column", one) for one in several]
        if not values or len({column.index for column in values}) < len(values):
            raise self._error("vector_column= must name some columns, each once")
        return values

    def _key(self, free: list[TextColumn], values: list[TextColumn]) -> TextColumn | None:
        named = [column.index for column in free if is_key_name(column.name or "")]
        evidence: dict[int, KeyEvidence] = dict.fromkeys(named, "name")
        rest = [column for column in free if column.index not in evidence]
        series = _numbered_series(rest)
        # In a numbered series of columns, only the first may be keys. Text in a later one is a
        # damaged value.
        later = {column.index for column in series[1:]}
        for column in rest:
            if not (column.is_numeric or column.is_vector or column.index in later):
                evidence[column.index] = "labels" if column.is_index else "no value"
        numbers = [c for c in rest if c.index not in evidence and not (c.is_index or c.is_vector)]
        beside_vectors = any(column.is_vector for column in free + values)
        for column in self._maybe_ids(numbers, values, beside_vectors, has_rival=bool(evidence)):
            sure = beside_vectors and column.is_integers and not has_many_repeats(column.cells)
            evidence[column.index] = "no value" if sure else "key or value"
        indexes = [column for column in rest if column.is_index and column.cells]
        for column in indexes:
            # These are ids, or row numbers from before the rows were filtered.
            if not column.counts_up:
                evidence.setdefault(column.index, "no value")
        candidates = [
            KeyCandidate(column, evidence[column.index], column.shown, column.cells)
            for column in free
            if column.index in evidence
        ]
        try:
            return pick_key(candidates) or (indexes[-1] if indexes else None)
        except InvalidRequest as error:
            raise self._error(str(error)) from None

    def _maybe_ids(
        self,
        numbers: list[TextColumn],
        values: list[TextColumn],
        beside_vectors: bool,
        has_rival: bool,
    ) -> list[TextColumn]:
        """Return the numeric columns that could be keys.

        With `has_rival`, another column is likelier, so the test is stricter.
        """
        if has_rival and not self._has_header and numbers and numbers[0] is self._all[0]:
            # Skip pandas' index, as saved with header=False.
            numbers = numbers[numbers[0].counts_up :]
        if beside_vectors:
            return [c for c in numbers if c.is_integers or look_like_ids(c.numbers)]
        if [column.name for column in numbers] == value_names(len(numbers)):
            return []
        if len(numbers) + len(values) < 2:
            return []
        series = {column.index for column in _numbered_series(numbers)}
        others = numbers[:9] + values[:8]

        def could_be(column: TextColumn) -> bool:
            first = column is numbers[0]
            on_its_own = self._has_header and column.index not in series
            if not has_rival:
                if column.is_integers and (on_its_own or (first and not self._has_header)):
                    return True
                return (first or len(column.cells) > 1) and _looks_like_float_ids(column, others)
            if on_its_own and column.is_integers and (series or values):
                return True
            enough = 2 if on_its_own else _ENOUGH_ROWS
            return len(column.cells) >= enough and _looks_like_float_ids(column, others)

        return list(filter(could_be, numbers))

    def _values(self, free: list[TextColumn], key: TextColumn | None) -> list[TextColumn]:
        free = [column for column in free if not column.is_index]
        starts_before_key = key and free and free[0].index < key.index
        if starts_before_key and not self._has_header and free[0].counts_up:
            free = free[1:]  # Skip pandas' index, as saved with header=False.
        if not free:
            raise self._error("there is no column of values")
        vectors = [column for column in free if column.is_vector]
        if len(vectors) > 1:
            raise self._error(f"{vectors[0]} and {vectors[1]} have vectors; pass vector_column=")
        if vectors and len(free) > 1 and not self._has_header:
            raise self._error(f"{vectors[0]} has vectors, beside others; pass vector_column=")
        if vectors:
            return vectors
        series = _numbered_series(free)
        numbered = {column.index for column in series}
        lettered = all(len(column.name or "") <= 1 for column in free)  # For example, x, y and z.
        for column in free:
            if column.index in numbered:
                continue
            if series and column.is_numeric and column.cells:
                raise self._error(
                    f"{column} may or may not belong with {series[0]} and the like; "
                    "pass vector_column="
                )
            named = is_key_name(column.name or "") and self._options.key_column is not False
            before = key and column.index < key.index and column.is_integers
            # A stray column holds unrelated integers, such as a year or a count beside x and y.
            stray = (
                key
                and (len(column.cells) >= _ENOUGH_ROWS or not lettered)
                and column.is_integers
                and _beside_fractions(column, free[:9])
            )
            odd = self._has_header and (stray or not column.is_numeric)
            if not series and (named or before or odd):
                if any(map(is_number, column.cells)) and not column.is_whole:
                    # The column has a damaged value, which is reported later with its line.
                    continue
                raise self._error(f"{column} does not look like values; pass vector_column=")
        series.sort(key=_number_of)  # A tool that sorts names as text puts v10 before v2.
        for one, next_one in pairwise(series):
            if _number_of(next_one) != _number_of(one) + 1:
                raise self._error(
                    f"{one} is followed by {next_one}; list the columns in vector_column="
                )
        return series or free


def _number_of(column: TextColumn) -> int:
    found = _NUMBERED.fullmatch(column.name or "")
    assert found
    return int(found[2])


def _numbered_series(columns: list[TextColumn]) -> list[TextColumn]:
    """Return the largest group of columns that are named like v0, v1, v2."""
    groups = defaultdict(list)
    for column in columns:
        if not column.is_index and (found := _NUMBERED.fullmatch(column.name or "")):
            groups[found[1].lower()].append(column)
    largest = max(groups.values(), key=len, default=[])
    return largest if len(largest) > 1 else []
