"""This module detects concatenated text files by their repeated headers and byte order marks."""

import pyarrow.compute as pc

from hotrows._common.formatting import brief
from hotrows._files.infer.text_cells import is_number
from hotrows._files.infer.text_header import SampleRow
from hotrows._files.source import ReadOptions
from hotrows._files.text.lines import LineBlock, first_true, matches, to_mask

_BOM = "\ufeff"
SECOND_COUNT_LINE = (
    "the header repeats, as if files were joined; "
    "keep only the first count line, with the count of all the rows"
)


class ConcatenationChecker:
    """A `ConcatenationChecker` rejects concatenated files that have no count line.

    It looks for a repeated header and for a byte order mark at the start of a line.
    The constructor's `text` is the header line as it is written in the file.
    """

    def __init__(
        self, options: ReadOptions, delimiter: str, header: SampleRow | None, text: str
    ) -> None:
        self._keeps_boms = options.key_type == "string"
        self._header = header
        self._spellings: set[str] = set()
        if header:
            quoted = (f'"{cell}"' for cell in header.cells)
            texts = text, delimiter.join(header.cells), delimiter.join(quoted)
            self._spellings = {mark + text for text in texts for mark in ("", _BOM)}

    def check(self, block: LineBlock) -> None:
        """Check a block of the lines below the header."""
        found = (first_true(to_mask(pc.equal(block.texts, text))) for text in self._spellings)
        if self._header and (repeats := [index for index in found if index is not None]):
            cause = f"the header of line {self._header.line} repeats, as if files were joined"
            cause += "; remove this line"
            if is_number(self._header.cells[-1]):
                cause += ", or if it is a row, give the columns other names"
            raise block.error(min(repeats), cause)
        if self._keeps_boms:
            return
        # The mark is not simply dropped, because a vocabulary may have a word that really starts
        # with one.
        if (bad := first_true(to_mask(pc.starts_with(block.texts, _BOM)))) is not None:
            raise block.error(
                bad,
                f"{brief(block.texts[bad].as_py()[:16])} starts with a byte order mark; if files "
                "were joined, pass encoding='utf-8-sig'; if it is the key's, key_type='string'",
            )


def reject_count_lines(block: LineBlock, dim: int) -> None:
    """Raise if a block of the lines below the count line has a second one.

    At dim 1 a count line looks like any other row, so such a file is rejected by its row count
    instead.
    """
    count_line = rf"{_BOM}?[0-9]+[ \t]+{dim}"
    if dim > 1 and (bad := first_true(matches(block.texts, count_line))) is not None:
        raise block.error(bad, SECOND_COUNT_LINE)
