"""This module interprets the names of columns, tensors and files."""

import re
from collections.abc import Sequence

_PLAIN = re.compile(r"keys?|ids?|words?|tokens?|vocab|vocabulary", re.IGNORECASE)
_QUALIFIED = re.compile(
    r"(?i:(?:.*[\s_.#-])?(?:(?:id|key|sku|uid)s?|idx|word|token)"
    r"|terms?|(?:user|item|movie)(?:id)?)"
    r"|.*[a-z](?:Key|Id|ID)s?"
)
_MOST_LISTED = 20


def is_plain_key_name(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name.rpartition(".")[2]))


def is_key_name(name: str) -> bool:
    """Return whether a name suggests keys. This includes qualified names such as `item_id` and
    `movieId`.
    """
    name = name.strip()
    return is_plain_key_name(name) or bool(_QUALIFIED.fullmatch(name))


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def listing(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"
