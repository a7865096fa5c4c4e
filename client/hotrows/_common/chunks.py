"""This module defines the chunks in which the rows of a whole table are loaded and scanned."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from hotrows._common.results import Version
from hotrows._common.settings import Settings
from hotrows._common.strings import Strings


class Chunk(NamedTuple):
    """Consecutive rows. The arrays are the consumer's to keep."""

    keys: NDArray[Any] | None  # Of int64, uint64 or str objects; None if the source has no keys.
    rows: NDArray[Any]  # [n, dim], in C order: float32, float16 or bfloat16.
    state: NDArray[Any] | None = None  # [n, floats a row], of the optimizer.


class LoadRows(NamedTuple):
    """A LoadRequest.Rows."""

    keys: NDArray[Any] | Strings | None
    rows: NDArray[Any]
    state: NDArray[Any] | None


class ScanHeader(NamedTuple):
    """A table, at the version of a scan."""

    version: Version
    num_rows: int
    settings: Settings
    steps: int
    stamp: int = 0


class ScanConsumer(Protocol):
    def begin(self, head: ScanHeader) -> None:
        """Start, or start over."""

    def add(self, piece: Chunk) -> None: ...
