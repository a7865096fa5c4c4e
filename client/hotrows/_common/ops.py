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
    dtype: DTypeLike = "float32"
    out: NDArray[Any] | None = None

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
        if self.mode == "max":
            raise InvalidRequest(
                "mode 'max' has no backward pass; train with 'sum' or 'mean'", table=self.table
            )
        return Backward(self, grads, lr)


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

    forward: Lookup | Pool
    grads: ArrayLike
    lr: float | None


ReadOp = Lookup | Pool
WriteOp = Put | Update | Delete | Backward
