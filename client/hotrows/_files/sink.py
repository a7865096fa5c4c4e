"""This module defines the interface that the writer of every file format implements."""

from abc import ABC, abstractmethod
from typing import BinaryIO

from hotrows._common.chunks import Chunk
from hotrows._common.table_file import TableMetadata


class Sink(ABC):
    """A `Sink` writes a table to a new, empty file, which the caller then commits or removes.

    There is at least one chunk, and chunks arrive in key order. Rows have the table's dtype, or
    float32 for an int8 table. A key that the format cannot hold raises an `InvalidRequest` that
    names the key.
    """

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        self._file = file
        self._metadata = about
        self._num_rows = num_rows

    @abstractmethod
    def add(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...
