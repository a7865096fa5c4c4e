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
from hotrows._files.text.file import File
from hotrows._files.text.keys import FEW_WORDS, Census, converted
from hotrows._files.text.lines import Block, Texts

AnyBlock = TypeVar("AnyBlock", bound=Block)


class Reader(Source, Generic[AnyBlock]):
    """A `TextReader` reads a file twice: first to count the rows and detect the key type, then to
    parse the rows.
    """

    def __init__(self, file: File, options: ReadOptions) -> None:
        self.name = file.name
        self._file = file
        self._options = options
        self._declared: int | None = None  # The row count in a word2vec header.
        self._census = Census()
        self._decimal = "."
        self._last_line = 0  # The last line that the first pass reached.

    @abstractmethod
    def _blocks(self) -> Iterator[AnyBlock]:
        """Yield the lines that are data rows. No block is empty."""

    @abstractmethod
    def _keys(self, block: AnyBlock) -> Texts:
        """Return the keys for type detection, more cheaply than `_parse` does."""

    @abstractmethod
    def _parse(self, block: AnyBlock) -> tuple[Texts | None, NDArray[np.float32]]: ...

    def _counted_blocks(self) -> Iterator[AnyBlock]:
        """Yield the blocks with `first_row` set, so that errors can give a row's position."""
        count = 0
        for block in self._blocks():
            yield replace(block, first_row=count)
            count += len(block)

    def _check_dim(self, dim: int, line: int) -> None:
        if not 1 <= dim <= MAX_DIM:
            raise self._file.refusal(f"dim must be from 1 to {MAX_DIM:,}, not {dim:,}", line)
        if self._options.dim not in (None, dim):
            raise self._file.refusal(f"its dim is {dim}, not dim={self._options.dim}", line)

    def _count(self, dim: int, *, census: bool) -> int:
        """Run the first pass, and return the number of rows. With `detect_keys`, inspect the keys
        too.
        """
        # A declared count is trusted if the file is large enough for it. The second pass verifies
        # it.
        declared = self._declared
        trusted = declared is not None and declared * (2 * dim + 2) <= self._file.size
        # word2vec's tools mix words such as </s> with ids, so only other files are checked for a
        # few stray words.
        if declared is None:
            self._census = Census(FEW_WORDS)
        count = 0
        for block in self._counted_blocks():
            if census and not self._census.settled:
                self._census.add(self._keys(block), block)
            elif declared and trusted and 0 < count < declared:
                return declared
            count += len(block)
            self._last_line = block.numbers[-1]
        if declared not in (None, count):
            raise self._miscount(count)
        return count

    def _describe(self, format: str, dim: int, details: dict[str, str]) -> SourceInfo:
        """Run the first pass over a file in which every row has a key, and describe the file."""
        count = self._count(dim, census=self._options.key_type is None)
        return self._found(format, count, dim, self._key_type(), details)

    def _key_type(self) -> KeyType:
        options = self._options
        return options.key_type or self._census.key_type(self.name, options.usual_key_type)

    def _found(
        self, format: str, count: int, dim: int, key_type: KeyType | None, details: dict[str, str]
    ) -> SourceInfo:
        details = self._file.details | details | self._census.details
        return SourceInfo(
            format=format, num_rows=count, dim=dim, key_type=key_type, details=details
        )

    def _miscount(self, count: int) -> InvalidRequest:
        if self._declared is None:
            return self._file.refusal("it changed while it was being read")
        return self._file.refusal(
            f"the header declares {self._declared} rows, but the file has {count}"
        )

    def chunks(self) -> Iterator[Chunk]:
        count, key_type = 0, self.found.key_type
        for block in self._counted_blocks():
            count += len(block)
            if count <= self.found.num_rows:  # Extra rows are only counted, for the error message.
                keys, rows = self._parse(block)
                keys = converted(keys, block, key_type, self._decimal) if key_type else None
                yield Chunk(keys, rows)
        if count != self.found.num_rows:
            raise self._miscount(count)

    def where(self, row: int) -> str:
        passed = 0
        for block in self._blocks():
            if row < passed + len(block):
                return block.place(row - passed)
            passed += len(block)
        return super().where(row)
