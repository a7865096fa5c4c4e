"""Write ids are of two kinds: those that the SDK generates, and those that a caller names."""

import os

# A server knows the SDK's ids by this, as the proto's WriteRequest says.
_GENERATED_PREFIX = "hotrows-auto-"


def new_write_id() -> str:
    return _GENERATED_PREFIX + os.urandom(16).hex()


def is_named(write_id: str | None) -> bool:
    return write_id is not None and not write_id.startswith(_GENERATED_PREFIX)
