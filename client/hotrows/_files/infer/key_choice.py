"""This module decides which column holds the keys, by the same rule for text and typed columns.

It also recognises the names that key columns usually have, and the key width of a HugeCTR model.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from hotrows._common.errors import InvalidRequest

AnyColumn = TypeVar("AnyColumn")

Claim = Literal[
    "name",  # It has a typical name for a key, or is a named index.
    "labels",  # It is an unnamed index of strings, which must have been set on purpose.
    "no value",  # It holds strings, an index other than 0, 1, 2..., or integers beside vectors.
    "key or value",  # It holds whole numbers, which could also be a dimension or unrelated data.
]


class Candidate(NamedTuple, Generic[AnyColumn]):
    """A `KeyCandidate` is a column that may hold the keys, with the evidence for that."""

    column: AnyColumn
    claim: Claim
    shown: str  # The value of key_column= that selects this column.
    repeats: bool = False  # Whether its first rows have too many duplicates to be keys.


def repeats(sample: Sequence[Hashable]) -> bool:
    return 0 < 2 * len(set(sample)) <= len(sample)


def are_whole(numbers: Sequence[float]) -> bool:
    """Return whether all finite numbers are whole. NaN is ignored, because a missing id turns a
    column into floats.
    """
    finite = [number for number in numbers if math.isfinite(number)]
    return bool(finite) and all(number.is_integer() for number in finite)


def look_like_ids(numbers: Sequence[float]) -> bool:
    return are_whole(numbers) and not repeats(numbers)


def key_or_value(shown: str, also: str = "") -> str:
    return (
        f"column {shown} has whole numbers, which may be keys or values; "
        f"pass {also}key_column={shown}, or key_column=False for no keys"
    )


def pick_key(candidates: Sequence[Candidate[AnyColumn]]) -> AnyColumn | None:
    """Return the only candidate, or the only one with a key's name. Raise if the choice is
    ambiguous.
    """
    if not candidates:
        return None
    if len(candidates) == 1:
        (only,) = candidates
        if only.claim == "key or value":
            raise InvalidRequest(key_or_value(only.shown))
        return only.column
    strong = [candidate for candidate in candidates if candidate.claim in ("name", "labels")]
    if len(strong) == 1 and strong[0].claim == "name" and not strong[0].repeats:
        return strong[0].column
    rivals = strong if strong[1:] else candidates
    listed = " or ".join(f"column {rival.shown}" for rival in rivals[:3])
    raise InvalidRequest(
        f"{listed}{' or another' if rivals[3:] else ''} may be the key; "
        "name it with key_column=, or pass key_column=False for no keys"
    )
