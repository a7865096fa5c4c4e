"""Puts a table together from the pieces of a scan."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._dtypes import largest


class Piece(NamedTuple):
    keys: NDArray[Any] | None  # None in a dense table.
    rows: NDArray[Any]


class Scan:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.keys: NDArray[Any] = np.empty(0, np.int64)
        self.rows: NDArray[Any] = np.empty((0, 0), dtype)
        self._filled: int | None = None

    def restart(self) -> None:
        self._filled = None

    @property
    def whole(self) -> bool:
        return self._filled == len(self.rows)

    def add(self, piece: Piece, num_rows: int) -> None:
        keys, rows = piece
        dtype = self.rows.dtype
        if self._filled is None:
            self._filled = 0
            self.rows = np.empty((num_rows, rows.shape[1]), dtype)
            self.keys = (
                np.arange(num_rows, dtype=np.int64)
                if keys is None
                else np.empty(num_rows, keys.dtype)
            )
        if dtype != rows.dtype and dtype.itemsize < 4:  # Saturate, as a lookup does.
            most = largest(dtype)
            rows = rows.astype(np.float32).clip(-most, most)
        span = slice(self._filled, self._filled + len(rows))
        self.rows[span] = rows
        if keys is not None:
            self.keys[span] = keys
        self._filled = span.stop
