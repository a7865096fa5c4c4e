"""This module has the sources that read from tensors.

`TensorSource` reads everything from tensors, and `SourceWithKeys` adds a tensor of keys to another
source.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.settings import KeyType
from hotrows._common.table_file import TableMetadata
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
from hotrows._files.source import ReadOptions, Source, SourceInfo, row_label
from hotrows._files.tensors import SourceTensor


def checked_key_type(what: str, keys: SourceTensor, num_rows: int, options: ReadOptions) -> KeyType:
    keys.check(what)
    if keys.shape not in ((num_rows,), (num_rows, 1)):
        raise InvalidRequest(
            f"there are {num_rows:,} rows, so the keys must have the shape [{num_rows}], "
            f"but {what} has {list(keys.shape)}"
        )
    return key_type_of(what, keys.dtype, options.key_type)


class TensorSource(Source):
    """A `TensorSource` reads rows and any keys and optimizer state from tensors of equal length."""

    def __init__(
        self,
        name: str,
        format: str,
        options: ReadOptions,
        rows: SourceTensor,
        keys: SourceTensor | None = None,
        details: dict[str, str] | None = None,
        about: TableMetadata | None = None,
        state: SourceTensor | None = None,
    ) -> None:
        details = details or {}
        what = details.get("rows", "it")
        rows.check(what)
        if len(rows.shape) != 2:
            raise InvalidRequest(
                f"rows must have the shape [rows, dim], but {what} has {list(rows.shape)}"
            )
        num_rows, dim = rows.shape
        check_dim(dim)
        self.name = name
        self.found = SourceInfo(
            format=format,
            num_rows=num_rows,
            dim=dim,
            key_type=checked_key_type(details["keys"], keys, num_rows, options) if keys else None,
            dtype=row_dtype(rows.dtype).name,
            details={"values": describe_values(rows.dtype)} | details,
            about=about,
            has_state=state is not None,
        )
        self._rows, self._keys, self._state = rows, keys, state

    def chunks(self) -> Iterator[Chunk]:
        num_rows, key_type = self.found.num_rows, self.found.key_type
        row_bytes = self.found.dim * max(4, self._rows.dtype.itemsize)
        row_bytes += self._keys.dtype.itemsize if self._keys else 0
        row_bytes += self._state.shape[1] * 4 if self._state else 0
        step = rows_per_chunk(row_bytes)
        with ExitStack() as stack:
            read_rows = stack.enter_context(self._rows.open())
            read_keys = stack.enter_context(self._keys.open()) if self._keys else None
            read_state = stack.enter_context(self._state.open()) if self._state else None
            for start in range(0, num_rows, step):
                stop = min(start + step, num_rows)
                locator = SourceLocator(start, row_label)
                keys = None
                if read_keys and key_type:
                    keys = convert_keys(read_keys(start, stop), key_type, locator)
                rows = convert_rows(read_rows(start, stop), locator)
                yield Chunk(keys, rows, read_state(start, stop) if read_state else None)


class SourceWithKeys(Source):
    """A `SourceWithKeys` adds the keys of the `keys=` option to a source that has only rows."""

    def __init__(self, source: Source, keys: SourceTensor, what: str, options: ReadOptions) -> None:
        found = source.found
        if found.key_type is not None:
            raise InvalidRequest(
                "it has keys of its own; leave keys= out, or pass key_column=False to replace them"
            )
        self._source, self._keys = source, keys
        self._key_type = checked_key_type(what, keys, found.num_rows, options)
        self.name = source.name
        self.found = replace(found, key_type=self._key_type, details=found.details | {"keys": what})

    def chunks(self) -> Iterator[Chunk]:
        start = 0
        with self._keys.open() as read:
            for chunk in self._source.chunks():
                stop = start + len(chunk.rows)
                locator = SourceLocator(start, row_label)
                yield chunk._replace(keys=convert_keys(read(start, stop), self._key_type, locator))
                start = stop

    def describe_row(self, row: int) -> str:
        return self._source.describe_row(row)
