"""This module chooses the key and value columns of a Parquet file or a NumPy structured array."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief, format_list
from hotrows._files.infer.key_choice import (
    KeyCandidate,
    KeyEvidence,
    are_whole,
    has_many_repeats,
    is_key_name,
    look_like_ids,
    pick_key,
)
from hotrows._files.source import ReadOptions

ColumnKind = Literal["integer", "float", "string", "vector", "other"]

# pandas gives these names to an unnamed index.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0|index|level_0")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(\D*)")
_PACKED_NAME = re.compile(r"(?i)(?:.*[_ .-])?(?:emb(?:ed(?:ding)?)?|vec(?:tor)?|feature)s?")
# This finds the type inside a struct or a list, and fixed-size binary.
_PACKED_TYPE = re.compile(r"float|double|binary")
# This matches a cell that seems to hold a vector: numbers in brackets, several numbers in a row, or
# bytes that do not occur in text.
_PACKED_CELL = re.compile(
    rb"\s*(?:[\w.]*[\[{(]+\s*-?[0-9]+[.,\s]|(?:-?[0-9]*\.[0-9][-+0-9eE]*[,;\s]+){2})"
    rb"|(?s:.*)[\x00-\x08\xf8-\xff]"
)

SAMPLE_ROWS = 100
# Sampling takes time, so only this many columns at each end, where ids usually are, are sampled.
_AT_EACH_END = 8


class TypedColumn(NamedTuple):
    """A `TypedColumn` is a column whose data type the file declares."""

    name: str
    kind: ColumnKind
    type: str  # The type's name, for messages.
    is_index: bool = False  # Whether the column is the index of a pandas frame.

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("integer", "float")


# This function returns the first values of each column, without nulls and with strings as bytes.
Sampler = Callable[[Sequence[TypedColumn]], dict[TypedColumn, list[Any]]]


def choose_columns(
    columns: Sequence[TypedColumn], options: ReadOptions, take_samples: Sampler
) -> tuple[TypedColumn | None, list[TypedColumn], dict[str, str]]:
    """Return the key column, the value columns, and a description of that choice for display.

    The values are one column of vectors, or several columns of numbers. What the options leave open
    is inferred.
    """
    if len({column.name for column in columns}) < len(columns):
        raise InvalidRequest(f"two of its columns have one name: {_listed(columns)}")
    key = None
    if options.key_column is not None and options.key_column is not False:
        key = _find_column(columns, "key_column", options.key_column)
    values = _given_values(columns, key, options) or _only_vector_column(columns)
    if not values:
        _reject_packed_vectors([column for column in columns if column != key], take_samples)
    if options.key_column is None:
        key = _find_key(columns, values, take_samples)
    if key and key.kind not in ("integer", "string"):
        _check_converts(key, options)
    if not values:
        rest = [column for column in columns if column != key]
        values = _find_numbers(rest, options)
        _reject_null_columns(rest, values)
        unread = [c for c in rest if c.kind in ("string", "other") and not c.is_index]
        if unread and not values[1:]:
            raise InvalidRequest(
                f"the only numbers are in {_listed(values)}, beside {_listed(unread)}; if they are "
                f"the rows, pass vector_column={brief(values[0].name)}"
            )

    first, last = brief(values[0].name), brief(values[-1].name)
    details = {"rows": f"columns {first} to {last}" if values[1:] else f"column {first}"}
    if key:
        details["keys"] = f"column {brief(key.name)}" + (", pandas' index" * key.is_index)
    used = {key, *values}
    if others := [brief(column.name) for column in columns if column not in used]:
        details["left out"] = format_list(others, 5)
    return key, values, details


def _listed(columns: Iterable[TypedColumn]) -> str:
    return format_list([f"{brief(column.name)} ({column.type})" for column in columns])


def _find_column(columns: Sequence[TypedColumn], option: str, wanted: str | int) -> TypedColumn:
    if isinstance(wanted, int) and 0 <= wanted < len(columns):
        return columns[wanted]
    for column in columns:
        if column.name == wanted:
            return column
    raise InvalidRequest(f"{option}={brief(wanted)} names no column; it has {_listed(columns)}")


def _given_values(
    columns: Sequence[TypedColumn], key: TypedColumn | None, options: ReadOptions
) -> list[TypedColumn]:
    wanted = options.vector_column
    if wanted is None:
        return []
    names = wanted if isinstance(wanted, list) else [wanted]
    values = [_find_column(columns, "vector_column", name) for name in names]
    if key in values or len(set(values)) < len(values):
        raise InvalidRequest("key_column= and vector_column= name a column twice")
    wrong = [column for column in values if not column.is_numeric]
    if wrong and [column.kind for column in values] != ["vector"]:
        raise InvalidRequest(
            "vector_column= must name one column of lists, or columns of numbers, "
            f"not {_listed(wrong)}"
        )
    return values


def _only_vector_column(columns: Sequence[TypedColumn]) -> list[TypedColumn]:
    vectors = [column for column in columns if column.kind == "vector"]
    if len(vectors) > 1:
        raise InvalidRequest(
            f"several columns could be the rows; pick one with vector_column=: {_listed(vectors)}"
        )
    return vectors


def _is_row_number(column: TypedColumn) -> bool:
    return column.kind == "integer" and bool(_UNNAMED_INDEX.fullmatch(column.name))


def _check_converts(key: TypedColumn, options: ReadOptions) -> None:
    if key.kind != "float" or not options.key_type:
        convert = "if they are whole, pass key_type='int64'; else " * (key.kind == "float")
        raise InvalidRequest(
            f"keys must be integers or strings, but column {brief(key.name)} holds {key.type}; "
            f"{convert}name another with key_column=, or pass key_column=False if there is none"
        )


def _reject_packed_vectors(columns: Sequence[TypedColumn], take_samples: Sampler) -> None:
    """Reject a column that seems to hold vectors in another form than lists of numbers.

    Otherwise an unrelated numeric column, such as a score, would be loaded as the rows.
    """
    if sum(column.is_numeric and bool(_series_of(column)) for column in columns) > 1:
        return
    others = [c for c in columns if c.kind in ("string", "other") and not _is_named_as_key(c)]
    samples = take_samples([column for column in others if column.kind == "string"])
    for column in others:
        if column.kind == "string":
            cells = samples[column]
            packed = 2 * sum(bool(_PACKED_CELL.match(cell[:256])) for cell in cells) > len(cells)
        else:
            packed = bool(_PACKED_TYPE.search(column.type))
        if packed or _PACKED_NAME.fullmatch(column.name):
            raise InvalidRequest(
                f"column {_listed([column])} seems to hold vectors, but not as lists of numbers; "
                "save them so, or name the columns of the rows with vector_column="
            )


def _is_named_as_key(column: TypedColumn) -> bool:
    is_named_index = column.is_index and not _UNNAMED_INDEX.fullmatch(column.name)
    return is_named_index or is_key_name(column.name)


def _ends(columns: list[TypedColumn]) -> list[TypedColumn]:
    return columns[:_AT_EACH_END] + columns[_AT_EACH_END:][-_AT_EACH_END:]


def _find_key(
    columns: Sequence[TypedColumn], values: list[TypedColumn], take_samples: Sampler
) -> TypedColumn | None:
    columns = [column for column in columns if column not in values and column.kind != "vector"]
    named = [column for column in columns if _is_named_as_key(column)]
    if named and all(column in named or column.kind == "float" for column in columns):
        samples = {}  # No sample could change the choice.
    elif named:
        informative = [column for column in named if column.kind in ("integer", "string")]
        samples = take_samples(informative + list(filter(_is_row_number, columns)))
    else:
        floats = _ends([column for column in columns if column.kind == "float"])
        integers = _ends([column for column in columns if column.kind == "integer"])
        samples = take_samples(floats + integers)
    numbers = {c: list(map(float, cells)) for c, cells in samples.items() if c.kind == "float"}
    has_fractions = any(cells and not are_whole(cells) for cells in numbers.values())

    candidates, counters = [], []
    for column in columns:
        sample = samples.get(column, [])
        evidence: KeyEvidence = "no value"
        if column in named:
            evidence = "name"
        elif _is_row_number(column):
            if sample == list(range(len(sample))):
                counters.append(column)
                continue
        elif column.is_index:
            evidence = "labels"
        elif column.kind == "float":
            if not ((values or has_fractions) and sample[1:] and look_like_ids(numbers[column])):
                continue
            evidence = "key or value"
        elif column.kind == "integer" and (not values or has_many_repeats(sample)):
            evidence = "key or value"
        candidates.append(KeyCandidate(column, evidence, brief(column.name), sample))
    return pick_key(candidates) or (counters[0] if counters else None)


def _series_of(column: TypedColumn) -> tuple[str, ...] | None:
    """Return the prefix and suffix around the number in a name such as e12, or None."""
    match = _NUMBERED.fullmatch(column.name)
    return (match[1], match[3]) if match else None


def _reject_null_columns(columns: Sequence[TypedColumn], values: list[TypedColumn]) -> None:
    """Reject an all-null column that may belong to the rows.

    It has no type, so it would be dropped.
    """
    series = set(map(_series_of, values))
    for column in columns:
        if column.type == "null" and not column.is_index and _series_of(column) in series:
            raise InvalidRequest(
                f"column {brief(column.name)} may be part of the rows, but it is null throughout",
                advice="fill it in, or list the columns of the rows with vector_column=",
                reason=Reason.MISSING_VALUE,
            )


def _find_numbers(columns: Sequence[TypedColumn], options: ReadOptions) -> list[TypedColumn]:
    """Return the numeric columns that form the rows, or raise if that is ambiguous."""
    numbers = [
        column
        for column in columns
        if column.is_numeric and not column.is_index and not _is_row_number(column)
    ]
    if not numbers:
        raise InvalidRequest(
            f"no column holds numbers, or lists of them, for the rows; it has {_listed(columns)}"
        )
    series: dict[tuple[str, ...], list[TypedColumn]] = {}
    counts = []
    for column in numbers:
        if match := _NUMBERED.fullmatch(column.name):
            series.setdefault((match[1], match[3]), []).append(column)
            counts.append(int(match[2]))
    longest = max(series.values(), key=len, default=[])
    if len(longest) == len(numbers):
        for position, count in enumerate(counts):
            if count != counts[0] + position:  # Tools that sort by name put e10 before e2.
                raise InvalidRequest(
                    f"column {brief(numbers[position].name)} follows "
                    f"{brief(numbers[position - 1].name)}, so one is missing or out of order; "
                    "list them in vector_column="
                )
        return numbers
    mixed = len({column.kind for column in numbers}) > 1 and options.key_column is not False
    in_series = set(longest if longest[1:] else numbers)
    ambiguous = [
        column
        for column in numbers
        if column not in in_series
        or is_key_name(column.name)
        or (mixed and column.kind == "integer")
    ]
    if ambiguous:
        raise InvalidRequest(
            f"{_listed(ambiguous)} may or may not be part of the rows; list the columns that are "
            "with vector_column="
        )
    return numbers
