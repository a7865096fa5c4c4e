"""This module parses blocks of text cells into float32 rows, and reports the line of any invalid
value.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows._files.text.lines import Block, Texts, first, flags, matches

_MINUS = "\N{MINUS SIGN}"
_NUMBER = rf"[-+{_MINUS}]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
MISSING = r"(?i:[-+]?(?:nan|inf|infinity)|na|n/a|#n/a|<na>|null|none|\\N)"

_is_number = re.compile(_NUMBER).fullmatch
_is_missing = re.compile(MISSING).fullmatch
_is_integer = re.compile(r"[-+]?[0-9]+").fullmatch
_is_bracketed = re.compile(rf"(?s)[\[{{(]\s*(?:[-+.0-9\]]|np\.float|{MISSING}).*").fullmatch
_is_printed = re.compile(r"(?s)<?[A-Za-z_.]+(?:\(\s*|: shape=.*)\[[-+.0-9\s\[].*[)>]").fullmatch


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either a decimal point or a decimal comma."""
    return bool(_is_number(cell.strip()))


def is_integer(cell: str) -> bool:
    return bool(_is_integer(cell.strip()))


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, or a placeholder such as "nan" or "null"."""
    return is_number(cell) or bool(_is_missing(cell.strip()))


def is_printed(cell: str) -> bool:
    """Return whether a cell is an array as Python prints it, such as "tensor([0.1235, 0.5000])"."""
    return bool(_is_printed(cell.strip()))


def is_vector(cell: str) -> bool:
    cell = cell.strip()
    if _is_printed(cell):
        return True
    if _is_bracketed(cell):
        return cell[-1] in "]})"
    parts = cell.replace(",", " ").split()
    return len(parts) > 1 and not is_number(cell) and all(map(is_value, parts))


def number(cell: str) -> float:
    return float(cell.replace(",", ".").replace(_MINUS, "-"))


def split_vectors(cells: Texts, block: Block, decimal: str) -> pa.ListArray:
    """Split "[1, 2]", NumPy's "[1. 2.]", PostgreSQL's "{1,2}", "1 2" or "1,2"."""
    cells = pc.ascii_trim_whitespace(cells)
    if (bad := first(~matches(cells, r"\[.*\]|\{.*\}|\(.*\)|[^\[{(].*"))) is not None:
        cause = f"the vector {brief(cells[bad].as_py())} is blank or cut short"
        raise block.refusal(bad, cause)
    # NumPy 2 prints each scalar as np.float32(...).
    if flags(pc.match_substring(cells, "np.")).any():
        cells = pc.replace_substring_regex(cells, r"np\.float[0-9]+\(([^()]*)\)", r"\1")
    cells = pc.ascii_trim(cells, "[]{}() \t\r\n")
    if decimal == "." and flags(pc.match_substring(cells, ",")).any():
        return pc.split_pattern(cells, ",")
    return pc.ascii_split_whitespace(cells)


def floats(
    cells: Texts, block: Block, decimal: str, by_column: bool = False
) -> NDArray[np.float32]:
    """Parse one row for each of the block's lines. The cells are in row order, or in column order
    with `by_column`.
    """
    count = len(block)

    def refuse(cell: int, cause: str, reason: Reason | None = None) -> Exception:
        index = cell % count if by_column else cell // (len(cells) // count)
        if not (text := cells[cell].as_py().strip()):
            return block.refusal(index, "a value is blank", Reason.MISSING_VALUE)
        return block.refusal(index, f"{brief(text)} {cause}", reason)

    texts = cells
    if decimal == ",":
        if (bad := first(flags(pc.match_substring(cells, ".")))) is not None:
            raise refuse(bad, "has a point, but the decimal mark is a comma (decimal=)")
        texts = pc.replace_substring(cells, ",", ".")
    wide = _parsed(texts)
    if wide is None:
        texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), _MINUS, "-")
        wide = _parsed(texts)
    if wide is None:
        bad = _first_unparsed(texts)
        hint = "; for decimal commas pass decimal=','" if is_number(cells[bad].as_py()) else ""
        missing = _is_missing(cells[bad].as_py().strip())
        raise refuse(bad, f"is not a number{hint}", Reason.MISSING_VALUE if missing else None)
    # Round by way of float64, as NumPy and gensim do. Rounding directly can differ in the last bit.
    with np.errstate(over="ignore"):
        values = wide.astype(np.float32)
    if (bad := first(~np.isfinite(values))) is not None:
        beyond = is_number(cells[bad].as_py())
        cause = "is beyond the range of float32" if beyond else "is not a finite number"
        raise refuse(bad, cause, Reason.VALUE_OUT_OF_RANGE)
    if by_column:
        return np.ascontiguousarray(values.reshape(-1, count).T)
    return values.reshape(count, -1)


def _parsed(texts: Texts) -> NDArray[np.float64] | None:
    try:
        return np.asarray(pc.cast(texts, pa.float64()))
    except pa.ArrowInvalid:
        return None


def _first_unparsed(texts: Texts) -> int:
    # A failed cast does not say which cell is bad, and is slow for each bad cell, so narrow it down
    # in steps.
    start = 0
    for step in (4096, 64, 1):
        while _parsed(texts[start : start + step]) is not None:
            start += step
    return start
