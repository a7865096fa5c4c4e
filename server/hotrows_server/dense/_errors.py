"""This module raises the errors that depend on an array's values, and adds context to errors.

The values are on the device, so a check for an error such as a division by zero either waits for
the device or is deferred.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from hotrows import InvalidRequest

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array


class DeferredCheck(NamedTuple):
    """A `DeferredCheck` pairs an error with a bool on the device that says whether to raise it."""

    failed: Array
    error: InvalidRequest


_deferred: ContextVar[list[DeferredCheck] | None] = ContextVar("deferred checks", default=None)


@contextlib.contextmanager
def deferred_checks() -> Iterator[list[DeferredCheck]]:
    """Collect the checks that ops make, because a CUDA graph cannot stop to read their results."""
    token = _deferred.set(checks := list[DeferredCheck]())
    try:
        yield checks
    finally:
        _deferred.reset(token)


def raise_if_any(mask: Array, error: InvalidRequest) -> None:
    """Raise `error` if any value is true. This waits for the device unless checks are deferred."""
    if not mask.size:
        return
    failed = mask.max() if mask.size > 1 else mask.reshape(())
    if (checks := _deferred.get()) is not None:
        checks.append(DeferredCheck(failed, error))
    elif not mask._backend.is_dry_run and failed:
        raise error


def with_prefix(prefix: str, error: InvalidRequest) -> InvalidRequest:
    """Return a copy of the error whose message has a prefix that says where it arose."""
    plain = error._as(InvalidRequest)  # Clients do not know the subclasses.
    return plain._with(f"{prefix}{error._problem}")


@contextlib.contextmanager
def error_context(label: str, separator: str = ", ") -> Iterator[None]:
    """Prefix the message of any InvalidRequest that the block raises with `label`."""
    try:
        yield
    except InvalidRequest as error:
        raise with_prefix(label + separator, error) from None
