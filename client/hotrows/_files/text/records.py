"""This module splits a CSV or TSV file into records and cells.

A quoted cell may span several lines.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from hotrows._files.text.file import MAX_LINE_BYTES, TextFile
from hotrows._files.text.lines import LineBlock, StringArray, matches, numbered_blocks, split_at

_NEVER_CLOSED = "a quote is never closed"


def _pattern(delimiter: str, repeat: str) -> str:
    """Return a regular expression for one record without its line end.

    `repeat` is `*+` for Python, to prevent backtracking, and `*` for pyarrow, which never
    backtracks.
    """
    mark = rf"\x{ord(delimiter):02x}"
    cell = rf'(?:"[^"]{repeat}(?:""[^"]{repeat}){repeat}"|[^"{mark}\n][^{mark}\n]{repeat}|)'
    return rf"{cell}(?:{mark}{cell}){repeat}"


def records(file: TextFile, delimiter: str) -> Iterator[LineBlock]:
    """Yield the records that are not blank, without their line ends."""
    rest, rest_starts, rest_number = b"", np.zeros(0, np.int32), 0
    for data, starts, number in numbered_blocks(file):
        if rest:
            starts = np.concatenate((rest_starts, starts + len(rest)))
            data, number = rest + data, rest_number
        begins, whole = np.ones(len(starts), bool), len(starts) - 1
        if b'"' in data:
            whole = _join_quoted(file, delimiter, data, starts, number, begins)
        rest, rest_starts = data[starts[whole] :], starts[whole:-1] - starts[whole]
        rest_number = number + whole
        if len(rest) > MAX_LINE_BYTES:
            raise file.error(_NEVER_CLOSED, rest_number)
        lines = np.flatnonzero(begins[: whole + 1])
        texts = pc.ascii_rtrim(split_at(data, starts[lines]), "\r\n")
        yield LineBlock(file.name, texts, number + lines[:-1]).filter(~matches(texts, "[ ]*"))
    if rest:
        raise file.error(_NEVER_CLOSED, rest_number)


def _join_quoted(
    file: TextFile,
    delimiter: str,
    data: bytes,
    starts: NDArray[np.int32],
    number: int,
    begins: NDArray[np.bool_],
) -> int:
    """Clear `begins` for each line that continues a record, and count the lines of whole records.

    pyarrow could do this, but it gives no line numbers and silently accepts a stray quote.
    """
    record = re.compile(_pattern(delimiter, "*+").encode())
    ending = re.compile(rb"\r*\n")
    for line in np.flatnonzero(
        ~matches(split_at(data, starts), _pattern(delimiter, "*") + r"\r*\n")
    ):
        if not begins[line]:
            continue
        found = record.match(data, starts[line])
        assert found  # Even an empty cell is a record.
        if end := ending.match(data, found.end()):
            begins[line + 1 : np.searchsorted(starts, end.end())] = False
        elif data.startswith(b'"', found.end()):
            return int(line)
        else:
            raise file.error("a quoted cell has text after its closing quote", number + int(line))
    return len(starts) - 1


def cells(text: str, delimiter: str) -> list[str]:
    """Split one record, leaving out blank cells at its end."""
    if '"' in text:
        # The csv module is not used because its process-wide limit of 128 KiB per cell is too small
        # for some vectors.
        mark = re.escape(delimiter)
        found = re.findall(rf'(?:"((?:[^"]++|"")*+)"|([^{mark}]*))(?:{mark}|\Z)', text)
        split = [quoted.replace('""', '"') or bare for quoted, bare in found]
    else:
        split = text.split(delimiter)
    while split and not split[-1].strip(" "):
        split.pop()
    return split


def columns(block: LineBlock, delimiter: str, width: int, wanted: list[int]) -> list[StringArray]:
    """Return the wanted columns of a block of records.

    The records must not end with a delimiter.
    """
    names = [str(column) for column in range(width)]
    # Each record is preceded by a line feed, or pyarrow would drop a byte order mark at the start
    # of the first key.
    data = pc.binary_join_element_wise("\n", block.texts, "\n", "")
    size = np.frombuffer(data.buffers()[1], np.int32)[len(data)]
    try:
        table = csv.read_csv(
            pa.BufferReader(data.buffers()[2][:size]),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=size + 1),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[column] for column in wanted],
                check_utf8=False,
            ),
        )
        if table.num_rows == len(block):
            return [column.chunk(0) for column in table.combine_chunks().columns]
    except pa.ArrowInvalid:
        # Parse in Python instead: pyarrow does not name the bad record, and rejects trailing blank
        # cells, which are allowed.
        pass
    rows = [cells(text, delimiter) for text in block.texts.to_pylist()]
    needed = max(wanted) + 1
    for index, row in enumerate(rows):
        if not needed <= len(row) <= width:
            cause = "a cell is blank or missing" if len(row) < width else "too many cells"
            raise block.error(index, f"{cause}: it has {len(row)}, not {width}")
    every = list(zip(*rows, strict=False))
    return [pa.array(every[column], pa.string()) for column in wanted]


def split(text: str, delimiter: str) -> list[list[str]]:
    """Split text into records and cells without raising, to try out a possible delimiter."""
    found = re.findall(rf"({_pattern(delimiter, '*+')}[^\n]*)\n", text + "\n")
    return [cells(record, delimiter) for record in found]
