"""This module defines the ops that `Client.read` and `Client.write` take.

An op keeps references to its arrays, and does not copy them.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrows._common.errors import InvalidRequest

Missing = Literal["init", "error", "skip"]
Mode = Literal["sum", "mean", "max"]


@dataclass(eq=False, slots=True)
class Lookup:
    """A `Lookup` reads one row for each id. See `Table.lookup`."""

    table: str
    ids: ArrayLike
    _: KW_ONLY
    missing: Missing = "init"
    padding_id: int | str | None = None
    dtype: DTypeLike = "float32"
    out: NDArray[Any] | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # A pickle from an earlier version of hotrows has no `padding_id`.
        for name, value in ({"padding_id": None} | state[1]).items():
            setattr(self, name, value)

    def backward(self, grads: ArrayLike, *, lr: float | None = None) -> "Backward":
        """Return the write op that applies the gradients of this lookup's rows."""
        return Backward(self, grads, lr)


@dataclass(eq=False, slots=True)
class Pool:
    """A `Pool` reads one pooled row for each bag of ids. See `Table.pool`."""

    table: str
    ids: ArrayLike
    _: KW_ONLY
    lengths: ArrayLike | None = None
    offsets: ArrayLike | None = None
    mode: Mode = "sum"
    weights: ArrayLike | None = None
    padding_id: int | str | None = None
    missing: Missing = "init"
    out: NDArray[Any] | None = None

    def backward(self, grads: ArrayLike, *, lr: float | None = None) -> "Backward":
        """Return the write op that applies the gradients of this pool's rows, one for each bag."""
        _check_has_backward(self.mode, self.table)
        return Backward(self, grads, lr)


@dataclass(eq=False, slots=True)
class Features:
    """A `Features` op reads a batch from several tables of one dim, as rows [batch, tables, dim].

    Without `lengths`, `ids` has shape [tables, batch]. With them, `lengths` has that shape, and
    `ids` is flat: all the ids of the first table, then those of the second, and so on. The other
    options are those of `Table.pool` and `Table.lookup`, and apply to every table.
    """

    tables: Sequence[str]
    ids: ArrayLike
    lengths: ArrayLike | None = None
    _: KW_ONLY
    mode: Mode = "sum"
    weights: ArrayLike | None = None
    missing: Missing = "init"
    padding_id: int | str | None = None
    dtype: DTypeLike = "float32"

    def backward(self, grads: ArrayLike, *, lr: float | None = None) -> "Backward":
        """Return the write op that applies the gradients of this op's rows, in the rows' shape."""
        _check_has_backward(self.mode, None)
        return Backward(self, grads, lr)


def _check_has_backward(mode: Mode, table: str | None) -> None:
    if mode == "max":
        raise InvalidRequest(
            "mode 'max' has no backward pass; train with 'sum' or 'mean'", table=table
        )


@dataclass(eq=False, slots=True)
class Stack:
    """A `Stack` combines several reads into one array [batch, ops, dim] for a model or a dense op.

    Each read gives [batch, dim]. A read that gives a single row is repeated for the whole batch.
    """

    ops: Sequence[Lookup | Pool]


@dataclass(eq=False, slots=True)
class Put:
    """A `Put` sets one row for each id. See `Table.put`."""

    table: str
    ids: ArrayLike
    rows: ArrayLike


@dataclass(eq=False, slots=True)
class Update:
    """An `Update` takes one optimizer step. See `Table.update`."""

    table: str
    ids: ArrayLike
    grads: ArrayLike
    _: KW_ONLY
    lr: float | None = None


@dataclass(eq=False, slots=True)
class Delete:
    """A `Delete` removes keys. See `Table.delete`."""

    table: str
    ids: ArrayLike


@dataclass(eq=False, slots=True)
class Backward:
    """A `Backward` updates the rows that a read op read.

    The read op's `backward` method creates it.
    """

    forward: Lookup | Pool | Features
    grads: ArrayLike
    lr: float | None


ReadOp = Lookup | Pool | Features
WriteOp = Put | Update | Delete | Backward
