"""This module encodes string keys in their protobuf wire format."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.missing_values import not_an_array_error
from hotrows.v1 import hotrows_pb2 as pb

MAX_KEY_BYTES = 1024

_STRINGS_TAG = pb.Tensor.STRINGS_FIELD_NUMBER << 3 | 2  # Wire type 2 is length-delimited.
# `_PREFIXES[n]` precedes a string of n bytes in a Tensor message. It has the field's tag, and the
# length as a varint.
_PREFIXES = [
    bytes([_STRINGS_TAG, size] if size < 128 else [_STRINGS_TAG, size & 127 | 128, size >> 7])
    for size in range(MAX_KEY_BYTES + 1)
]
# From this many keys on, NumPy's fixed overhead costs less than a Python loop over the keys.
_MANY_KEYS = 100


class Strings(NamedTuple):
    """A `Strings` is an array of string keys that is already encoded for a Tensor message."""

    shape: tuple[int, ...]
    fields: bytes
    """The serialised `strings` field of a Tensor message."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def encoded(self) -> list[bytes]:
        return [key.encode() for key in pb.Tensor.FromString(self.fields).strings]

    @classmethod
    def of(cls, encoded: list[bytes]) -> "Strings":
        return cls((len(encoded),), b"".join([_PREFIXES[len(key)] + key for key in encoded]))


def starts_with_string(value: Any) -> bool:
    """Return whether the first item is a string.

    Strings must not go through NumPy's default conversion, which pads every string to the longest
    and drops trailing NULs.
    """
    for _ in range(64):  # The depth is bounded because a list may contain itself.
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T"):
        value = next(np.asarray(value).flat, None)
    return isinstance(value, str)


def key_bytes(what: str, key: object, position: int | None = None) -> bytes:
    """Return a string key as UTF-8, or raise if it is invalid or too long."""
    if not isinstance(key, str):
        raise InvalidRequest(
            f"ids must be all strings or all integers, but {what} is {brief(key)}",
            position=position,
        )
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{what}, {brief(key)}, is not valid Unicode", position=position
        ) from None
    if len(encoded) > MAX_KEY_BYTES:
        raise InvalidRequest(
            f"{what}, {brief(key)}, takes {len(encoded):,} bytes, "
            f"over the limit of {MAX_KEY_BYTES:,} bytes a key",
            position=position,
        )
    return encoded


def _short_fields(keys: Sequence[str]) -> bytes | None:
    """Encode all keys in bulk. Return None if a key has a NUL or needs two bytes for its length."""
    # Join the keys with prefixes of length zero. The zero bytes then mark where each key starts,
    # and are overwritten with the real lengths.
    prefix = _PREFIXES[0].decode()
    fields = bytearray(prefix + prefix.join(keys), "utf-8")
    view = np.frombuffer(fields, np.uint8)
    zeros = (view == 0).nonzero()[0]
    if len(zeros) != len(keys):
        return None
    lengths = np.empty_like(zeros)
    np.subtract(zeros[1:], zeros[:-1], out=lengths[:-1])
    lengths[-1] = len(fields) + 1 - zeros[-1]
    lengths -= len(prefix)
    if lengths.max() >= 128:
        return None
    view[zeros] = lengths
    return bytes(fields)


def try_encode_strings(keys: Sequence[Any]) -> Strings | None:
    """Encode a flat list of string keys, or return None if any item is not a valid key."""
    try:
        # If the first key is long, the bulk encoder would probably fail.
        is_worth_trying = len(keys) >= _MANY_KEYS and len(keys[0]) < 100
        fields = (is_worth_trying and _short_fields(keys)) or b"".join(
            [_PREFIXES[len(key)] + key for key in map(str.encode, keys)]
        )
    except (TypeError, UnicodeEncodeError, IndexError):
        return None
    return Strings((len(keys),), fields)


def strings(value: Any) -> Strings:
    """Encode an array or nested lists of string keys, or raise an error that names the bad key."""
    try:
        keys = np.asarray(value, dtype=object)
    except ValueError as error:
        raise not_an_array_error("ids", error) from None
    flat = keys.reshape(-1).tolist()
    encoded = try_encode_strings(flat) or Strings.of(
        [key_bytes(f"the key at position {at}", key, at) for at, key in enumerate(flat)]
    )
    return Strings(keys.shape, encoded.fields)
