"""This module checks scalar arguments.

Each check returns the plain value or raises `InvalidRequest`.
"""

import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from hotrows._common.containers import find_unusable
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief

FLOAT32_MAX = 3.4028234663852886e38


def integer(what: str, value: Any, low: int, high: int) -> int:
    try:
        # `operator.index` accepts a bool or a masked integer, so `find_unusable` rejects those.
        plain = operator.index(value)
        if low <= plain <= high and (type(value) is int or not find_unusable(value, integers=True)):
            return plain
    except TypeError:
        pass
    raise InvalidRequest(f"{what} must be an integer from {low:,} to {high:,}, not {brief(value)}")


def number(what: str, value: object, *, signed: bool = False) -> float:
    """Check that a number is finite in float32 and, unless `signed`, is not negative."""
    low = -FLOAT32_MAX if signed else 0.0
    if type(value) is float and low <= value <= FLOAT32_MAX:  # The check for a Real is slow.
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        plain = math.inf if abs(value) > FLOAT32_MAX else float(value)  # type: ignore[operator]
        if low <= plain <= FLOAT32_MAX:
            return plain
    rule = "a finite number" if signed else "a finite number of at least 0"
    raise InvalidRequest(f"{what} must be {rule}, not {brief(value)}")


def seconds(value: object) -> float:
    """Check a timeout in seconds. None means no limit, and is returned as infinity."""
    if value is None or value == math.inf:
        return math.inf
    return number("timeout, in seconds,", value)


def choice(what: str, value: object, codes: Mapping[str, int]) -> int:
    if isinstance(value, str) and value in codes:
        return codes[value]
    raise InvalidRequest(f"{what} must be one of {', '.join(map(repr, codes))}, not {brief(value)}")


def table_name(value: object, of: str = "table") -> str:
    """Check only that the name can be sent. The server validates it against the naming rules."""
    if not isinstance(value, str):
        raise InvalidRequest(f"a {of} name must be a string, not {brief(value)}")
    # UTF-8 cannot encode a lone surrogate. The server rejects its replacement as an invalid
    # character.
    return value if value.isascii() else value.encode(errors="replace").decode()


def write_id(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value.encode(errors="replace")) <= 128:
        raise InvalidRequest(f"write_id must be a string of 1 to 128 bytes, not {brief(value)}")
    if value.encode(errors="replace").decode() != value:
        raise InvalidRequest(f"write_id {brief(value)} is not valid Unicode")
    return value


def _betas(value: Any) -> tuple[float, float]:
    try:
        first, second = (number("betas", beta) for beta in value)
        if first < 1 and second < 1:
            return first, second
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"betas must be two numbers, at least 0 and below 1, not {brief(value)}")


class CheckedFields:
    """This mixin validates the fields of an init or optimizer dataclass, based on their names."""

    def __post_init__(self: Any) -> None:
        for field in fields(self):
            value: object = getattr(self, field.name)
            if field.name == "betas":
                value = _betas(value)
            elif field.name != "seed":
                value = number(field.name, value, signed=field.name in ("low", "high"))
            elif value is not None:
                value = integer("seed", value, 0, 2**64 - 1)
            object.__setattr__(self, field.name, value)
