"""This module defines the interface that the writer of every file format implements."""

from abc import ABC, abstractmethod

from hotrows._common.chunks import Chunk


class Sink(ABC):
    """A `Sink` writes a table to a new, empty file, which the caller then commits or removes.

    There is at least one chunk, and chunks arrive in key order. Rows have the table's dtype, or
    float32 for an int8 table. A key that the format cannot hold raises an `InvalidRequest` that
    names the key.
    """

    @abstractmethod
    def add(self, chunk: Chunk) -> None: ...

    def finish(self) -> None:  # noqa: B027 (not every format has a footer)
        """Complete the file after the last chunk."""

    def close(self) -> None:  # noqa: B027 (most sinks hold nothing but the caller's file)
        """Release what the sink holds, when the file is being discarded."""
