"""This module finds a Parquet folder's parts, reads their footers and samples their columns."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from hotrows._common.errors import InvalidRequest
from hotrows._common.files import reporting_file_errors
from hotrows._common.formatting import brief, format_list
from hotrows._common.table_file import METADATA_KEY
from hotrows._files.infer.key_choice import are_whole
from hotrows._files.infer.part_order import check_complete, natural_order
from hotrows._files.infer.typed_columns import SAMPLE_ROWS, ColumnKind, TypedColumn
from hotrows._files.optional_imports import require

MAGIC = b"PAR1"
# This is per column. Without a buffer, pyarrow reads a column's whole row group at once.
_BUFFER_BYTES = 64 << 10


class ParquetPart(NamedTuple):
    """A `ParquetPart` is one of the Parquet files that make up a source."""

    path: str
    num_rows: int
    range_index: range | None  # pandas stores a range index in the footer, and not as a column.


class LostIndex(NamedTuple):
    """A `LostIndex` is an index in pandas' metadata that cannot be matched to the rows."""

    name: str | None
    is_row_numbers: bool  # Whether the index was 0, 1, 2...


class ParquetLayout(NamedTuple):
    """A `ParquetLayout` holds what the footers of all parts say about the columns and the table."""

    parts: list[ParquetPart]
    columns: list[TypedColumn]
    types: dict[str, Any]  # Arrow's type for each column. A range index has no entry.
    metadata_json: bytes | None
    lost: LostIndex | None


def _raise(error: OSError) -> None:
    raise error


def find_parts(folder: str) -> list[str]:
    """Return the paths of a folder's parts in natural order.

    Names that start with "_" or "." are skipped, because Spark, Hive and Dask use them for
    bookkeeping.
    """
    parts: list[str] = []
    others: list[str] = []
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            raise InvalidRequest(f"a link leads to {parent} twice")
        seen.add(real)
        if "_delta_log" in folders or ".hoodie" in folders:
            raise InvalidRequest(
                "it is a Delta or Hudi table, which keeps deleted rows in its parts; "
                "write it out as plain Parquet"
            )
        if "_temporary" in folders and "_SUCCESS" not in files:
            raise InvalidRequest("it has _temporary and no _SUCCESS: its job has not finished")
        folders[:] = [name for name in folders if not name.startswith(("_", "."))]
        for name in files:
            if not name.startswith(("_", ".")) and not name.lower().endswith(".crc"):
                path = os.path.join(parent, name)
                (parts if _is_part(path) else others).append(path)
    if not parts:
        names = sorted(brief(os.path.relpath(path, folder)) for path in others)
        raise InvalidRequest(
            "a folder must hold Parquet parts, or HugeCTR's 'key' and 'emb_vector'; for any other "
            f"format, name a file. Its files: {format_list(names, 5)}"
        )
    check_complete([os.path.relpath(path, folder) for path in parts])
    return sorted(parts, key=lambda path: (natural_order(path), path))


def _is_part(path: str) -> bool:
    """Return whether a file is a part.

    The name alone suffices, so a damaged part is rejected and not skipped.
    """
    stem, extension = os.path.splitext(os.path.basename(path).lower())
    if extension in (".parquet", ".pq", ".parq"):
        return True
    if not extension and (stem.startswith("part") or stem[:1].isdigit()):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def open_part(path: str) -> Iterator[Any]:
    pa, pq = require("pyarrow"), require("pyarrow.parquet")
    # The file is opened here because pyarrow would treat some paths as addresses of remote stores.
    with reporting_file_errors(path), open(path, "rb", buffering=0) as file:
        try:
            yield pq.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):
                raise
            cause = ascii(str(error).strip()[:200])
            raise InvalidRequest(f"it is damaged, cut short or not Parquet: {cause}") from None


def read_layout(paths: list[str]) -> ParquetLayout:
    parts: list[ParquetPart] = []
    types: dict[str, Any] = {}
    metadata_values, range_names = set(), set()
    lost = None
    for path in paths:
        with open_part(path) as file:
            schema, footer = file.schema_arrow, file.metadata
            schema_metadata = schema.metadata or {}
            indexes, range_name, index = _pandas_index(schema_metadata)
            # A partition or a filtered copy still records the range of the whole original frame.
            if index is not None and len(index) != footer.num_rows:
                if range_name not in schema.names:
                    lost = lost or LostIndex(range_name, (index.start, index.step) == (0, 1))
                range_name = index = None
            for level in indexes:
                if level not in schema.names and not level.startswith("__index_level_"):
                    lost = LostIndex(level, is_row_numbers=False)
            grouped = sum(footer.row_group(i).num_rows for i in range(footer.num_row_groups))
            if not 0 <= grouped == footer.num_rows:
                raise InvalidRequest(
                    f"its footer is damaged: it counts {footer.num_rows:,} and {grouped:,} rows"
                )
            if not parts:
                types = {field.name: field.type for field in schema}
                columns = [
                    TypedColumn(
                        field.name, _kind(field.type), str(field.type), field.name in indexes
                    )
                    for field in schema
                ]
            else:
                _check_agrees(schema, types, paths[0])
        parts.append(ParquetPart(path, footer.num_rows, index))
        metadata_values.add(schema_metadata.get(METADATA_KEY.encode()))
        range_names.add(range_name)
    name = range_names.pop() if len(range_names) == 1 else None
    if all(part.range_index is not None for part in parts) and (name or not _is_row_numbers(parts)):
        name = name or "__index_level_0__"
        if name not in types:
            columns.append(TypedColumn(name, "integer", "int64", is_index=True))
    metadata_json = metadata_values.pop() if len(metadata_values) == 1 else None
    return ParquetLayout(parts, columns, types, metadata_json, lost)


