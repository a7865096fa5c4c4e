"""This module finds the titles, the header and the first data row of a text file."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._files.infer.key_choice import is_key_name
from hotrows._files.infer.text_cells import is_integer, is_number, is_value, is_vector

NOT_A_TABLE = "not a table in any format that hotrows reads: it has no rows of numbers"


class SampleRow(NamedTuple):
    """A `SampleRow` is one of the first rows of a text file, split into cells."""

    line: int
    cells: list[str]


class TextLayout(NamedTuple):
    """A `TextLayout` divides the sampled rows into titles, a header and data rows."""

    titles: list[SampleRow]
    header: SampleRow | None
    rows: list[SampleRow]
    width: int


def line_error(cause: str, line: int) -> InvalidRequest:
    """Return an error about a line. `open_text` adds the file's name to it."""
    return InvalidRequest(f"line {line}: {cause}")


def _is_data(cell: str) -> bool:
    return is_value(cell) or is_vector(cell)


def _has_data(row: SampleRow) -> bool:
    return any(map(_is_data, row.cells))


def _counts_from(row: SampleRow) -> int | None:
    """Return 0 or 1 if a row's numbers count up from that value, as column names do.

    Otherwise return None.
    """
    numbers = [cell.strip() for cell in row.cells if _is_data(cell)]
    for start in (0, 1):
        if numbers and numbers == [str(start + column) for column in range(len(numbers))]:
            return start
    return None


def _may_be_header_without_index(top: SampleRow, rows: list[SampleRow]) -> bool:
    """Return whether `top` may be a header that has no cell for the first column.

    R's write.table writes such a header, and so does pandas with index_label=False.
    """
    labels = (row.cells[0] for row in rows)
    return (
        len(top.cells) == len(rows[0].cells) - 1
        and not top.cells[0].startswith("#")
        and not all(is_number(label) and not is_integer(label) for label in labels)
        and _guess_is_header(rows, spaced=False) is False
    )


def _is_clearly_header(row: SampleRow) -> bool:
    """Return whether a row is clearly a header, and not a title or an incomplete data row."""
    words = [cell for cell in row.cells if not _is_data(cell)]
    counts = _counts_from(row) == 0 and all(map(is_key_name, words))
    return len(row.cells) > 1 and (counts or not _has_data(row))


def find_layout(given: bool | None, rows: list[SampleRow], padded: Container[int]) -> TextLayout:
    """Divide the sampled rows into titles, a header and data rows.

    `given` is the `header=` option. `padded` has the numbers of the lines that end with blank
    cells, which their rows omit.
    """
    widths = Counter(len(row.cells) for row in rows if _has_data(row))
    if not widths and len(rows) > 1:
        raise InvalidRequest(NOT_A_TABLE)
    width = max(widths, key=lambda width: (widths[width], width), default=len(rows[-1].cells))
    start = next(index for index, row in enumerate(rows) if len(row.cells) >= width)
    for index in range(start, len(rows)):
        # A title may be as wide as the table. In that case only a key's name identifies the header.
        named = any(map(is_key_name, rows[index].cells))
        if named and (not _has_data(rows[index]) or _counts_from(rows[index]) == 0):
            start = index
        if named or _has_data(rows[index]):
            break
    titles, rows = rows[:start], rows[start:]
    top = titles[-1] if titles and given is not False else None
    if top and top.line not in padded and _may_be_header_without_index(top, rows):
        if given or _is_clearly_header(top):
            return TextLayout(titles[:-1], SampleRow(top.line, ["", *top.cells]), rows, width)
        cause = f"it has {len(top.cells)} cells, but line {rows[0].line} has {width}; "
        cause += "if it names all columns but the first, pass header=True"
        hint = "" if _has_data(top) else "; to skip it as a title, header=False"
        raise line_error(cause + hint, top.line)
    if titles and _has_data(rows[0]) and _counts_from(rows[0]) is None:
        # No header follows, so the supposed titles may be data rows, or a header, with missing
        # cells.
        for title in titles:
            if not title.cells[0].startswith("#") and (given is not False or _has_data(title)):
                hint = "" if _has_data(title) else "; to skip it as a title, pass header=False"
                cause = f"it has {len(title.cells)} cells, but line {rows[0].line} has {width}"
                raise line_error(cause + hint, title.line)
    if is_header(given, rows):
        return TextLayout(titles, rows[0], rows[1:], len(rows[0].cells))
    for title in titles:
        if _has_data(title) and not title.cells[0].startswith("#"):
            raise line_error(f"it has {len(title.cells)} cells, not {width}", title.line)
    return TextLayout(titles, None, rows, width)


def is_header(given: bool | None, rows: list[SampleRow], spaced: bool = False) -> bool:
    """Return whether the first row is a header, or raise if that is ambiguous.

    `given` is the `header=` option. `spaced` is true for a file that is split at white space.
    """
    if given is not None:
        return given
    top = rows[0]
    if spaced and not _has_data(top) and rows[1:]:
        cause = "it has no values; if it is a header or a title, pass header=True"
        raise line_error(cause, top.line)
    if (guess := _guess_is_header(rows, spaced)) is None:
        shown = brief(" ".join(top.cells[:6]))
        cause = f"{shown} may be a header or a row; pass header=True or header=False"
        raise line_error(cause, top.line)
    return guess


def _guess_is_header(rows: list[SampleRow], spaced: bool) -> bool | None:
    """Return whether the first row is a header, or None if that is ambiguous."""
    top = rows[0]
    if not _has_data(top) and not spaced:
        return True
    others = [row for row in rows if row.cells != top.cells]  # A header may be repeated.
    start = _counts_from(top)
    below = [list(column) for column in zip(*(row.cells for row in others), strict=False)]
    pairs = list(zip(top.cells, below, strict=False))
    names = [cell for cell in top.cells if not _is_data(cell)]
    numbers = [cell for cell in top.cells if _is_data(cell)]
    # Signs that the row is unlike the rest: a word above numbers, and integers above fractions.
    word_above = any(not _is_data(cell) and all(map(is_number, rest)) for cell, rest in pairs)
    integers_above = all(map(is_integer, numbers)) and any(
        is_integer(cell) and not any(map(is_integer, rest)) for cell, rest in pairs
    )
    named = any(is_key_name(name) or not name.strip() for name in names)
    if start is not None and not spaced:
        if named and (start == 0 or integers_above):
            return True
        if word_above and start == 0:
            return True
    if spaced:
        is_ambiguous = integers_above and start is not None and (len(numbers) > 2 or named)
    elif start == 0:
        is_ambiguous = len(numbers) > 1 or integers_above
    else:
        is_ambiguous = (
            (integers_above and (named or word_above or (start == 1 and len(numbers) > 2)))
            or (word_above and any(map(is_key_name, names)))
            or (word_above and len(names) > 1)
        )
    return None if is_ambiguous else False
