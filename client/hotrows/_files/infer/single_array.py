"""This module opens a single array, which is either a matrix or a structured array of keys and
rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.errors import InvalidRequest
from hotrows._files.conversion import is_float, rows_a_chunk
from hotrows._files.infer.matrix import open_matrix
from hotrows._files.infer.typed_columns import SAMPLE_ROWS, Column, Kind, choose_columns
from hotrows._files.source import ReadOptions, allow_only
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import Read, Tensor


def open_lone(
    name: str, format: str, array: Tensor, options: ReadOptions, *, asks: bool
) -> TensorSource:
    """Open the array. With `reject_id_column`, a matrix is rejected if one of its columns looks
    like ids.
    """
    fields = array.dtype.names
    if fields is None:
        allow_only(options, "a plain array", "key_column")
        return open_matrix(name, format, array, options, asks=asks)
    allow_only(options, "a structured array", "key_column", "vector_column")
    if len(array.shape) != 1:
        raise InvalidRequest(f"a structured array must be 1-D, not {list(array.shape)}")
    columns = [
        Column(field, _kind(array.dtype[field]), str(array.dtype[field])) for field in fields
    ]
    key, values, details = choose_columns(columns, options, partial(_peek, array))
    rows = _Fields(array, [column.name for column in values])
    keys = _Fields(array, [key.name]) if key else None
    return TensorSource(name, format, options, rows, keys, details=details)


def _peek(array: Tensor, columns: Sequence[Column]) -> dict[Column, list[Any]]:
    if not columns:
        return {}
    with array.open() as read:
        records = read(0, min(array.shape[0], SAMPLE_ROWS, rows_a_chunk(array.dtype.itemsize)))
    samples = {}
    for column in columns:
        field = records[column.name]
        # The code points are not validated yet, so they may not form a str.
        if field.dtype.kind == "U":
            points = np.ascontiguousarray(field).view(f"{field.dtype.byteorder}u4")
            field = np.minimum(points, 0x7F).astype("u1").view(f"S{field.itemsize // 4}")
        elif field.dtype.kind == "O":
            field = np.array([ascii(cell).strip("'") for cell in field], "S")
        samples[column] = field.tolist()
    return samples


def _kind(field: np.dtype[Any]) -> Kind:
    if field.shape:
        return (
            "vector" if field.ndim == 1 and _kind(field.base) in ("integer", "float") else "other"
        )
    if field.kind in "iu":
        return "integer"
    return "float" if is_float(field) else "string" if field.kind in "OSU" else "other"


class _Fields(Tensor):
    """This tensor presents some fields of a structured array as the columns of a matrix."""

    def __init__(self, records: Tensor, names: list[str]) -> None:
        self._records, self._names = records, names
        fields = [records.dtype[name] for name in names]
        bases = {field.base for field in fields}
        self.dtype = bases.pop() if len(bases) == 1 else np.dtype(np.float64)
        self.shape = (records.shape[0], *(fields[0].shape or [len(fields)]))

    @contextmanager
    def open(self) -> Iterator[Read]:
        # A whole record may be far wider than the selected fields.
        step = rows_a_chunk(self._records.dtype.itemsize)

        def read(start: int, stop: int) -> NDArray[Any]:
            matrix = np.empty((stop - start, self.shape[1]), self.dtype)
            for first in range(start, stop, step):
                records = read_records(first, min(first + step, stop))
                place = matrix[first - start :][: len(records)]
                place[:] = np.column_stack([records[name] for name in self._names])
            return matrix

        with self._records.open() as read_records:
            yield read
