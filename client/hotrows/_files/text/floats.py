"""This module parses text cells into float32 rows, and reports the line of any invalid value."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows._files.infer.text_cells import MINUS, is_missing, is_number
from hotrows._files.text.lines import LineBlock, StringArray, first_true, matches, to_mask


def split_vectors(cells: StringArray, block: LineBlock, decimal: str) -> pa.ListArray:
    """Split "[1, 2]", NumPy's "[1. 2.]", PostgreSQL's "{1,2}", "1 2" or "1,2"."""
    cells = pc.ascii_trim_whitespace(cells)
    if (bad := first_true(~matches(cells, r"\[.*\]|\{.*\}|\(.*\)|[^\[{(].*"))) is not None:
        cause = f"the vector {brief(cells[bad].as_py())} is blank or cut short"
        raise block.error(bad, cause)
    # NumPy 2 prints each scalar as np.float32(...).
    if to_mask(pc.match_substring(cells, "np.")).any():
        cells = pc.replace_substring_regex(cells, r"np\.float[0-9]+\(([^()]*)\)", r"\1")
    cells = pc.ascii_trim(cells, "[]{}() \t\r\n")
    if decimal == "." and to_mask(pc.match_substring(cells, ",")).any():
        return pc.split_pattern(cells, ",")
    return pc.ascii_split_whitespace(cells)


def parse_floats(
    cells: StringArray, block: LineBlock, decimal: str, by_column: bool = False
) -> NDArray[np.float32]:
    """Parse one row for each of the block's lines.

    The cells are in row order, or in column order with `by_column`.
    """
    count = len(block)

    def cell_error(cell: int, cause: str, reason: Reason | None = None) -> Exception:
        index = cell % count if by_column else cell // (len(cells) // count)
        if not (text := cells[cell].as_py().strip()):
            return block.error(index, "a value is blank", Reason.MISSING_VALUE)
        return block.error(index, f"{brief(text)} {cause}", reason)

    texts = cells
    if decimal == ",":
        if (bad := first_true(to_mask(pc.match_substring(cells, ".")))) is not None:
            raise cell_error(bad, "has a point, but the decimal mark is a comma (decimal=)")
        texts = pc.replace_substring(cells, ",", ".")
    wide = _parsed(texts)
    if wide is None:
        texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), MINUS, "-")
        wide = _parsed(texts)
    if wide is None:
        bad = _first_unparsed(texts)
        hint = "; for decimal commas pass decimal=','" if is_number(cells[bad].as_py()) else ""
        missing = is_missing(cells[bad].as_py().strip())
        raise cell_error(bad, f"is not a number{hint}", Reason.MISSING_VALUE if missing else None)
    # Round by way of float64, as NumPy and gensim do. Rounding directly can differ in the last bit.
    with np.errstate(over="ignore"):
        values = wide.astype(np.float32)
    if (bad := first_true(~np.isfinite(values))) is not None:
        beyond = is_number(cells[bad].as_py())
        cause = "is beyond the range of float32" if beyond else "is not a finite number"
        raise cell_error(bad, cause, Reason.VALUE_OUT_OF_RANGE)
    if by_column:
        return np.ascontiguousarray(values.reshape(-1, count).T)
    return values.reshape(count, -1)


def _parsed(texts: StringArray) -> NDArray[np.float64] | None:
    try:
        return np.asarray(pc.cast(texts, pa.float64()))
    except pa.ArrowInvalid:
        return None


def _first_unparsed(texts: StringArray) -> int:
    # A failed cast does not say which cell is bad, and is slow for each bad cell, so narrow it down
    # in steps.
    start = 0
    for step in (4096, 64, 1):
        while _parsed(texts[start : start + step]) is not None:
            start += step
    return start
