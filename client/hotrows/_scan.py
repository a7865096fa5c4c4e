"""Puts a table together from the pieces of a scan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._dtypes import largest


class Scan:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.rows: NDArray[Any] = np.empty((0, 0), dtype)
        self._filled = 0

    def restart(self) -> None:
        self._filled = 0

    @property
    def whole(self) -> bool:
        return 0 < self._filled == len(self.rows)

    def add(self, piece: NDArray[Any], num_rows: int) -> None:
        dtype = self.rows.dtype
        if self._filled == 0:
            self.rows = np.empty((num_rows, piece.shape[1]), dtype)
        if dtype != piece.dtype and dtype.itemsize < 4:  # Saturate, as a lookup does.
            most = largest(dtype)
            piece = piece.astype(np.float32).clip(-most, most)
        self.rows[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)
