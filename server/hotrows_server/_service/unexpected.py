"""This module turns any exception of a request into the error that its client receives."""

import logging

from hotrows import Error, OutOfMemory

_log = logging.getLogger("hotrows")


def as_error(raised: Exception) -> Error:
    """Return a hotrows error as it is. Log a bug in full, and tell the client only its class."""
    if isinstance(raised, Error):
        return raised
    if isinstance(raised, MemoryError):
        return OutOfMemory("the server's host has no memory for this request; try a smaller one")
    _log.error("a request failed unexpectedly", exc_info=raised)
    return Error(f"the server failed with {type(raised).__name__}; its log has the cause")