def row_ranges(parts: list[ParquetPart]) -> Iterator[tuple[ParquetPart, range]]:
    """Yield each part with the range of row numbers that it covers in the whole source."""
    start = 0
    for part in parts:
        yield part, range(start, start + part.num_rows)
        start += part.num_rows


def _is_row_numbers(parts: list[ParquetPart]) -> bool:
    """Return whether the index merely numbers the rows, within each part or across all parts."""
    return all(part.range_index in (range(len(rows)), rows) for part, rows in row_ranges(parts))


def has_continuous_index(parts: list[ParquetPart]) -> bool:
    """Return whether the index continues from each part to the next, which confirms their order."""
    return len(parts) > 1 and all(part.range_index == rows for part, rows in row_ranges(parts))


def _pandas_index(
    schema_metadata: dict[bytes, bytes],
) -> tuple[list[str], str | None, range | None]:
    """Return the names of the index columns, and the name and values of an index in the footer."""
    if b"pandas" not in schema_metadata:
        return [], None, None
    try:
        entries = json.loads(schema_metadata[b"pandas"])["index_columns"]
        if len(entries) == 1 and isinstance(entry := entries[0], dict):
            index = range(entry["start"], entry["stop"], entry["step"])
            if not all(-(2**63) <= n < 2**63 for n in (index.start, index.stop, len(index))):
                raise ValueError(index)
            return [], None if entry["name"] is None else str(entry["name"]), index
        return [entry for entry in entries if isinstance(entry, str)], None, None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"its pandas metadata is damaged: {brief(str(error))}") from None


def _is_list(type: Any) -> bool:
    types = require("pyarrow").types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def _kind(type: Any) -> ColumnKind:
    types = require("pyarrow").types
    if types.is_dictionary(type):
        return _kind(type.value_type)
    if _is_list(type):
        numbers = types.is_floating(type.value_type) or types.is_integer(type.value_type)
        return "vector" if numbers else "other"
    if types.is_integer(type) or (types.is_decimal(type) and type.scale == 0):
        return "integer"
    if types.is_floating(type) or types.is_decimal(type):
        return "float"
    return "string" if _logical_type(type) in ("string", "binary") else "other"


def _logical_type(type: Any) -> str:
    """Describe a type without the encoding details in which writers differ for the same values."""
    if _is_list(type):
        return f"a list of {_logical_type(type.value_type)}"
    if require("pyarrow").types.is_dictionary(type):
        return _logical_type(type.value_type)
    return str(type).removeprefix("large_").removesuffix("_view")


def _check_agrees(schema: Any, types: dict[str, Any], first: str) -> None:
    ours = {field.name: _logical_type(field.type) for field in schema}
    theirs = {name: _logical_type(type) for name, type in types.items()}
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InvalidRequest(
                f"the parts disagree: column {brief(name)} is {ours.get(name, 'missing')} here, "
                f"but {theirs.get(name, 'missing')} in {first}"
            )


def sample_columns(
    layout: ParquetLayout, columns: Sequence[TypedColumn]
) -> dict[TypedColumn, list[Any]]:
    samples: dict[TypedColumn, list[Any]] = {column: [] for column in columns}
    part = next((part for part in layout.parts if part.num_rows), None)
    if not part or not columns:
        return samples
    with open_part(part.path) as file:
        bounds = _fractional_bounds(file, {c.name for c in columns if c.kind == "float"})
        unread = []
        for column in columns:
            if column.name not in layout.types:
                samples[column] = list((part.range_index or ())[:SAMPLE_ROWS])
            elif column.name in bounds:
                samples[column] = bounds[column.name]
            else:
                unread.append(column)
        if unread:
            names = [column.name for column in unread]
            for batch in file.iter_batches(SAMPLE_ROWS, columns=names, use_threads=False):
                return samples | {
                    column: _non_null_values(batch[column.name], column) for column in unread
                }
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


def without_dictionary(array: Any) -> Any:
    """Return an Arrow array as plain values, if it is dictionary-encoded."""
    is_encoded = require("pyarrow").types.is_dictionary(array.type)
    return array.dictionary_decode() if is_encoded else array


def _non_null_values(array: Any, column: TypedColumn) -> list[Any]:
    array = without_dictionary(array)
    if column.kind == "string":
        array = array.cast(require("pyarrow").large_binary())
    return [value for value in array.to_pylist() if value is not None]
