"""This module splits a text file into blocks of numbered lines, and has string helpers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.files import file_error
from hotrows._files.text.file import BadLineError, TextFile

StringArray = Any  # A pyarrow.StringArray.

# These limit the sample from which a file's layout is inferred.
_SAMPLE_LINES, _SAMPLE_BYTES, _MIN_SAMPLE_LINES = 100, 1 << 16, 12


@dataclass(frozen=True)
class LineBlock:
    """A `LineBlock` holds consecutive lines or records of a file, each with its number."""

    name: str
    texts: StringArray
    numbers: NDArray[np.int64]
    unit: str = "line"
    first_row: int | None = field(default=None, kw_only=True)
    """The number of data rows before this block. It is set once the lines are known to be rows."""

    def __len__(self) -> int:
        return len(self.numbers)

    def location(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]}"

    def error(self, index: int, cause: str, reason: Reason | None = None) -> InvalidRequest:
        position = None if self.first_row is None else self.first_row + index
        error = file_error(self.name, f"{self.location(index)}: {cause}")
        return error._with(reason=reason, position=position)

    def filter(self, kept: NDArray[np.bool_]) -> Self:
        if kept.all():
            return self
        return replace(self, texts=self.texts.filter(kept), numbers=self.numbers[kept])


def to_mask(array: Any) -> NDArray[np.bool_]:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


def matches(texts: StringArray, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the strings that match the pattern in full."""
    return to_mask(pc.match_substring_regex(texts, f"(?s)^(?:{pattern})$"))


def lengths(texts: StringArray) -> NDArray[np.int32]:
    return np.asarray(pc.binary_length(texts))


def first_true(found: NDArray[np.bool_]) -> int | None:
    return int(found.argmax()) if found.any() else None


def _line_starts(data: bytes) -> NDArray[np.int32]:
    """Return the offset at which each line starts, followed by the end of the last line."""
    feeds = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return np.concatenate(([0], feeds + 1)).astype(np.int32)


def split_at(data: bytes, starts: NDArray[np.int32]) -> StringArray:
    return pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(data))


def numbered_blocks(file: TextFile) -> Iterator[tuple[bytes, NDArray[np.int32], int]]:
    """Yield blocks of text, each with the offsets of its lines and the number of its first line."""
    number = 1
    try:
        for data in file.blocks():
            starts = _line_starts(data)
            yield data, starts, number
            number += len(starts) - 1
    except BadLineError as error:
        raise file.error(str(error), number) from None


def lines(file: TextFile) -> Iterator[LineBlock]:
    """Yield the lines that are not blank, without the white space around them."""
    for data, starts, number in numbered_blocks(file):
        texts = pc.ascii_trim_whitespace(split_at(data, starts))
        yield LineBlock(file.name, texts, number + np.arange(len(texts))).filter(lengths(texts) > 0)


def after_line(line: int, blocks: Iterable[LineBlock]) -> Iterator[LineBlock]:
    for block in blocks:
        if len(block := block.filter(block.numbers > line)):
            yield block


def as_block(file: TextFile, texts: dict[int, str]) -> LineBlock:
    """Return a block of the given lines, which are keyed by their numbers."""
    return LineBlock(file.name, pa.array(texts.values(), pa.string()), np.fromiter(texts, np.int64))


def sample_lines(blocks: Iterable[LineBlock]) -> list[tuple[int, str]]:
    """Return the first lines with their numbers.

    The result does not depend on the size of the blocks.
    """
    taken: list[tuple[int, str]] = []
    size = 0
    for block in blocks:
        for number, text in zip(block.numbers, block.texts, strict=True):
            taken.append((int(number), text.as_py()))
            size += len(taken[-1][1])
            if len(taken) >= (_SAMPLE_LINES if size < _SAMPLE_BYTES else _MIN_SAMPLE_LINES):
                return taken
    return taken
