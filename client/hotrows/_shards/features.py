"""This module turns a `Features` op into one op for each table, and joins the results of those.

A shard that got a `Features` op would return a row for every sample and table, although it holds
only some of their ids. An op on one table is split so that each shard gets only its own bags.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOATS, INT64, largest
from hotrows._common.errors import Error, InvalidRequest, Reason
from hotrows._common.planning.plan import LOOKUP, POOL, Plan
from hotrows._common.results import ReadResult
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb


class TableOp(NamedTuple):
    """A `TableOp` is what one op of a request does to one table."""

    plan: Plan
    op: int  # The index of the op in the request.
    ids: slice  # The part of that op's flattened ids that belongs to this table.


def tables_of(plans: list[Plan]) -> tuple[list[str], list[int]]:
    """Return the table of each of a request's `TableOp`s, and the index of each one's op."""
    names: list[str] = []
    ops: list[int] = []
    for op, plan in enumerate(plans):
        names += plan.tables or (plan.table,)
        ops += [op] * (len(names) - len(ops))
    return names, ops


def _columns(plan: Plan, tables: tuple[str, ...], op: int) -> list[TableOp]:
    lengths, weights = plan.lengths, None if plan.weights is None else plan.weights.reshape(-1)
    if lengths is not None:
        counts = lengths.sum(1).tolist()
    else:
        counts = [plan.ids.shape[1]] * len(tables)
        lengths = None if weights is None else np.ones(plan.ids.shape, INT64)
    if lengths is None:
        plan = plan._replace(kind=LOOKUP if plan.kind == POOL else plan.kind, mode=None)
    else:  # The shards' parts of a bag are combined in float32.
        plan = plan._replace(dtype=pb.DTYPE_UNSPECIFIED)
    keys = plan.ids.encoded() if isinstance(plan.ids, Strings) else plan.ids.reshape(-1)
    spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0)))
    columns = []
    for at, (table, span) in enumerate(zip(tables, spans, strict=True)):
        column = plan._replace(
            table=table,
            tables=None,
            ids=Strings.of(keys[span]) if isinstance(keys, list) else keys[span],
            values=None if plan.values is None else _column_of(plan.values, at),
            lengths=None if lengths is None else lengths[at],
            weights=None if weights is None else weights[span],
        )
        columns.append(TableOp(column, op, span))
    return columns


def _column_of(gradients: NDArray[Any], at: int) -> NDArray[Any]:
    # A server accepts empty gradients of any shape.
    return np.ascontiguousarray(gradients[:, at]) if gradients.size else gradients


def by_table(plans: list[Plan]) -> list[TableOp]:
    """Return a request's ops with each `Features` op, whose shapes must be valid, taken apart."""
    ops: list[TableOp] = []
    for op, plan in enumerate(plans):
        ops += (
            _columns(plan, plan.tables, op) if plan.tables else [TableOp(plan, op, slice(0, None))]
        )
    return ops


def renumbered(error: Error, ops: Sequence[int]) -> Error:
    """Make an error about a `TableOp` name the request's op. `ops` has the op of each `TableOp`."""
    if error.op is None or ops[-1] == len(ops) - 1:
        return error
    problem = error._problem.removeprefix(f"op {error.op}, ")
    if problem != error._problem and ops[-1]:
        problem = f"op {ops[error.op]}, {problem}"
    return error._with(problem, op=ops[error.op])


def _narrowed(rows: NDArray[Any], plans: list[Plan], op: int) -> NDArray[Any]:
    """Convert pooled rows to the op's dtype, or raise the error that a server would."""
    dtype, tables = FLOATS[plans[op].dtype], plans[op].tables or ()
    if rows.dtype == dtype or (fits := abs(rows) <= largest(dtype)).all():
        return rows.astype(dtype, copy=False)
    sample, at, column = map(int, np.unravel_index(fits.argmin(), rows.shape))
    position = at * len(rows) + sample
    raise InvalidRequest(
        f"{f'op {op}, ' if len(plans) > 1 else ''}table '{tables[at]}': the bag at position "
        f"{position} has a value, in column {column}, that is out of range for {dtype}, which ends "
        f"at {largest(dtype):g}",
        advice="read it as float32",
        reason=Reason.VALUE_OUT_OF_RANGE,
        table=tables[at],
        op=op,
        position=position,
    )


def join(plans: list[Plan], results: list[ReadResult]) -> list[ReadResult]:
    """Return the result of each op, given the results of `by_table(plans)`."""
    joined, remaining = [], iter(results)
    for op, plan in enumerate(plans):
        if plan.tables is None:
            joined.append(next(remaining))
            continue
        columns = list(itertools.islice(remaining, len(plan.tables)))
        rows = _narrowed(np.stack([each.rows for each in columns], 1), plans, op)
        found = None
        if any(each._found is not None for each in columns):
            found = np.concatenate([each.found for each in columns])
        joined.append(ReadResult(rows, found, columns[0].version, plan.ids.shape))
    return joined
