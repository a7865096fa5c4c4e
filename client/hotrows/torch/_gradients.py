"""This module records the rows that a layer read and their gradients, and turns them into write
ops.
"""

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
class Selection:
    """A `RowSelection` describes a layer's read: one row for each id or, if there are lengths, for
    each bag.
    """

    table: str
    ids: Ids
    padding: Any = None  # A key that takes no gradient, and is left out of bags.
    lengths: Lengths | None = None
    mode: Mode = "sum"
    weights: Any = None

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

    of: Selection
    rows: Any  # float32, with one row for each row that was read.

    @classmethod
    def taken(cls, of: Selection, rows: torch.Tensor) -> "Gradient":
        rows = rows.detach()
        if of.lengths is None and of.padding is not None:
            # Remove the padding ids. A zero gradient would still create the key, and Adam would
            # still move its row.
            wanted = ~is_key(of.ids, of.padding)
            return cls(
                Selection(of.table, select(of.ids, wanted)), rows[wanted.to(rows.device)].float()
            )
        # Copy the rows, because autograd may reuse this memory as a parameter's gradient and add to
        # it.
        return cls(of, rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format))

    def share(self, ranks: int) -> "Gradient":
        """Return this rank's share of the average gradient, as NumPy arrays, which pickle
        quickly.
        """
        of = replace(self.of, ids=_on_host(self.of.ids), weights=_on_host(self.of.weights))
        return Gradient(of, _on_host(self.rows / ranks))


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
        of = gradient.of
        kind = of.table, of.padding, of.lengths is None, of.mode, of.weights is None
        kinds[kind].append(gradient)
    ops: list[WriteOp] = []
    for alike in kinds.values():
        of = replace(
            alike[0].of,
            ids=_joined([gradient.of.ids for gradient in alike]),
            lengths=_joined([gradient.of.lengths for gradient in alike]),
            weights=_joined([gradient.of.weights for gradient in alike]),
        )
        rows = _joined([gradient.rows for gradient in alike])
        ops.append(of.op().backward(rows, lr=lrs[of.table]))
    return ops
