"""Refusals that depend on an array's values, which only its device has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from hotrows import InvalidRequest

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array


class DeferredCheck(NamedTuple):
    """An error, and one bool on the device that says whether to raise it."""

    failed: Array
    error: InvalidRequest


_deferred: ContextVar[list[DeferredCheck] | None] = ContextVar("deferred checks", default=None)


@contextlib.contextmanager
def deferred_checks() -> Iterator[list[DeferredCheck]]:
    """Collect the checks that ops make, since a model's CUDA graph cannot stop to read one."""
    token = _deferred.set(checks := list[DeferredCheck]())
    try:
        yield checks
    finally:
        _deferred.reset(token)


def raise_if_any(mask: Array, error: InvalidRequest) -> None:
    """Raise the error if any value is true. This waits for the device, unless it is deferred."""
    if not mask.size:
        return
    failed = mask.max() if mask.size > 1 else mask.reshape(())
    if (checks := _deferred.get()) is not None:
        checks.append(DeferredCheck(failed, error))
    elif not mask._backend.is_dry_run and failed:
        raise error


def with_prefix(prefix: str, error: InvalidRequest) -> InvalidRequest:
    """Return the error with its fields, and with a prefix that says where it arose."""
    plain = error._as(InvalidRequest)  # Clients do not know the subclasses.
    return plain._with(f"{prefix}{error._problem}")
