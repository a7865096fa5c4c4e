"""This module records a layer's reads and their gradients, and turns them into write ops."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from hotrows import Lookup, Pool
from hotrows._common.ops import Mode, WriteOp
from hotrows.torch._inputs import Ids, Lengths, is_key, select


@dataclass(frozen=True, eq=False)
class RowSelection:
    """A `RowSelection` describes a layer's read: one row per id or, with lengths, per bag."""

    table: str
    ids: Ids
    padding: Any = None  # A key that takes no gradient, and is left out of bags.
    lengths: Lengths | None = None
    mode: Mode = "sum"
    weights: Any = None

    @property
    def kind(self) -> tuple[object, ...]:
        """Selections of the same kind can be joined into one op."""
        return self.table, self.padding, self.lengths is None, self.mode, self.weights is None

    def op(self) -> Lookup | Pool:
        if self.lengths is None:
            return Lookup(self.table, self.ids)
        return Pool(
            self.table,
            self.ids,
            lengths=self.lengths,
            mode=self.mode,
            weights=self.weights,
            padding_id=self.padding,
        )


class Gradient(NamedTuple):
    """A `Gradient` is the gradient of the rows that one `RowSelection` read."""

    selection: RowSelection
    rows: Any  # float32, with one row for each row that was read.

    @classmethod
    def from_backward(cls, selection: RowSelection, rows: torch.Tensor) -> "Gradient":
        rows = rows.detach()
        if selection.lengths is None and selection.padding is not None:
            # Remove the padding ids. A zero gradient would still create the key, and Adam would
            # still move its row.
            wanted = ~is_key(selection.ids, selection.padding)
            kept = RowSelection(selection.table, select(selection.ids, wanted))
            return cls(kept, rows[wanted.to(rows.device)].float())
        # Copy the rows, because autograd may reuse this memory as a parameter's gradient and add to
        # it.
        copy = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return cls(selection, copy)

    def share(self, ranks: int) -> "Gradient":
        """Return this rank's share of the average as NumPy arrays, which pickle quickly."""
        ids, weights = _on_host(self.selection.ids), _on_host(self.selection.weights)
        selection = replace(self.selection, ids=ids, weights=weights)
        return Gradient(selection, _on_host(self.rows / ranks))


def _on_host(array: Any) -> Any:
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else array


def _joined(arrays: list[Any]) -> Any:
    first = arrays[0]
    if first is None or len(arrays) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat([array.to(first.device) for array in arrays])
    return list(chain.from_iterable(arrays)) if isinstance(first, list) else np.concatenate(arrays)


def write_ops(gradients: Iterable[Gradient], lrs: dict[str, float]) -> list[WriteOp]:
    """Return the write ops for some gradients.

    Compatible gradients are joined into one op, so that many passes or ranks do not exceed the
    limit on ops per request.
    """
    kinds: defaultdict[object, list[Gradient]] = defaultdict(list)
    for gradient in gradients:
        kinds[gradient.selection.kind].append(gradient)
    ops: list[WriteOp] = []
    for alike in kinds.values():
        selection = replace(
            alike[0].selection,
            ids=_joined([gradient.selection.ids for gradient in alike]),
            lengths=_joined([gradient.selection.lengths for gradient in alike]),
            weights=_joined([gradient.selection.weights for gradient in alike]),
        )
        rows = _joined([gradient.rows for gradient in alike])
        ops.append(selection.op().backward(rows, lr=lrs[selection.table]))
    return ops
