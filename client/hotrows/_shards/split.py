"""This module splits an op into a part for each shard, and joins the results of the parts."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, FLOATS, INT64
from hotrows._common.planning.plan import LOOKUP, Plan, new_plan, row_axes
from hotrows._common.results import ReadResult
from hotrows._common.shard_rules import hashes, owners_of
from hotrows._common.strings import Strings
from hotrows._shards.layouts import Layout
from hotrows.v1 import hotrows_pb2 as pb

Positions = NDArray[np.intp]
# These are the index and the result of each shard that was asked.
Answers = Iterable[tuple[int, ReadResult]]


@functools.lru_cache(maxsize=256)
def _row_type(size: int) -> np.dtype[Any]:
    """Return a dtype that is one row wide, which NumPy copies several times as fast as a row."""
    return np.dtype((np.void, size))


class KeysByShard:
    """`KeysByShard` groups keys by the shard that owns them, and keeps each group in order."""

    __slots__ = ("_keys", "_order", "_texts", "spans")

    def __init__(self, keys: NDArray[Any] | Strings, shards: int, dense: bool) -> None:
        self._texts = keys.encoded() if isinstance(keys, Strings) else None
        flat = keys.reshape(-1) if self._texts is None else hashes(self._texts)  # type: ignore[union-attr]
        owners = owners_of(flat, shards, dense=dense)
        self._order = owners.argsort(kind="stable")
        self._keys = flat.take(self._order)
        ends = np.bincount(owners, minlength=shards).cumsum().tolist()
        self.spans = list(itertools.starmap(slice, zip([0, *ends], ends, strict=False)))

    def positions(self, shard: int) -> Positions:
        """Return the positions of a shard's keys in the original array."""
        return self._order[self.spans[shard]]

    def keys(self, shard: int) -> NDArray[Any] | Strings:
        if (texts := self._texts) is None:
            return self._keys[self.spans[shard]]
        return Strings.of([texts[at] for at in self.positions(shard).tolist()])

    def differ_from(self, key: int | bytes) -> NDArray[np.bool_]:
        """Return whether each key, in the original order, differs from `key`."""
        if self._texts is not None:
            return np.array([text != key for text in self._texts], np.bool_)
        differ = np.empty(len(self._keys), np.bool_)
        differ[self._order] = self._keys.view(INT64) != key
        return differ


class Split:
    """A `Split` divides a valid op that has no bags among the shards."""

    def __init__(self, plan: Plan, layout: Layout, shards: int) -> None:
        self.plan, self._dim, self._stamp = plan, layout.settings.dim, layout.stamp
        self.by_shard = KeysByShard(plan.ids, shards, layout.settings.num_rows is not None)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*row_axes(self.plan), self._dim)

    def part(self, shard: int) -> Plan:
        plan, keys = self.plan, self.by_shard.keys(shard)
        if plan.kind == LOOKUP:
            options = plan.missing, plan.dtype, plan.padding_id, None, None, self._stamp, None
            return new_plan((LOOKUP, plan.table, keys, None, None, None, None, None, *options))
        values = plan.values
        if values is not None:
            values = values.reshape(-1, self._dim).take(self.by_shard.positions(shard), 0)
        return plan._replace(ids=keys, values=values, stamp=self._stamp)

    def found(self, answers: Answers) -> NDArray[np.bool_] | None:
        found = None
        for shard, result in answers:
            if result._found is not None:
                if found is None:
                    found = np.ones(math.prod(self.plan.ids.shape), np.bool_)
                found[self.by_shard.positions(shard)] = result._found
        return found

    def rows(self, answers: Answers, found: NDArray[np.bool_] | None) -> NDArray[Any]:
        if (rows := self.plan.out) is None:
            rows = np.empty(self.shape, FLOATS.get(self.plan.dtype, FLOAT32))
        row = _row_type(self._dim * rows.itemsize)
        items = rows.reshape(-1).view(row)
        for shard, result in answers:
            items[self.by_shard.positions(shard)] = result.rows.reshape(-1).view(row)
        return rows


