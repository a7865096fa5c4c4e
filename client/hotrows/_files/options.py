"""This module validates the read options."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from hotrows._common import scalars
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.settings import KEY_CODES, MAX_DIM
from hotrows._files.source import ReadOptions

_PARTICULAR = (
    "tensor",
    "key_column",
    "vector_column",
    "encoding",
    "delimiter",
    "decimal",
    "header",
)


def _column(what: str, value: Any, others: str) -> str | int:
    if isinstance(value, str):
        return value
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise InvalidRequest(f"{what} must be a name, a position or {others}, not {brief(value)}")


def checked(options: ReadOptions) -> ReadOptions:
    for name in ("format", "tensor", "encoding", "delimiter", "decimal"):
        if not isinstance(value := getattr(options, name), str | None):
            raise InvalidRequest(f"{name} must be a string, not {brief(value)}")
    if not isinstance(options.header, bool | None):
        raise InvalidRequest(f"header must be True or False, not {brief(options.header)}")
    if options.key_type is not None:
        scalars.choice("key_type", options.key_type, KEY_CODES)
    dim, key = options.dim, options.key_column
    vector: Any = options.vector_column
    if dim is not None:
        dim = scalars.integer("dim", dim, 1, MAX_DIM)
    if key is not None and key is not False:
        key = _column("key_column", key, "False")
        if options.keys is not None:
            raise InvalidRequest("give keys= or key_column=, not both")
    if isinstance(vector, list | tuple | range) and vector:
        vector = [_column("vector_column", column, "a list of those") for column in vector]
    elif vector is not None:
        vector = _column("vector_column", vector, "a list of those")
    return replace(options, dim=dim, key_column=key, vector_column=vector)


def allow_only(options: ReadOptions, kind: str, *allowed: str) -> None:
    """Reject the format-specific options that are not in `allowed`. key_column=False is always
    accepted.
    """
    for name in _PARTICULAR:
        value = getattr(options, name)
        if (
            value is not None
            and name not in allowed
            and not (name == "key_column" and value is False)
        ):
            raise InvalidRequest(f"{name}= does not apply to {kind}")
