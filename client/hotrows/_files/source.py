"""This module defines the interface that the reader of every file format implements, and the
readers' options.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hotrows._common.chunks import Chunk
from hotrows._common.settings import KeyType
from hotrows._common.table_file import TableMetadata

CHUNK_BYTES = 4 << 20  # A reader yields about this many bytes at a time.


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """`ReadOptions` holds the user's overrides for reading a source. The reader infers each option
    that is None.
    """

    format: str | None = None
    keys: Any = None
    tensor: str | None = None
    key_column: str | int | bool | None = None  # False means that there is no key column.
    vector_column: str | int | list[str | int] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    dim: int | None = None
    key_type: KeyType | None = None
    # The key type of the table that is being replaced. It decides keys that could be read as
    # numbers or as text.
    usual_key_type: KeyType | None = None


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """A `SourceInfo` describes the contents of a source."""

    format: str
    num_rows: int
    dim: int
    key_type: KeyType | None  # None if the source has no keys.
    dtype: str = "float32"  # The narrowest table dtype that suits the values.
    details: dict[str, str] = field(default_factory=dict)  # Other inferred facts, for display.
    about: TableMetadata | None = None  # This is set if hotrows exported the file.
    has_state: bool = False


class Source(ABC):
    """A `Source` yields the keys and rows of a file, a folder or an array in chunks.

    It keeps no file open between calls. Its errors are `InvalidRequest`s whose messages start with
    `name`.
    """

    name: str
    found: SourceInfo

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield exactly `info.num_rows` rows, or raise. Each call starts again from the first
        row.
        """

    def where(self, row: int) -> str:
        """Describe a row's location for an error message, such as "line 7". This may read the file
        again.
        """
        return f"row {row} (from 0)"
