"""Turns stored numbers into the rows of a Chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._dtypes import FLOAT32, FLOATS
from hotrows._errors import InvalidRequest, Reason
from hotrows._formats.source import CHUNK_BYTES
from hotrows._settings import MAX_DIM

_KEY_BYTES = 64  # What a key is reckoned at, which bounds the count of strings in a chunk.


class Where(NamedTuple):
    """The place in its source of an array of rows. Its methods take the array's own indexes."""

    start: int
    describe: Callable[[int], str]
    """Names a row of the source, as a person would look for it."""

    def after(self, rows: int) -> "Where":
        return Where(self.start + rows, self.describe)

    def refusal(self, row: int, problem: str, reason: Reason | None = None) -> InvalidRequest:
        """Return an error about a row, whose description replaces the first {} in `problem`."""
        position = self.start + row
        message = problem.replace("{}", self.describe(position), 1)
        return InvalidRequest(message, reason=reason, position=position)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in FLOATS.values()


def row_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    if not is_float(stored) and stored.kind not in "iu":
        raise InvalidRequest(f"rows must be real numbers, not {stored.name}")
    native = stored if stored.isnative else stored.newbyteorder()
    return native if native in FLOATS.values() else FLOAT32


def describe_values(stored: np.dtype[Any]) -> str:
    kept = row_dtype(stored).name
    return kept if stored.name == kept else f"{stored.name}, rounded to {kept}"


def check_dim(dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise InvalidRequest(f"its rows have {dim:,} values, but dim must be 1 to {MAX_DIM:,}")


def rows_a_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // (row_bytes + _KEY_BYTES))


def to_rows(stored: NDArray[Any], where: Where) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        rows = stored.astype(row_dtype(stored.dtype), order="C", copy=False)
    if stored.dtype.itemsize > 4 and np.isinf(rows).any():
        for row, column in np.argwhere(np.isinf(rows) & np.isfinite(stored))[:1]:
            raise where.refusal(
                int(row),
                f"{{}} has the value {stored[row, column]!s}, which is out of range for float32",
                Reason.VALUE_OUT_OF_RANGE,
            )
    return rows
