"""This module defines the interface of all file readers, and defines and checks their options."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from hotrows._common import scalars
from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.settings import KEY_CODES, MAX_DIM, KeyType
from hotrows._common.table_file import TableMetadata

CHUNK_BYTES = 4 << 20  # A reader yields about this many bytes at a time.
_OPTIONS_OF_EVERY_FORMAT = "format", "dim", "key_type", "live_key_type"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """`ReadOptions` holds the user's overrides for reading a source.

    The reader infers each option that is None.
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
    live_key_type: KeyType | None = None


def _checked_column(what: str, value: Any, others: str) -> str | int:
    if isinstance(value, str):
        return value
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise InvalidRequest(f"{what} must be a name, a position or {others}, not {brief(value)}")


def check_options(options: ReadOptions) -> ReadOptions:
    for name in ("format", "tensor", "encoding", "delimiter", "decimal"):
        if not isinstance(value := getattr(options, name), str | None):
            raise InvalidRequest(f"{name} must be a string, not {brief(value)}")
    if not isinstance(options.header, bool | None):
        raise InvalidRequest(f"header must be True or False, not {brief(options.header)}")
    if options.key_type is not None:
        scalars.choice("key_type", options.key_type, KEY_CODES)
    dim, key = options.dim, options.key_column
    vector: Any = options.vector_column
    if dim is not None:
        dim = scalars.integer("dim", dim, 1, MAX_DIM)
    if key is not None and key is not False:
        key = _checked_column("key_column", key, "False")
        if options.keys is not None:
            raise InvalidRequest("give keys= or key_column=, not both")
    if isinstance(vector, list | tuple | range) and vector:
        vector = [_checked_column("vector_column", column, "a list of those") for column in vector]
    elif vector is not None:
        vector = _checked_column("vector_column", vector, "a list of those")
    return replace(options, dim=dim, key_column=key, vector_column=vector)


def reject_other_options(options: ReadOptions, kind: str, *allowed: str) -> None:
    """Reject each option that was given, unless it is in `allowed` or applies to every format."""
    for name, value in vars(options).items():
        if value is not None and name not in (*_OPTIONS_OF_EVERY_FORMAT, *allowed):
            raise InvalidRequest(f"{name}= does not apply to {kind}")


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


def row_label(row: int) -> str:
    return f"row {row} (from 0)"


class Source(ABC):
    """A `Source` yields the keys and rows of a file, a folder or an array in chunks.

    It keeps no file open between calls. Its errors are `InvalidRequest`s whose messages start with
    `name`.
    """

    name: str
    found: SourceInfo

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield exactly `found.num_rows` rows, or raise.

        Each call starts again from the first row.
        """

    def describe_row(self, row: int) -> str:
        """Describe a row's location for an error message, such as "line 7".

        This may read the file again.
        """
        return row_label(row)
