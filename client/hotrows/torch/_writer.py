"""Writes steps, and settles one that went unanswered before it writes the next."""

import warnings
from typing import Any

from hotrows import Client, Error, OutcomeUnknown
from hotrows._common.ops import WriteOp
from hotrows._common.results import Version
from hotrows._wire.protocol import new_write_id


def _cause(error: Error) -> str:
    """Leave out an OutcomeUnknown's advice, which is for those who call `write` themselves."""
    return error._problem if isinstance(error, OutcomeUnknown) else str(error)


class Writer:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._unsettled: tuple[list[WriteOp], str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the client that sent a write knows enough to send it again safely.
        return Writer, (self._client,)

    def write(self, ops: list[WriteOp]) -> Version:
        """Return the write's version, or 0 if there are no ops."""
        self._settle()
        if not ops:
            return 0
        write_id = new_write_id()
        try:
            return self._client.write(ops, write_id=write_id)
        except OutcomeUnknown as error:
            self._unsettled = ops, write_id
            raise OutcomeUnknown(
                f"this step may or may not have changed the tables: {_cause(error)}",
                advice="do not repeat its batch, but carry on or call step() again: the next "
                "step() first makes sure that this one applied just once, or warns that it cannot",
                reason=error.reason,
            ) from None

    def _settle(self) -> None:
        if self._unsettled is None:
            return
        # The write has one more try, since a server that has restarted will never settle it. This
        # raises if the server is still away, so that the try is not wasted.
        self._client._reach()
        (ops, write_id), self._unsettled = self._unsettled, None
        try:
            self._client.write(ops, write_id=write_id)
        except Error as error:
            warnings.warn(
                "gave up on an earlier step, which applied once or not at all (on shards, on "
                "each), and carried on: "
                f"{_cause(error)}",
                stacklevel=1,
            )
