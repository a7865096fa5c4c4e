"""What every writer of a file is to an export."""

from abc import ABC, abstractmethod
from typing import BinaryIO

from hotrows._common.chunks import Chunk
from hotrows._common.table_file import TableMetadata


class Sink(ABC):
    """Writes to a new, empty file, which the caller syncs, closes and renames, or else removes.

    Chunks come in the order of their keys, one at least, with rows of the table's dtype (float32 if
    that is int8). A key that the format cannot hold is an InvalidRequest that names it.
    """

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        self._file = file
        self._about = about
        self._num_rows = num_rows

    @abstractmethod
    def add(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...
