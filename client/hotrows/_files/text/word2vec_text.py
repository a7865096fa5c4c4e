"""This module reads text files in which each line has a key and its values, separated by spaces.

word2vec and fastText files start with a count line, which gives the number of rows and the dim.
GloVe files do not.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.formatting import brief
from hotrows._files.infer.text_cells import is_number, is_value
from hotrows._files.infer.text_columns import starts_with_key
from hotrows._files.infer.text_header import NOT_A_TABLE, SampleRow, is_header
from hotrows._files.source import ReadOptions
from hotrows._files.text.concatenation import ConcatenationChecker, reject_count_lines
from hotrows._files.text.file import TextFile
from hotrows._files.text.floats import parse_floats
from hotrows._files.text.lines import LineBlock, StringArray, after_line, as_block, lines
from hotrows._files.text.reader import TextReader

COUNT_LINE = re.compile(r"([0-9]{1,30})[ \t]+([0-9]{1,30})")
_QUOTED = "the key is in quotes; pass delimiter=' ' to remove them, or format='glove' to keep them"


def words(line: str) -> list[str]:
    """Split only at ASCII white space, because a no-break space can be part of a key."""
    return [word.decode() for word in line.encode().split()]


def _is_data_row(counts: re.Match[str], rest: list[tuple[int, str]]) -> bool:
    """Return whether a first line of two integers is a data row and not a count line."""
    if int(counts[1]) and int(counts[2]) == 1:
        return False
    rows = (words(text) for _, text in rest)
    return bool(rest) and all(len(row) == 2 and all(map(is_value, row)) for row in rows)


class Word2vecTextReader(TextReader[LineBlock]):
    """A `Word2vecTextReader` reads word2vec, fastText and GloVe text files."""

    def __init__(self, file: TextFile, options: ReadOptions, sample: list[tuple[int, str]]) -> None:
        super().__init__(file, options)
        self._decimal = options.decimal or "."
        self._skipped = 0  # The last line above the rows.
        self._keyed = True
        line, text = sample[0]
        counts = COUNT_LINE.fullmatch(text)
        counted = options.header
        if counted is None:
            counted = options.format != "glove" and options.key_column is not False
            if counts and not options.format and _is_data_row(counts, sample[1:]):
                counted = False
        if counts and counted:
            self._declared, self._skipped = int(counts[1]), line
            self._set_dim(int(counts[2]), line)
            if options.key_column is False:
                raise file.error("word2vec has keys, so key_column=False does not apply")
            # The count shows that this is a single file, so any later byte order mark is part of a
            # key.
            file.drops_boms = False
            is_vec = not options.format and file.suffix == ".vec"
            format = "fasttext" if options.format == "fasttext" or is_vec else "word2vec"
            details = {"header": f"line {line}"}
        elif options.format in ("word2vec", "fasttext") and options.header is not False:
            cause = "not the count of rows and the dim; if there is none, pass format='glove'"
            raise file.error(cause, line)
        else:
            self._infer_layout(sample)
            format = "glove"
            details = {"skipped": f"up to line {self._skipped}"} if self._skipped else {}
        count = self._first_pass(detect_keys=self._keyed and options.key_type is None)
        self._set_found(format, count, self._key_type() if self._keyed else None, details)

    def _infer_layout(self, sample: list[tuple[int, str]]) -> None:
        """Find the first row, the dim and whether rows have keys, in a file with no count line."""
        file, options = self._file, self._options
        rows = [SampleRow(line, words(text)) for line, text in sample]
        names: list[str] = []
        while rows[1:] and rows[0].cells[0] == "#" and not all(map(is_value, rows[0].cells[1:])):
            names = rows[0].cells[1:]
            # np.savetxt writes its header as a comment.
            self._skipped, rows = rows[0].line, rows[1:]
        if not any(is_value(row.cells[-1]) for row in rows):
            raise file.error(NOT_A_TABLE)
        if is_header(options.header, rows, spaced=True):
            names = rows[0].cells
            self._skipped, rows = rows[0].line, rows[1:]
        if not rows:
            raise file.error("it has no rows")
        top = dict(sample).get(self._skipped, "")
        header = SampleRow(self._skipped, words(top)) if top else None
        self._concatenation = ConcatenationChecker(options, " ", header, top)
        self._concatenation.check(as_block(file, dict(sample[-len(rows) :])))
        if not options.format and all(re.fullmatch('".+"', row.cells[0]) for row in rows):
            raise file.error(_QUOTED, rows[0].line)
        if options.key_column is not None:
            self._keyed = options.key_column is not False
        elif not options.format and not options.key_type:
            self._keyed = starts_with_key(rows, names)
        counts = Counter(
            sum(1 for _ in takewhile(is_value, reversed(row.cells[self._keyed :]))) for row in rows
        )
        usual = counts.most_common(1)[0][0]
        dim = options.dim if options.dim and options.dim in counts else usual
        if not dim:
            raise file.error("there are no numbers after the key", rows[0].line)
        self._set_dim(dim, rows[0].line)

    def _blocks(self) -> Iterator[LineBlock]:
        for block in after_line(self._skipped, lines(self._file)):
            if self._declared is None:
                self._concatenation.check(block)
            else:
                reject_count_lines(block, self._dim)
            yield block

    def _keys(self, block: LineBlock) -> StringArray:
        keys = pc.list_element(pc.ascii_split_whitespace(block.texts, max_splits=1), 0)
        # A key may contain spaces, and "7 up" must not count as the integer 7. The slower full
        # split is needed with dim=, or when a line's second word is not a number.
        odd = pc.match_substring_regex(block.texts, r"^\S+\s+\S*[^-+.,0-9eE\s]")
        if self._options.dim or odd.true_count:
            return self._split(block)[0]
        return keys

    def _parse(self, block: LineBlock) -> tuple[StringArray | None, NDArray[np.float32]]:
        keys, cells = self._split(block)
        return keys, parse_floats(cells, block, self._decimal)

    def _split(self, block: LineBlock) -> tuple[StringArray, StringArray]:
        split = pc.ascii_split_whitespace(block.texts)
        cells, offsets = split.values, np.asarray(split.offsets)
        starts, counts = offsets[:-1], np.diff(offsets)
        keys = cells.take(starts)
        odd = counts != self._dim + self._keyed
        if odd.any():
            spaced = [self._spaced_key(block, int(index)) for index in np.flatnonzero(odd)]
            keys = pc.replace_with_mask(keys, odd, pa.array(spaced, pa.string()))
        if self._keyed:
            kept = np.ones(len(cells), bool)
            kept[starts] = False
            for start, count in zip(starts[odd], counts[odd], strict=True):
                kept[start : start + count - self._dim] = False
            cells = cells.filter(kept)
        return keys, cells

    def _spaced_key(self, block: LineBlock, index: int) -> str:
        """Return the key, which contains spaces, of a line with extra words.

        Raise if the line is invalid.
        """
        line: str = block.texts[index].as_py()
        parts = line.encode().rsplit(None, self._dim)
        key = parts[0].decode()
        if len(parts) <= self._dim or not self._keyed:
            count = len(words(line)) - self._keyed
            hint = ""
            if self._declared is not None and count == 1:
                hint = "; if the first line is a row, pass format='glove'"
            raise block.error(index, f"{brief(line)} has {count} values, not {self._dim}{hint}")
        if key[0] == key[-1] == '"' and not self._options.format and self._declared is None:
            raise block.error(index, _QUOTED)
        if self._options.dim is None and any(map(is_number, words(key)[1:])):
            raise block.error(
                index,
                f"more than {self._dim} values, unless the key is {brief(key)}; "
                f"if it is, pass dim={self._dim}",
            )
        return key
