"""This module decides which column holds the keys, by the same rule for text and typed columns.

It also recognises the names that key columns usually have, and the key width of a HugeCTR model.
"""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from hotrows._common.errors import InvalidRequest

_PLAIN_KEY_NAME = re.compile(r"keys?|ids?|words?|tokens?|vocab|vocabulary", re.IGNORECASE)
_QUALIFIED_KEY_NAME = re.compile(
    r"(?i:(?:.*[\s_.#-])?(?:(?:id|key|sku|uid)s?|idx|word|token)"
    r"|terms?|(?:user|item|movie)(?:id)?)"
    r"|.*[a-z](?:Key|Id|ID)s?"
)
_SAMPLE_KEYS = 4096
AnyColumn = TypeVar("AnyColumn")

KeyEvidence = Literal[
    "name",  # It has a typical name for a key, or is a named index.
    "labels",  # It is an unnamed index of strings, which must have been set on purpose.
    "no value",  # It holds strings, an index other than 0, 1, 2..., or integers beside vectors.
    "key or value",  # It holds whole numbers, which could also be a dimension or unrelated data.
]


class KeyCandidate(NamedTuple, Generic[AnyColumn]):
    """A `KeyCandidate` is a column that may hold the keys, with the evidence for that."""

    column: AnyColumn
    evidence: KeyEvidence
    shown: str  # The value of key_column= that selects this column.
    sample: Sequence[Hashable]  # Its first values. Too many repeats rule it out as the keys.


def is_plain_key_name(name: str) -> bool:
    return bool(_PLAIN_KEY_NAME.fullmatch(name.rpartition(".")[2]))


def is_key_name(name: str) -> bool:
    """Return whether a name suggests keys.

    This includes qualified names such as `item_id` and `movieId`.
    """
    name = name.strip()
    return is_plain_key_name(name) or bool(_QUALIFIED_KEY_NAME.fullmatch(name))


def has_many_repeats(sample: Sequence[Hashable]) -> bool:
    return 0 < 2 * len(set(sample)) <= len(sample)


def are_whole(numbers: Sequence[float]) -> bool:
    """Return whether all finite numbers are whole.

    NaN is ignored, because a missing id turns a column into floats.
    """
    finite = [number for number in numbers if math.isfinite(number)]
    return bool(finite) and all(number.is_integer() for number in finite)


def look_like_ids(numbers: Sequence[float]) -> bool:
    return are_whole(numbers) and not has_many_repeats(numbers)


def key_or_value_message(shown: str, also: str = "") -> str:
    return (
        f"column {shown} has whole numbers, which may be keys or values; "
        f"pass {also}key_column={shown}, or key_column=False for no keys"
    )


def pick_key(candidates: Sequence[KeyCandidate[AnyColumn]]) -> AnyColumn | None:
    """Return the only candidate, or the only one with a key's name.

    Raise if the choice is ambiguous.
    """
    if not candidates:
        return None
    if len(candidates) == 1:
        (only,) = candidates
        if only.evidence == "key or value":
            raise InvalidRequest(key_or_value_message(only.shown))
        return only.column
    strong = [candidate for candidate in candidates if candidate.evidence in ("name", "labels")]
    if len(strong) == 1 and strong[0].evidence == "name" and not has_many_repeats(strong[0].sample):
        return strong[0].column
    rivals = strong if strong[1:] else candidates
    listed = " or ".join(f"column {rival.shown}" for rival in rivals[:3])
    raise InvalidRequest(
        f"{listed}{' or another' if rivals[3:] else ''} may be the key; "
        "name it with key_column=, or pass key_column=False for no keys"
    )


def has_32_bit_keys(path: str, key_size: int, row_size: int, given: int | None) -> bool:
    """Return whether a HugeCTR key file holds uint32 keys, or raise if the user must decide.

    The file sizes alone cannot tell. If uint32 keys were read as int64, pairs of keys and pairs of
    rows would merge, and the sizes would still be consistent.
    """
    if key_size < 12 or key_size % 4 or not row_size or row_size % key_size:
        return False
    dim = row_size // key_size
    if given not in (None, dim):
        return False
    halves = np.fromfile(path, "<u4", min(key_size // 4, _SAMPLE_KEYS))
    # If the keys are 64-bit ids, their upper halves repeat. If they are 64-bit hashes, their halves
    # span the whole 32-bit range.
    distinct = len(np.unique(halves)) == len(halves)
    likely = distinct and halves.max() < 2**31
    if likely and given is None:
        otherwise = "" if key_size % 8 else f", or dim={2 * dim} if they are int64"
        raise InvalidRequest(f"'key' seems to hold uint32 keys; pass dim={dim} if so{otherwise}")
    if distinct and given and not likely:
        raise InvalidRequest(
            f"its rows have dim={given} only if 'key' holds uint32; if it does, rewrite it with "
            "np.fromfile(path, 'uint32').astype('int64').tofile(path)"
        )
    return bool(likely)
