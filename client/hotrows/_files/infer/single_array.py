"""This module opens a single array: a matrix or a structured array of keys and rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.errors import InvalidRequest
from hotrows._files.conversion import is_float, rows_per_chunk
from hotrows._files.infer.matrix import open_matrix
from hotrows._files.infer.typed_columns import SAMPLE_ROWS, ColumnKind, TypedColumn, choose_columns
from hotrows._files.source import ReadOptions, reject_other_options
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import ReadRows, SourceTensor


def open_single_array(
    name: str, format: str, array: SourceTensor, options: ReadOptions, *, reject_id_column: bool
) -> TensorSource:
    """Open the array.

    With `reject_id_column`, a matrix is rejected if one of its columns looks like ids.
    """
    fields = array.dtype.names
    if fields is None:
        reject_other_options(options, "a plain array", "key_column")
        return open_matrix(name, format, array, options, reject_id_column=reject_id_column)
    reject_other_options(options, "a structured array", "key_column", "vector_column")
    if len(array.shape) != 1:
        raise InvalidRequest(f"a structured array must be 1-D, not {list(array.shape)}")
    columns = [
        TypedColumn(field, _kind(array.dtype[field]), str(array.dtype[field])) for field in fields
    ]
    key, values, details = choose_columns(columns, options, partial(_sample_fields, array))
    rows = _RecordFields(array, [column.name for column in values])
    keys = _RecordFields(array, [key.name]) if key else None
    return TensorSource(name, format, options, rows, keys, details=details)


def _sample_fields(
    array: SourceTensor, columns: Sequence[TypedColumn]
) -> dict[TypedColumn, list[Any]]:
    if not columns:
        return {}
    with array.open() as read:
        records = read(0, min(array.shape[0], SAMPLE_ROWS, rows_per_chunk(array.dtype.itemsize)))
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


def _kind(field: np.dtype[Any]) -> ColumnKind:
    if field.shape:
        is_vector = field.ndim == 1 and _kind(field.base) in ("integer", "float")
        return "vector" if is_vector else "other"
    if field.kind in "iu":
        return "integer"
    return "float" if is_float(field) else "string" if field.kind in "OSU" else "other"


class _RecordFields(SourceTensor):
    """This tensor presents some fields of a structured array as the columns of a matrix."""

    def __init__(self, records: SourceTensor, names: list[str]) -> None:
        self._records, self._names = records, names
        fields = [records.dtype[name] for name in names]
        bases = {field.base for field in fields}
        self.dtype = bases.pop() if len(bases) == 1 else np.dtype(np.float64)
        self.shape = (records.shape[0], *(fields[0].shape or [len(fields)]))

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        # A whole record may be far wider than the selected fields.
        step = rows_per_chunk(self._records.dtype.itemsize)

        def read(start: int, stop: int) -> NDArray[Any]:
            matrix = np.empty((stop - start, self.shape[1]), self.dtype)
            for first in range(start, stop, step):
                records = read_records(first, min(first + step, stop))
                destination = matrix[first - start :][: len(records)]
                destination[:] = np.column_stack([records[name] for name in self._names])
            return matrix

        with self._records.open() as read_records:
            yield read
