"""This module defines the error hierarchy, which is the same on every transport."""

import re
from enum import StrEnum
from typing import Any, ClassVar, Self, TypeVar

_E = TypeVar("_E", bound="Error")


class Reason(StrEnum):
    """A `Reason` is a cause of an error that a program may want to handle. See docs/errors.md.

    An error with none of these causes uses its class's name as its reason, as in `OUT_OF_MEMORY`.
    """

    MISSING_VALUE = "MISSING_VALUE"
    ID_OUT_OF_RANGE = "ID_OUT_OF_RANGE"
    VALUE_OUT_OF_RANGE = "VALUE_OUT_OF_RANGE"
    DIVISION_BY_ZERO = "DIVISION_BY_ZERO"
    TABLE_NOT_FOUND = "TABLE_NOT_FOUND"
    COLUMN_NOT_FOUND = "COLUMN_NOT_FOUND"
    TABLE_REPLACED = "TABLE_REPLACED"
    WRITE_ID_REUSED = "WRITE_ID_REUSED"
    WRITE_UNANSWERED = "WRITE_UNANSWERED"
    WRITE_FORGOTTEN = "WRITE_FORGOTTEN"
    PARTLY_APPLIED = "PARTLY_APPLIED"
    REPLACED_SINCE_RELEASE = "REPLACED_SINCE_RELEASE"
    SHARDS_MISSING = "SHARDS_MISSING"
    ANOTHER_SERVER = "ANOTHER_SERVER"
    SERVERS_ALTERNATE = "SERVERS_ALTERNATE"
    PROXY_REJECTED = "PROXY_REJECTED"


class Error(Exception):
    """This is the base class of every hotrows error. An instance of it means a server fault.

    The message is for people and may change. Programs should decide by the class and the fields.
    """

    _status: ClassVar[str] = "INTERNAL"  # The name of its gRPC status.
    _usual_reason: ClassVar[str]

    def __init__(
        self,
        problem: str = "",
        *,
        advice: str = "",
        reason: str | None = None,
        table: str | None = None,
        op: int | None = None,
        position: int | None = None,
        count: int | None = None,
        version: int | tuple[int, ...] | None = None,
        server: str | None = None,
        source: str | None = None,
    ) -> None:
        super().__init__(f"{problem}; {advice}" if advice else problem)
        # The two parts are kept apart so that a higher layer can replace the advice.
        self._problem, self._advice = problem, advice
        self.reason = str(reason or self._usual_reason)
        """A name for the cause, which is the same on every transport and in every release."""
        self.table = table
        self.op = op
        """The index of the op in its request."""
        self.position = position
        """The flat index of the bad id in its op. For a bad value, the index of its row."""
        self.count = count
        """How many of the op's keys are absent, in a `KeyNotFound`."""
        self.version = version
        """The version of the earlier write, when a write id has been used again."""
        self.server = server
        """The server that the SDK could not reach, or got no answer from."""
        self.source = source
        """The file or other source that a load could not read."""

    def _with(self, problem: str | None = None, **changes: Any) -> Self:
        """Return a copy of this error with a different problem text, advice or other fields."""
        copy = type(self)(self._problem if problem is None else problem, **self._fields() | changes)
        vars(copy).update(vars(self) | vars(copy))  # A subclass may have more fields.
        return copy

    def _as(self, kind: type[_E]) -> _E:
        """Return an error of another class, with this one's wording and fields."""
        return kind(self._problem, **self._fields())

    def _fields(self) -> dict[str, Any]:
        names = "reason", "table", "op", "position", "count", "version", "server", "source"
        return {name: getattr(self, name) for name in names} | {"advice": self._advice}

    def _at(self, position: int) -> Self:
        """Return a copy with another position, for an error that concerns only a part of an op."""
        before, mark, after = self._problem.rpartition(f" at position {self.position}")
        problem = f"{before} at position {position}{after}" if mark else None
        return self._with(problem, position=position)


class InvalidRequest(Error, ValueError):
    """The request is invalid or exceeds a limit. Sending it again will not help."""

    _status = "INVALID_ARGUMENT"


class NotFound(Error):
    """There is no such table or release."""

    _status = "NOT_FOUND"


class KeyNotFound(Error, KeyError):
    """A table has no such key.

    An id beyond the end of a dense table is an `InvalidRequest` instead.
    """

    _status = "NOT_FOUND"

    def __str__(self) -> str:
        return Exception.__str__(self)  # `KeyError.__str__` would quote the message.


class Conflict(Error):
    """A name, a write id or a data directory is in use, or a release cannot be rolled back."""

    _status = "ALREADY_EXISTS"


class OutOfMemory(Error):
    """The device or its host does not have enough free memory."""

    _status = "RESOURCE_EXHAUSTED"


class StorageError(Error):
    """A disk is full or has failed, or the stored data is damaged."""

    _status = "DATA_LOSS"


class Overloaded(Error):
    """The server's queue, or this client's share of it, is full. Try again later."""

    _status = "RESOURCE_EXHAUSTED"


class Unavailable(Error):
    """The server or its device cannot be reached."""

    _status = "UNAVAILABLE"


class Timeout(Error):
    """The call timed out, and nothing was changed."""

    _status = "DEADLINE_EXCEEDED"


class OutcomeUnknown(Error):
    """It is unknown whether a change was applied.

    Each server applies it completely or not at all.
    """

    _status = "UNKNOWN"
    write_id: str | None = None
    """The write's id.

    If the same client resends the write with this id, it applies at most once.
    """
    applied_shards: tuple[int, ...] = ()
    """For a change to several shards, the shards that are known to have applied it."""


class Denied(Error):
    """The token is missing, wrong or read-only, or the server is read-only."""

    _status = "PERMISSION_DENIED"


ERRORS = {"Error": Error} | {cls.__name__: cls for cls in Error.__subclasses__()}

for _name, _cls in ERRORS.items():
    _cls._usual_reason = re.sub(r"\B([A-Z])", r"_\1", _name).upper()
    _cls.__module__ = "hotrows"  # Tracebacks and pickles should use the public names.
