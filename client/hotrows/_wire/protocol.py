"""This module defines the protocol's header names, size limits and write ids."""

import os

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import format_bytes

# The server recognises a generated write id by this prefix. See WriteRequest in the proto.
_GENERATED_PREFIX = "hotrows-auto-"


def new_write_id() -> str:
    return _GENERATED_PREFIX + os.urandom(16).hex()


def is_named(write_id: str | None) -> bool:
    """Return whether the caller chose this write id, as opposed to the SDK generating it."""
    return write_id is not None and not write_id.startswith(_GENERATED_PREFIX)


ERROR_TRAILER = "hotrows-error"
ERROR_FIELDS_TRAILER = "hotrows-error-bin"
LIMIT_HEADER = "hotrows-max-message-bytes"
EPOCH_HEADER = "hotrows-epoch"
INSTANCE_HEADER = "hotrows-instance"
LANE_HEADER = "hotrows-lane"
SHARDS_HEADER = "hotrows-shards"
# Protobuf ignores unknown fields, so a server says with this header that it knows `Features` and a
# lookup's `padding_id`.
FEATURES_HEADER = "hotrows-features"
# The message limit counts only arrays. Names, shapes and tags may take this much more.
FRAMING_BYTES = 2 << 20


MAX_MODEL_BYTES = 1 << 30


def model_too_large(what: str, size: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} takes {size}, over the limit of {format_bytes(MAX_MODEL_BYTES)} for a model; keep "
        "its embeddings in tables, and pass their rows as inputs"
    )


def check_model_size(what: str, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise model_too_large(what, f"{size:,} bytes")
