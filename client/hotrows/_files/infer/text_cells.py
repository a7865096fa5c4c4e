"""This module classifies a single cell of a text file as a number, a missing value or a vector."""

import re

MINUS = "\N{MINUS SIGN}"
_NUMBER = rf"[-+{MINUS}]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
MISSING = r"(?i:[-+]?(?:nan|inf|infinity)|na|n/a|#n/a|<na>|null|none|\\N)"
_is_number = re.compile(_NUMBER).fullmatch
is_missing = re.compile(MISSING).fullmatch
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
    return is_number(cell) or bool(is_missing(cell.strip()))


def is_printed_array(cell: str) -> bool:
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


def parse_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace(MINUS, "-"))
