"""What every reader of a file is to the loader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hotrows._common.chunks import Chunk
from hotrows._common.settings import KeyType
from hotrows._common.table_file import TableMetadata

CHUNK_BYTES = 4 << 20  # About what a reader yields at a time.


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user overruled. None leaves it to the reader."""

    format: str | None = None
    keys: Any = None
    tensor: str | None = None
    key_column: str | int | bool | None = None  # False says that there is none.
    vector_column: str | int | list[str | int] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    dim: int | None = None
    key_type: KeyType | None = None
    # That of the table being replaced, for keys that could be read as numbers or as text.
    usual_key_type: KeyType | None = None


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """What a source holds."""

    format: str
    num_rows: int
    dim: int
    key_type: KeyType | None  # None if it has no keys.
    dtype: str = "float32"  # The narrowest of a table's that suits it.
    details: dict[str, str] = field(default_factory=dict)  # What else was worked out, for people.
    about: TableMetadata | None = None  # Of the table that it was exported from.
    has_state: bool = False


class Source(ABC):
    """Keeps no file open between calls. Refusals are InvalidRequest, and start with `name`."""

    name: str
    found: SourceInfo

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield exactly `found.num_rows` rows, or raise. It may be called again."""

    def where(self, row: int) -> str:
        """Return a row's place as a person would look for it. It may take long."""
        return f"row {row} (from 0)"
