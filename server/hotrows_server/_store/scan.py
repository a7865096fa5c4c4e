"""A copy of a table, in the order and the pieces that it is sent in."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._dtypes import FLOATS, float_code
from hotrows._scan import Piece
from hotrows._settings import Settings
from hotrows._strings import MAX_KEY_BYTES
from hotrows_server import _native

_PIECE_BYTES = 2 << 20  # Under gRPC's default limit, so that any client can take it.
_SCALE_BYTES = 8  # Before the codes of an int8 row: native/core/int8.h has the layout.


class TableCopy:
    """Keys are sorted, so that nothing shows which slot a key landed in."""

    def __init__(self, table: _native.Table, settings: Settings, timeout: float) -> None:
        self._settings = settings
        self.version, self._stored, self._keys, self._slots = table.scan(timeout)
        if isinstance(self._keys, np.ndarray):
            keys = self._keys.view(settings.key_type)
            order = keys.argsort()
            self._keys, self._slots = keys[order], self._slots[order]
        self.num_rows = len(self._stored if self._slots is None else self._slots)

    def pieces(self) -> Iterator[Piece]:
        """Yield one at least, so that an empty table still has its dim and its type of key."""
        key_bytes = MAX_KEY_BYTES if self._settings.key_type == "string" else 8
        step = _PIECE_BYTES // (4 * self._settings.dim + key_bytes)
        for at in range(0, max(self.num_rows, 1), step):
            span = slice(at, at + step)
            if self._keys is None:
                yield Piece(None, self._values(self._stored[span]))
            else:
                yield Piece(self._keys_in(span), self._values(self._stored[self._slots[span]]))

    def _keys_in(self, span: slice) -> NDArray[Any]:
        if isinstance(self._keys, np.ndarray):
            return self._keys[span]
        data, ends = self._keys
        bounds = [ends[span.start - 1] if span.start else 0, *ends[span].tolist()]
        return np.array([str(data[a:b], "utf-8") for a, b in itertools.pairwise(bounds)], object)

    def _values(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        if self._settings.dtype != "int8":
            return stored.view(FLOATS[float_code(self._settings.dtype)])
        scales = stored[:, :_SCALE_BYTES].copy().view(np.float32)
        codes = stored[:, _SCALE_BYTES : _SCALE_BYTES + self._settings.dim]
        return codes * scales[:, :1] + scales[:, 1:]
