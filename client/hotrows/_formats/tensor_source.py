"""A source whose rows, keys and optimizer state are tensors of one length."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from hotrows._errors import InvalidRequest
from hotrows._formats.keys import key_type_of, to_keys
from hotrows._formats.source import Chunk, Found, ReadOptions, Source
from hotrows._formats.table_file import About
from hotrows._formats.tensors import Tensor
from hotrows._formats.values import (
    Where,
    check_dim,
    describe_values,
    row_dtype,
    rows_a_chunk,
    to_rows,
)
from hotrows._settings import KeyType


def checked_key_type(what: str, keys: Tensor, num_rows: int, options: ReadOptions) -> KeyType:
    keys.check(what)
    if keys.shape not in ((num_rows,), (num_rows, 1)):
        raise InvalidRequest(
            f"there are {num_rows:,} rows, so the keys must have the shape [{num_rows}], "
            f"but {what} has {list(keys.shape)}"
        )
    return key_type_of(what, keys.dtype, options.key_type)


class TensorSource(Source):
    def __init__(
        self,
        name: str,
        format: str,
        options: ReadOptions,
        rows: Tensor,
        keys: Tensor | None = None,
        *,
        details: dict[str, str] | None = None,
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
        self.found = Found(
            format=format,
            num_rows=num_rows,
            dim=dim,
            key_type=checked_key_type(details["keys"], keys, num_rows, options) if keys else None,
            dtype=row_dtype(rows.dtype).name,
            details={"values": describe_values(rows.dtype)} | details,
        )
        self._rows, self._keys = rows, keys
        self._state: Tensor | None = None

    def exported_from(self, about: About, state: Tensor | None) -> None:
        self._state = state
        self.found = replace(self.found, about=about, has_state=state is not None)

    def chunks(self) -> Iterator[Chunk]:
        num_rows, key_type = self.found.num_rows, self.found.key_type
        row_bytes = self.found.dim * max(4, self._rows.dtype.itemsize)
        row_bytes += self._keys.dtype.itemsize if self._keys else 0
        row_bytes += self._state.shape[1] * 4 if self._state else 0
        step = rows_a_chunk(row_bytes)
        with ExitStack() as stack:
            read_rows = stack.enter_context(self._rows.open())
            read_keys = stack.enter_context(self._keys.open()) if self._keys else None
            read_state = stack.enter_context(self._state.open()) if self._state else None
            for start in range(0, num_rows, step):
                run = start, min(start + step, num_rows)
                where = Where(start, self.where)
                yield Chunk(
                    to_keys(read_keys(*run), key_type, where) if read_keys and key_type else None,
                    to_rows(read_rows(*run), where),
                    read_state(*run) if read_state else None,
                )
