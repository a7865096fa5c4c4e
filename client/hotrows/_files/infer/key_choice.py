"""Which of a table's columns is its key: the one rule for text and for typed columns."""

import math
from collections.abc import Hashable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from hotrows._common.errors import InvalidRequest

AnyColumn = TypeVar("AnyColumn")

Claim = Literal[
    "name",  # It has a key's name, or is an index that was given a name.
    "labels",  # An unnamed index of words, which someone must have set.
    "no value",  # Words, an index that does not count the rows, or integers beside vectors.
    "key or value",  # Whole numbers that could as well be a dimension or a remark.
]


class Candidate(NamedTuple, Generic[AnyColumn]):
    column: AnyColumn
    claim: Claim
    shown: str  # As key_column= would name it.
    repeats: bool = False  # Its first rows are too much alike for keys.


def repeats(sample: Sequence[Hashable]) -> bool:
    return 0 < 2 * len(set(sample)) <= len(sample)


def are_whole(numbers: Sequence[float]) -> bool:
    """Pass over NaN: one missing id is what turns the others into floats."""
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
    """Return the only candidate, or the only one that is named as a key. Otherwise ask."""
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