class SplitBags(Split):
    """A `SplitBags` divides a valid op that has bags among the shards.

    Each shard gets the bags that contain its ids. For a mean, the shards sum and the client
    divides.
    """

    def __init__(self, plan: Plan, layout: Layout, shards: int) -> None:
        super().__init__(plan, layout, shards)
        if plan.lengths is not None:
            lengths = plan.lengths.view(INT64)
        elif plan.offsets is not None:
            lengths = np.diff(plan.offsets.view(INT64))
        else:
            lengths = np.full(plan.ids.shape[0], plan.ids.shape[1], INT64)
        self._lengths, self._bag_of = lengths, np.arange(len(lengths)).repeat(lengths)
        self._bags: dict[int, Positions] = {}  # The bags that each shard was sent.
        self._weights = None if plan.weights is None else plan.weights.reshape(-1)

    def _counted(self, found: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        """Return which ids take part in their bags, or None if all do."""
        plan = self.plan
        counted = found if plan.missing == pb.MISSING_SKIP else None
        if plan.padding_id is None:
            return counted
        real = self.by_shard.differ_from(plan.padding_id)
        return real if counted is None else real & counted

    def _sizes(self, found: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        """Return the divisor of each bag's mean."""
        sizes = self._lengths
        if (counted := self._counted(found)) is not None:
            sizes = np.bincount(self._bag_of[counted], minlength=len(sizes))
        return np.maximum(sizes, 1).astype(FLOAT32)  # type: ignore[no-any-return]

    def weigh_for_mean(self, found: NDArray[np.bool_] | None) -> None:
        """Express the backward pass of a mean as weights, because no shard sees a whole bag."""
        self._weights = (1 / self._sizes(found))[self._bag_of]

    def part(self, shard: int) -> Plan:
        plan, at = self.plan, self.by_shard.positions(shard)
        lengths = np.bincount(self._bag_of.take(at))
        bags = self._bags[shard] = lengths.nonzero()[0]
        return plan._replace(
            ids=self.by_shard.keys(shard),
            values=None
            if plan.values is None
            else plan.values.reshape(-1, self._dim).take(bags, 0),
            lengths=lengths.take(bags),
            offsets=None,
            weights=None if self._weights is None else self._weights.take(at),
            mode=pb.MODE_MAX if plan.mode == pb.MODE_MAX else pb.MODE_SUM,
            out=None,
            stamp=self._stamp,
        )

    def rows(self, answers: Answers, found: NDArray[np.bool_] | None) -> NDArray[Any]:
        plan = self.plan
        rows: NDArray[Any] = np.empty(self.shape, FLOAT32) if plan.out is None else plan.out
        if plan.mode == pb.MODE_MAX:
            return self._maxima(rows, answers, self._counted(found))
        rows.fill(0)
        with np.errstate(over="ignore", invalid="ignore"):  # A server ignores these too.
            for shard, result in answers:
                if len(result.rows) == len(rows):
                    rows += result.rows
                else:
                    rows[self._bags[shard]] += result.rows
        if plan.mode == pb.MODE_MEAN:
            rows /= self._sizes(found)[:, None]
        return rows

    def _maxima(
        self, rows: NDArray[Any], answers: Answers, counted: NDArray[np.bool_] | None
    ) -> NDArray[Any]:
        rows.fill(-np.inf)
        empty = np.ones(len(rows), np.bool_)
        for shard, result in answers:
            bags, partial = self._bags[shard], result.rows
            # Ignore the zeros that a shard returns for a bag whose ids it skipped.
            if counted is not None:
                at = self.by_shard.positions(shard)
                real = np.isin(bags, self._bag_of[at[counted[at]]])
                bags, partial = bags[real], partial[real]
            rows[bags], empty[bags] = np.maximum(rows[bags], partial), False
        rows[empty] = 0
        return rows


def split(plan: Plan, layout: Layout, shards: int) -> Split:
    return (Split if plan.mode is None else SplitBags)(plan, layout, shards)
