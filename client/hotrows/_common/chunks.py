"""This module defines the chunks in which the rows of a whole table are loaded and scanned."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from hotrows._common.results import Version
from hotrows._common.settings import Settings
from hotrows._common.strings import Strings


class Chunk(NamedTuple):
    """A `Chunk` is a run of consecutive rows of a table. The consumer may keep its arrays."""

    keys: NDArray[Any] | None  # int64, uint64 or str objects. None if the source has no keys.
    rows: NDArray[Any]  # [n, dim], in C order: float32, float16 or bfloat16.
    state: NDArray[Any] | None = None  # The optimizer's state, of shape [n, floats per row].


class LoadRows(NamedTuple):
    """A `LoadRows` holds the contents of one `LoadRequest.Rows` message."""

    keys: NDArray[Any] | Strings | None
    rows: NDArray[Any]
    state: NDArray[Any] | None


class ScanHeader(NamedTuple):
    """A `ScanHeader` describes a table at the version that a scan reads."""

    version: Version
    num_rows: int
    settings: Settings
    steps: int
    stamp: int = 0


class ScanConsumer(Protocol):
    """A `ScanConsumer` receives the header of a scan, and then its chunks."""

    def begin(self, header: ScanHeader) -> None:
        """Start a scan.

        If the scan restarts, this is called again and earlier chunks are discarded.
        """

    def add(self, chunk: Chunk) -> None: ...
