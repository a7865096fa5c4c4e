"""This module reads a Parquet file or a folder of Parquet parts."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.settings import KeyType
from hotrows._common.table_file import Span, TableMetadata
from hotrows._files.conversion import (
    SourceLocator,
    check_dim,
    convert_keys,
    convert_rows,
    describe_values,
    key_type_of,
    row_dtype,
    rows_per_chunk,
)
from hotrows._files.infer.key_choice import is_key_name
from hotrows._files.infer.part_order import order_problem
from hotrows._files.infer.typed_columns import choose_columns
from hotrows._files.optional_imports import require
from hotrows._files.parquet.parts import (
    LostIndex,
    ParquetPart,
    has_continuous_index,
    open_part,
    read_layout,
    row_ranges,
    sample_columns,
    without_dictionary,
)
from hotrows._files.source import ReadOptions, Source, SourceInfo, reject_other_options, row_label
from hotrows._files.tensors import FileTensor

# These estimate pyarrow's memory use: it holds a page and a dictionary for each column that it is
# reading.
_BYTES_PER_COLUMN = 3 << 20
_OVERHEAD_PER_COLUMN = 64 << 10
_COLUMNS_AT_ONCE = 64
_WIDEST_AT_ONCE = 200 << 20  # Above this estimate in bytes, the columns are read in bands.

# This function yields Arrow batches of some columns of a row group, each with a locator for its
# rows.
_Batches = Callable[[list[str], int], Iterator[tuple[Any, SourceLocator]]]


def _part_locator(start: int) -> SourceLocator:
    """Return a locator whose messages count a part's rows, and whose positions count all rows."""
    return SourceLocator(start, lambda row: row_label(row - start))


def _numpy_dtype(type: Any) -> np.dtype[Any]:
    """Return the dtype that `_numbers` gives for a numeric column of this type."""
    return _numbers(require("pyarrow").nulls(0, type)).dtype


def _numbers(column: Any) -> NDArray[Any]:
    pa = require("pyarrow")
    column = without_dictionary(column)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _first_null(column: Any) -> int:
    return int(np.argmax(column.is_null().to_numpy(zero_copy_only=False)))


def _reject_nulls(column: Any, locator: SourceLocator, problem: str) -> None:
    if column.null_count:
        raise locator.error(_first_null(column), problem, Reason.MISSING_VALUE)


