"""This module names the key column of CSV and TSV exports, and protects keys from spreadsheets."""

from typing import get_args

import pyarrow.compute as pc

from hotrows._common.settings import KeyType
from hotrows._files.text.lines import StringArray, matches

# These column names carry the key type, and tell the reader that a leading apostrophe is not part
# of the key.
KEY_NAMES: dict[KeyType, str] = {kind: f"hotrows_{kind}_key" for kind in get_args(KeyType)}

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|ene|fév|mär|abr|avr|mai|jui|ago|okt|dez"
_STRINGS_AT_RISK = rf"|\PL.*|(?i:(?:true|false)\s*|(?:{_MONTHS})\pL*[\s,./-]*[0-9].*)"
# A spreadsheet shows a number of 12 or more digits as 1.23457E+11, and saves it in that form.
_INTEGERS_AT_RISK = r"-?[0-9]{12,}"


def key_cells(keys: StringArray, key_type: str) -> StringArray:
    """Return the keys as cells, with an apostrophe before each that a spreadsheet might alter."""
    strings = key_type == "string"
    at_risk = matches(keys, _STRINGS_AT_RISK if strings else _INTEGERS_AT_RISK)
    keys = pc.if_else(at_risk, pc.binary_join_element_wise("'", keys, ""), keys)
    if not strings:
        return keys
    # All string keys are quoted, because a spreadsheet may split at a different delimiter than the
    # file's.
    return pc.binary_join_element_wise('"', pc.replace_substring(keys, '"', '""'), '"', "")


def unprotected(cells: StringArray) -> StringArray:
    """Remove the apostrophes that `key_cells` added."""
    return pc.replace_substring_regex(cells, r"(?s)^'(.*)$", r"\1")
