"""This module detects the type of a text file's keys and converts them without any rounding."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.settings import KeyType
from hotrows._common.strings import MAX_KEY_BYTES
from hotrows._files.infer.text_cells import MISSING
from hotrows._files.text.lines import LineBlock, StringArray, first_true, lengths, matches, to_mask

_CANONICAL = r"0|-?[1-9][0-9]*"
_INTEGER = r"[-+]?[0-9]+"
_FLOAT = (
    r"[-+]?(?:[0-9]+[.,][0-9]*(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+"
    r"|[0-9]{1,3}(?:[.,'\x{a0}\x{202f} ][0-9]{3})+)"
)
# A spreadsheet rounds a long run of digits to this form. It is suspicious even among string keys.
_ROUNDED = r"-?[0-9](?:[.,][0-9]+)?E\+[0-9]{2,3}"
_DECIMAL = r"^[-+]?[0-9]+[.,](?P<fraction>[0-9]*)(?:[eE]\+?(?P<exponent>[0-9]{1,3}))?$"
FEW_WORDS = 100  # Up to this many non-numeric keys among integers may be typos, or rows of totals.
_RANGES = {"int64": (-(2**63), 2**63 - 1), "uint64": (0, 2**64 - 1)}
_AS_WRITTEN = "to take the keys as they are written, pass key_type='string'"


def _within(integers: StringArray, low: int, high: int) -> NDArray[np.bool_]:
    """Return which canonical integers are in a range.

    They are compared as text, because they may not fit in 64 bits.
    """
    sizes = lengths(integers)

    def up_to(limit: str) -> NDArray[np.bool_]:
        earlier = to_mask(pc.less_equal(integers, limit))
        return np.asarray((sizes < len(limit)) | ((sizes == len(limit)) & earlier))

    return np.where(to_mask(pc.starts_with(integers, "-")), up_to(str(low)), up_to(str(high)))


class KeyTypeDetector:
    """A `KeyTypeDetector` decides whether keys are int64, uint64 or strings.

    It must see every key of the file, unless `is_decided` becomes true first.
    """

    def __init__(self, few_words: int = 0) -> None:
        # True once more than `few_words` keys are non-numeric, which makes all keys strings.
        self.is_decided = False
        self._few_words = few_words
        self._words = self._numbers = 0
        self.counts_up = True  # Whether the keys so far are 0, 1, 2...
        self._seen = 0
        # The location and text of the first key of each kind.
        self._firsts: dict[str, tuple[str, str]] = {}

    def add(self, keys: StringArray, block: LineBlock) -> None:
        def note(kind: str, found: NDArray[np.bool_]) -> None:
            if kind not in self._firsts and (index := first_true(found)) is not None:
                self._firsts[kind] = block.location(index), keys[index].as_py()

        keys = pc.ascii_trim_whitespace(keys)
        integers = matches(keys, _CANONICAL) & _within(keys, -(2**63), 2**64 - 1)
        note("text", ~integers)
        note("negative", integers & to_mask(pc.starts_with(keys, "-")))
        note("high", integers & ~_within(keys, *_RANGES["int64"]))
        numbers = integers
        self._numbers += int(integers.sum())
        if not integers.all():
            floats, missing = matches(keys, _FLOAT), matches(keys, MISSING)
            numbers = floats | matches(keys, _INTEGER)
            note("float", floats)
            note("missing", missing)
            note("word", words := ~(numbers | missing))
            self._words += int(words.sum())
            self._numbers += int(floats.sum())
            self.is_decided = self._words > self._few_words
        note("number", numbers)
        if self.counts_up:
            count = pa.array(np.arange(self._seen, self._seen + len(keys)))
            self.counts_up = keys.equals(pc.cast(count, pa.string()))
        self._seen += len(keys)

    def ambiguity(self) -> tuple[str, str] | None:
        """If a key makes the key type ambiguous, return its location and an explanation."""
        firsts = self._firsts
        if self._words:
            if self.is_decided or self._numbers < 3 * self._words:
                return None
            kind, cause = "word", f"is no number, though {self._numbers:,} others are"
        elif "float" in firsts:
            kind, cause = "float", "looks like an integer that was saved as a float"
        elif "missing" in firsts and "number" in firsts:
            kind, cause = "missing", "looks like a missing one, among numbers"
        elif "negative" in firsts and "high" in firsts and "text" not in firsts:
            location, key = firsts["negative"]
            return location, f"no integer type holds both the key {key} and {firsts['high'][1]}"
        else:
            return None
        location, key = firsts[kind]
        return location, f"the key {brief(key)} {cause}"

    def key_type(self, live_key_type: KeyType | None) -> KeyType:
        expected = self._words and live_key_type == "string"
        if not expected and (ambiguity := self.ambiguity()):
            raise InvalidRequest(f"{ambiguity[0]}: {ambiguity[1]}; key_type= settles it")
        if "text" in self._firsts or live_key_type == "string":
            return "string"
        unsigned = live_key_type == "uint64" and "negative" not in self._firsts
        return "uint64" if unsigned or "high" in self._firsts else "int64"

    @property
    def details(self) -> dict[str, str]:
        if "text" not in self._firsts:
            return {}
        location, key = self._firsts["text"]
        return {"keys": f"strings, as {brief(key)} ({location}) is not a plain 64-bit integer"}


def reject_keys(keys: StringArray, block: LineBlock, bad: NDArray[np.bool_], cause: str) -> None:
    """Raise an error that quotes the first key for which `bad` is true, if there is one."""
    if (index := first_true(bad)) is not None:
        raise block.error(index, f"the key {brief(keys[index].as_py())} {cause}")


def reject_blank(keys: StringArray, block: LineBlock) -> None:
    if (bad := first_true(lengths(keys) == 0)) is not None:
        raise block.error(bad, "the key is blank", Reason.MISSING_VALUE)


def reject_altered(keys: StringArray, block: LineBlock) -> None:
    """Reject string keys that a spreadsheet, or a writer that pads its cells, may have changed."""
    for pattern, cause in (
        (_ROUNDED, "looks like digits that a spreadsheet has rounded"),
        (r"[ \t].*|.*[ \t]", "starts or ends with a space"),
    ):
        reject_keys(keys, block, matches(keys, pattern), f"{cause}; {_AS_WRITTEN}")


def _without_fractions(keys: StringArray, decimal: str) -> StringArray:
    """Rewrite as integers the floats that are whole, and that cannot have lost a digit."""
    parts = pc.extract_regex(keys, _DECIMAL)
    floats = to_mask(parts.is_valid())
    if not floats.any():
        return keys
    texts, parts = keys.filter(floats), parts.filter(floats)
    fraction = parts.field("fraction")
    exponent = np.asarray(pc.cast(pc.ascii_lpad(parts.field("exponent"), 1, "0"), pa.int32()))
    values = np.asarray(pc.cast(pc.replace_substring(texts, ",", "."), pa.float64()))
    thousands = "," if decimal == "." else r"\."
    exact = (
        (lengths(pc.ascii_rtrim(fraction, "0")) <= exponent)
        & (exponent <= lengths(fraction))  # Every digit down to the units is written out.
        & (np.abs(values) < 2**53)
        & ~matches(texts, rf"[-+]?[0-9]{{1,3}}{thousands}000")
    )
    floats = floats.copy()
    floats[floats] = exact
    digits = pc.cast(pa.array(values[exact].astype(np.int64)), pa.string())
    return pc.replace_with_mask(keys, floats, digits)


def parse_keys(
    keys: StringArray, block: LineBlock, key_type: KeyType, decimal: str
) -> NDArray[Any]:
    if key_type == "string":
        too_long = lengths(keys) > MAX_KEY_BYTES
        reject_keys(keys, block, too_long, f"is over the limit of {MAX_KEY_BYTES:,} bytes")
        return np.array(keys.to_numpy(zero_copy_only=False), object)
    digits = pc.ascii_trim_whitespace(keys)
    plain = matches(digits, _CANONICAL)
    if not plain.all():
        digits = _without_fractions(digits, decimal)  # This case arises only with key_type=.
        digits = pc.replace_substring_regex(digits, r"^(?:\+|(-))?0*([0-9]+)$", r"\1\2")
        plain = matches(digits, _CANONICAL)
    fits = plain & _within(digits, *_RANGES[key_type])
    reject_keys(keys, block, ~fits, f"is not an integer that {key_type} holds exactly (key_type=)")
    return np.array(pc.cast(digits, key_type))