class ParquetSource(Source):
    """A `ParquetSource` reads rows from one column of lists, or from one column per dimension."""

    def __init__(self, name: str, paths: list[str], options: ReadOptions) -> None:
        reject_other_options(options, "Parquet", "key_column", "vector_column")
        self.name = name
        layout = read_layout(paths)
        self._parts, columns, self._types, metadata_json, lost = layout
        key, values, details = choose_columns(columns, options, partial(sample_columns, layout))
        self._key = key.name if key else None
        self._values = [column.name for column in values]
        self._is_list = values[0].kind == "vector"
        if any(name not in self._types for name in self._values):
            raise InvalidRequest("vector_column= names pandas' index")
        if paths != [name]:
            details["parts"] = f"{len(paths):,}, in the order of their names"
        if options.key_column is None:
            self._check_no_key_is_lost(lost)
            if not key and paths != [name]:
                self._check_order_is_known()

        about = TableMetadata.from_json(metadata_json, name) if metadata_json else None
        if self._is_list:
            stored = _numpy_dtype(self._types[self._values[0]].value_type)
            dim = self._list_length(options.dim or (about.settings.dim if about else None))
        else:
            stored = np.result_type(*{_numpy_dtype(self._types[name]) for name in self._values})
            dim = len(values)
        check_dim(dim)
        self._stored, dtype = stored, row_dtype(stored).name
        # Other tools keep the metadata when they change the columns, so it is used only if it still
        # matches.
        if about and about.settings.dim == dim and stored == np.float32:
            details["exported from"] = f"table {brief(about.name)}"
            dtype = "float32" if about.settings.dtype == "int8" else about.settings.dtype
        else:
            about = None
        self.found = SourceInfo(
            format="parquet",
            num_rows=sum(part.num_rows for part in self._parts),
            dim=dim,
            key_type=(options.key_type or self._key_type(key.name, key.kind)) if key else None,
            dtype=dtype,
            details=details | {"values": describe_values(stored)},
            about=about,
        )

    def _key_type(self, name: str, kind: str) -> KeyType:
        if kind == "string":
            return "string"
        stored = _numpy_dtype(self._types[name]) if name in self._types else np.dtype(np.int64)
        # Any other numeric key column is a decimal or a float.
        return key_type_of(name, stored) if stored.kind in "iu" else "int64"

    def _check_no_key_is_lost(self, index: LostIndex | None) -> None:
        folders = os.path.relpath(self._parts[0].path, self.name).split(os.sep)[:-1]
        partitions = [folder.partition("=")[0] for folder in folders if "=" in folder]
        advice = (
            "write the keys as a column, as reset_index() does in pandas, or pass key_column=: "
            "a column that has them, or False if there are none"
        )
        key_is_named = is_key_name(self._key or "")
        for column in partitions:
            if is_key_name(column) and not key_is_named:
                raise InvalidRequest(
                    f"it is partitioned by {brief(column)}, so its parts lack that column; {advice}"
                )
        if not index:
            return
        # A lost index of plain row numbers matters only for a dense table whose rows partitioning
        # has reordered.
        matters = (partitions and not self._key) if index.is_row_numbers else not key_is_named
        if index.name or matters:
            which = f" {brief(index.name)}" if index.name else ""
            raise InvalidRequest(
                f"pandas' index{which} was lost when the rows were partitioned or filtered, so "
                f"nothing says which row is which; {advice}"
            )

    def _check_order_is_known(self) -> None:
        problem = order_problem([os.path.relpath(part.path, self.name) for part in self._parts])
        if problem and not has_continuous_index(self._parts):
            raise InvalidRequest(
                f"it has no column of keys, so a row's place is its id, but {problem}; write the "
                "keys as a column that it is not partitioned by, or pass key_column=False to "
                "number the rows in the order of the parts' names"
            )

    def _list_length(self, otherwise: int | None) -> int:
        """Return the length of the first row's list. `otherwise` is for a source without rows."""
        (name,) = self._values
        for part in self._parts:
            if part.num_rows:
                with open_part(part.path) as file:
                    for batch in file.iter_batches(1, columns=[name], use_threads=False):
                        locator = _part_locator(0)
                        _reject_nulls(batch[name], locator, f"{{}} is null in column {brief(name)}")
                        if not (first := batch[name][0].as_py()):
                            raise locator.error(0, "{} has length 0")
                        return len(first)
        length: int | None = getattr(self._types[name], "list_size", otherwise)
        if length is None:
            raise InvalidRequest("it has no rows to tell their length; pass dim=")
        return length

    def describe_row(self, row: int) -> str:
        for part, rows in row_ranges(self._parts):
            if row < rows.stop and part.path != self.name:
                return f"{row_label(row - rows.start)} of {os.path.relpath(part.path, self.name)}"
        return row_label(row)

    def chunks(self) -> Iterator[Chunk]:
        for part, rows in row_ranges(self._parts):
            with open_part(part.path) as file:
                start, locator = 0, _part_locator(rows.start)
                for group in range(file.num_row_groups):
                    stop = start + file.metadata.row_group(group).num_rows
                    with closing(self._read_group(part, locator, file, group, start)) as chunks:
                        for chunk in chunks:
                            start += len(chunk.rows)
                            if start > stop:
                                break
                            yield chunk
                    if start != stop:
                        raise InvalidRequest(
                            f"row group {group} is damaged: it ends at row {start:,}, not {stop:,}"
                        )

    def _read_group(
        self, part: ParquetPart, part_locator: SourceLocator, file: Any, group: int, start: int
    ) -> Generator[Chunk, None, None]:
        def batches(names: list[str], size: int) -> Iterator[tuple[Any, SourceLocator]]:
            first = start
            for batch in file.iter_batches(size, [group], names, use_threads=False):
                yield batch, part_locator.after(first)
                first += batch.num_rows

        step = rows_per_chunk(self.found.dim * max(4, self._stored.itemsize))
        length = file.metadata.row_group(group).num_rows
        # A page is seldom over a megabyte, and a short column needs memory only in proportion to
        # its values.
        column_bytes = min(_BYTES_PER_COLUMN, 3 * length * self._stored.itemsize)
        if len(self._values) * (column_bytes + _OVERHEAD_PER_COLUMN) <= _WIDEST_AT_ONCE:
            blocks = (self._rows(b, self._values, at) for b, at in batches(self._values, step))
        else:
            blocks = self._in_bands(batches, length, step)
        key, key_type = self._key, self.found.key_type
        key_batches = batches([key], step) if key and key in self._types else None
        done = start
        for rows in blocks:
            keys, locator = None, part_locator.after(done)
            if key_type and key_batches:
                batch, _ = next(key_batches, (None, None))
                if batch is None or batch.num_rows != len(rows):
                    raise locator.error(0, "its columns differ in length, near {}")
                keys = convert_keys(self._keys(batch[key], locator), key_type, locator)
            elif key_type and part.range_index is not None:
                labels = np.fromiter(part.range_index[done : done + len(rows)], np.int64)
                keys = convert_keys(labels, key_type, locator)
            done += len(rows)
            yield Chunk(keys, rows)

    def _in_bands(
        self, batches: _Batches, length: int, step: int
    ) -> Generator[NDArray[Any], None, None]:
        """Save memory by reading a wide row group in bands of columns, via a temporary file."""
        names, dtype = self._values, row_dtype(self._stored)
        bands = [names[i : i + _COLUMNS_AT_ONCE] for i in range(0, len(names), _COLUMNS_AT_ONCE)]
        with tempfile.TemporaryFile() as spill, ExitStack() as stack:
            reads = []
            for band in bands:
                span = Span(dtype, (length, len(band)), spill.tell())
                for batch, locator in batches(band, rows_per_chunk(len(band) * dtype.itemsize)):
                    spill.write(self._rows(batch, band, locator).data)
                if spill.tell() != span.start + span.nbytes:
                    raise InvalidRequest(f"column {brief(band[0])} is damaged: it lacks rows")
                spilled = FileTensor(lambda: nullcontext(spill), span)
                reads.append(stack.enter_context(spilled.open()))
            for first in range(0, length, step):
                yield np.hstack([read(first, min(first + step, length)) for read in reads])

    def _keys(self, column: Any, locator: SourceLocator) -> NDArray[Any]:
        pa = require("pyarrow")
        _reject_nulls(column, locator, "the key of {} is null")
        column = without_dictionary(column)
        if pa.types.is_decimal(column.type):
            column = column.cast(pa.string())
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            # Invalid UTF-8 is then reported later, with its row.
            column = column.cast(pa.large_binary())
        return np.array(column.to_numpy(zero_copy_only=False))

    def _rows(self, batch: Any, names: list[str], locator: SourceLocator) -> NDArray[Any]:
        if self._is_list:
            return convert_rows(self._lists(batch[names[0]], locator), locator)
        stored = np.empty((len(names), batch.num_rows), self._stored)
        for name, destination in zip(names, stored, strict=True):
            column = batch[name]
            _reject_nulls(column, locator, f"{{}} is null in column {brief(name)}")
            destination[:] = _numbers(column)
        return convert_rows(stored.T, locator)

    def _lists(self, column: Any, locator: SourceLocator) -> NDArray[Any]:
        dim = self.found.dim
        _reject_nulls(column, locator, f"{{}} is null in column {brief(self._values[0])}")
        lengths = column.value_lengths().to_numpy()
        for row in np.flatnonzero(lengths != dim)[:1].tolist():
            raise locator.error(row, f"{{}} has length {lengths[row]}, not {dim}")
        values = column.flatten()
        if values.null_count:
            row, position = divmod(_first_null(values), dim)
            problem = f"{{}} has a null at position {position}"
            raise locator.error(row, problem, Reason.MISSING_VALUE)
        return _numbers(values).reshape(-1, dim).copy()  # Arrow's memory is read-only.
