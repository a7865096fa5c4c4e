"""This module has the base class of the text readers."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.settings import MAX_DIM, KeyType
from hotrows._files.source import ReadOptions, Source, SourceInfo
from hotrows._files.text.file import TextFile
from hotrows._files.text.keys import FEW_WORDS, KeyTypeDetector, parse_keys
from hotrows._files.text.lines import LineBlock, StringArray

AnyBlock = TypeVar("AnyBlock", bound=LineBlock)


class TextReader(Source, Generic[AnyBlock]):
    """A `TextReader` reads a file twice: for the row count and key type, and then for the rows."""

    def __init__(self, file: TextFile, options: ReadOptions) -> None:
        self.name = file.name
        self._file = file
        self._options = options
        self._declared: int | None = None  # The row count in a word2vec header.
        self._key_types = KeyTypeDetector()
        self._decimal = "."
        self._last_line = 0  # The last line that the first pass reached.

    @abstractmethod
    def _blocks(self) -> Iterator[AnyBlock]:
        """Yield the lines that are data rows. No block is empty."""

    @abstractmethod
    def _keys(self, block: AnyBlock) -> StringArray:
        """Return the keys for type detection, more cheaply than `_parse` does."""

    @abstractmethod
    def _parse(self, block: AnyBlock) -> tuple[StringArray | None, NDArray[np.float32]]: ...

    def _counted_blocks(self) -> Iterator[AnyBlock]:
        """Yield the blocks with `first_row` set, so that errors can give a row's position."""
        count = 0
        for block in self._blocks():
            yield replace(block, first_row=count)
            count += len(block)

    def _set_dim(self, dim: int, line: int) -> None:
        if not 1 <= dim <= MAX_DIM:
            raise self._file.error(f"dim must be from 1 to {MAX_DIM:,}, not {dim:,}", line)
        if self._options.dim not in (None, dim):
            raise self._file.error(f"its dim is {dim}, not dim={self._options.dim}", line)
        self._dim = dim

    def _first_pass(self, *, detect_keys: bool) -> int:
        """Return the number of rows. With `detect_keys`, collect the evidence for `_key_type`."""
        # A declared count is trusted if the file is large enough for it. The second pass verifies
        # it.
        declared = self._declared
        trusted = declared is not None and declared * (2 * self._dim + 2) <= self._file.size
        # word2vec's tools mix words such as </s> with ids, so only other files are checked for a
        # few stray words.
        if declared is None:
            self._key_types = KeyTypeDetector(FEW_WORDS)
        count = 0
        for block in self._counted_blocks():
            if detect_keys and not self._key_types.is_decided:
                self._key_types.add(self._keys(block), block)
            elif declared and trusted and 0 < count < declared:
                return declared
            count += len(block)
            self._last_line = block.numbers[-1]
        if declared not in (None, count):
            raise self._count_error(count)
        return count

    def _key_type(self) -> KeyType:
        """Return the key type that the user gave, or else the one that the first pass detected."""
        options = self._options
        return options.key_type or self._key_types.key_type(options.live_key_type)

    def _set_found(
        self, format: str, count: int, key_type: KeyType | None, details: dict[str, str]
    ) -> None:
        details = self._file.details | details | self._key_types.details
        self.found = SourceInfo(
            format=format, num_rows=count, dim=self._dim, key_type=key_type, details=details
        )

    def _count_error(self, count: int) -> InvalidRequest:
        if self._declared is None:
            return self._file.error("it changed while it was being read")
        return self._file.error(
            f"the header declares {self._declared} rows, but the file has {count}"
        )

    def chunks(self) -> Iterator[Chunk]:
        count, key_type = 0, self.found.key_type
        for block in self._counted_blocks():
            count += len(block)
            if count <= self.found.num_rows:  # Extra rows are only counted, for the error message.
                keys, rows = self._parse(block)
                keys = parse_keys(keys, block, key_type, self._decimal) if key_type else None
                yield Chunk(keys, rows)
        if count != self.found.num_rows:
            raise self._count_error(count)

    def describe_row(self, row: int) -> str:
        passed = 0
        for block in self._blocks():
            if row < passed + len(block):
                return block.location(row - passed)
            passed += len(block)
        return super().describe_row(row)
