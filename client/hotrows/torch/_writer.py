"""This module sends the write of each optimizer step."""

import warnings
from typing import Any

from hotrows import Client, Error, OutcomeUnknown
from hotrows._common.ops import WriteOp
from hotrows._common.results import Version
from hotrows._wire.protocol import new_write_id


def _cause(error: Error) -> str:
    """Describe an error without `OutcomeUnknown`'s advice, which is for callers of `write`."""
    return error._problem if isinstance(error, OutcomeUnknown) else str(error)


class Writer:
    """A `Writer` sends each step's write, after retrying any unacknowledged earlier write."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unacknowledged: tuple[list[WriteOp], str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy drops the unacknowledged write, because only the client that sent it can retry it
        # safely.
        return Writer, (self._client,)

    def write(self, ops: list[WriteOp]) -> Version:
        """Return the write's version, or 0 if there are no ops."""
        self._retry_unacknowledged()
        if not ops:
            return 0
        write_id = new_write_id()
        try:
            return self._client.write(ops, write_id=write_id)
        except OutcomeUnknown as error:
            self._unacknowledged = ops, write_id
            raise OutcomeUnknown(
                f"this step may or may not have changed the tables: {_cause(error)}",
                advice="do not repeat its batch, but carry on or call step() again: the next "
                "step() first makes sure that this one applied just once, or warns that it cannot",
                reason=error.reason,
            ) from None

    def _retry_unacknowledged(self) -> None:
        if self._unacknowledged is None:
            return
        # The write is retried only once, because a server that has restarted can never confirm it.
        # `_reach` raises if the server is still unreachable, so that the one retry is not wasted.
        self._client._reach()
        (ops, write_id), self._unacknowledged = self._unacknowledged, None
        try:
            self._client.write(ops, write_id=write_id)
        except Error as error:
            warnings.warn(
                "gave up on an earlier step, which applied once or not at all (on shards, on "
                f"each), and carried on: {_cause(error)}",
                stacklevel=1,
            )
