"""This module opens a matrix that may have its keys in one column, as in np.c_[ids, rows]."""

from dataclasses import replace

import numpy as np

from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._files.infer.key_choice import key_or_value_message, look_like_ids
from hotrows._files.infer.typed_columns import SAMPLE_ROWS
from hotrows._files.source import ReadOptions
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import MappedTensor, SourceTensor


def open_matrix(
    name: str,
    format: str,
    matrix: SourceTensor,
    options: ReadOptions,
    *,
    reject_id_column: bool,
    details: dict[str, str] | None = None,
) -> TensorSource:
    """Open a matrix.

    With `reject_id_column`, raise if a column looks like ids and no option says what it is.
    """
    column = options.key_column
    if column is None or column is False or len(matrix.shape) != 2:
        source = TensorSource(name, format, options, matrix, details=details)
        if reject_id_column and column is None and options.dim != source.found.dim:
            _reject_id_column(matrix)
        return source
    details = details or {}
    matrix.check(details.get("rows", "it"))
    width = matrix.shape[1]
    if not isinstance(column, int) or not 0 <= column < width:
        raise InvalidRequest(
            f"key_column={brief(column)} is not one of the columns, 0 to {width - 1}",
            reason=Reason.COLUMN_NOT_FOUND,
        )
    # A matrix of floats stores its keys as floats too. Each is checked to be whole.
    if matrix.dtype.kind == "f":
        options = replace(options, key_type=options.key_type or "int64")
    rows = _columns(matrix, [index for index in range(width) if index != column])
    details = details | {"keys": f"column {column}"}
    return TensorSource(name, format, options, rows, _columns(matrix, [column]), details)


def _reject_id_column(matrix: SourceTensor) -> None:
    # 16-bit floats hold too few integers to be ids, and all their large values are whole.
    if matrix.dtype.kind != "f" or matrix.dtype.itemsize < 4 or matrix.shape[0] < 2:
        return
    with matrix.open() as read:
        sample = read(0, min(matrix.shape[0], SAMPLE_ROWS))
    with np.errstate(invalid="ignore"):
        has_fractions = (np.isfinite(sample) & (sample != np.trunc(sample))).any(axis=0)
    if has_fractions.any():
        for column in np.flatnonzero(~has_fractions):
            if look_like_ids(sample[:, column].astype(float).tolist()):
                raise InvalidRequest(key_or_value_message(str(column)))


def _columns(matrix: SourceTensor, columns: list[int]) -> SourceTensor:
    return MappedTensor(matrix, matrix.dtype, len(columns), lambda rows: rows.take(columns, axis=1))
