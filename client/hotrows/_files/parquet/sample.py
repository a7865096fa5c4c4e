"""This module samples the first rows of Parquet columns."""

from collections.abc import Sequence
from typing import Any

from hotrows._files.infer.columns import SAMPLE_ROWS, Column
from hotrows._files.infer.key_choice import are_whole
from hotrows._files.optional_imports import needs
from hotrows._files.parquet.parts import Layout, open_part


def peek(layout: Layout, columns: Sequence[Column]) -> dict[Column, list[Any]]:
    samples: dict[Column, list[Any]] = {column: [] for column in columns}
    part = next((part for part in layout.parts if part.num_rows), None)
    if not part or not columns:
        return samples
    with open_part(part.path) as file:
        bounds = _fractional_bounds(file, {c.name for c in columns if c.kind == "float"})
        unread = []
        for column in columns:
            if column.name not in layout.types:
                samples[column] = list((part.labels or ())[:SAMPLE_ROWS])
            elif column.name in bounds:
                samples[column] = bounds[column.name]
            else:
                unread.append(column)
        if unread:
            names = [column.name for column in unread]
            for batch in file.iter_batches(SAMPLE_ROWS, columns=names, use_threads=False):
                return samples | {column: _values(batch[column.name], column) for column in unread}
    return samples


def _fractional_bounds(file: Any, names: set[str]) -> dict[str, list[float]]:
    """Return the minimum and maximum of each float column for which they are not both whole.

    These statistics are in the footer, so they rule out most float columns as ids without reading a
    page.
    """
    bounds = {}
    group = file.metadata.row_group(0)
    for index in range(group.num_columns if names else 0):
        chunk = group.column(index)
        if chunk.path_in_schema in names and chunk.is_stats_set:
            ends = [chunk.statistics.min, chunk.statistics.max]
            if all(isinstance(end, float) for end in ends) and not are_whole(ends):
                bounds[chunk.path_in_schema] = ends
    return bounds


def _values(array: Any, column: Column) -> list[Any]:
    pa = needs("pyarrow")
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if column.kind == "string":
        array = array.cast(pa.large_binary())
    return [value for value in array.to_pylist() if value is not None]
