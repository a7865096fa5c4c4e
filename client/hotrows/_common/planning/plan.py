"""This module converts read and write ops to plans, and checks a read's `out=` array.

A plan has only arrays and numbers, so transports do not depend on the op classes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotrows._common import scalars
from hotrows._common.arrays import (
    Array,
    ArrayConverter,
    as_bags,
    flatten,
    integers,
    to_floats,
    to_host,
    to_keys,
)
from hotrows._common.dtypes import FLOAT32, FLOAT_CODES, FLOATS, float_code
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.missing_values import KEYS, NUMBERS, ROWS, complete
from hotrows._common.ops import (
    Backward,
    Delete,
    Features,
    Lookup,
    Pool,
    Put,
    ReadOp,
    Update,
    WriteOp,
)
from hotrows._common.strings import key_bytes
from hotrows.v1 import hotrows_pb2 as pb

LOOKUP, POOL, PUT, UPDATE, DELETE = range(5)

_MODES = {"sum": pb.MODE_SUM, "mean": pb.MODE_MEAN, "max": pb.MODE_MAX}
_MISSING: dict[str, int] = {
    "init": pb.MISSING_INIT,
    "error": pb.MISSING_ERROR,
    "skip": pb.MISSING_SKIP,
}


class Plan(NamedTuple):
    """A `Plan` is one op, with its arrays converted and its options as the proto's codes.

    The native bindings read the fields by position, so their order must not change.
    """

    kind: int
    table: str
    ids: Array  # String keys are a `Strings` instead.
    values: Array | None = None
    lengths: Array | None = None
    offsets: Array | None = None
    weights: Array | None = None
    mode: int | None = None  # None if the ids do not form bags.
    missing: int = pb.MISSING_INIT
    dtype: int = pb.DTYPE_UNSPECIFIED
    padding_id: int | bytes | None = None
    lr: float | None = None
    out: Array | None = None
    # The stamp that a shard's table must have, or one for each of `tables`. Only requests to shards
    # set it.
    stamp: int | tuple[int, ...] = 0
    # These are the tables of a `Features` op, which is a pool or an update. `table` is the first.
    tables: tuple[str, ...] | None = None


# This makes a plan from a tuple of all its fields. Plan's constructor and `_replace` are written in
# Python, and would add to a small call's latency.
new_plan: Callable[[tuple[Any, ...]], Plan] = functools.partial(tuple.__new__, Plan)


def row_axes(plan: Plan) -> tuple[int, ...]:
    """Return the shape of a valid op's rows, without the last axis (the table's dim)."""
    if plan.mode is None:
        return plan.ids.shape  # type: ignore[no-any-return]
    if plan.tables is not None:
        return *(plan.ids if plan.lengths is None else plan.lengths).shape[-1:], len(plan.tables)
    if plan.lengths is not None:
        return (plan.lengths.size,)
    return (plan.ids.shape[0] if plan.offsets is None else plan.offsets.size - 1,)


def with_op_context(error: InvalidRequest, op: object, index: int) -> InvalidRequest:
    """Return a copy of an error that names the op's table and the op's index in the request."""
    table = getattr(op.forward if isinstance(op, Backward) else op, "table", None)
    return error._with(table=table if isinstance(table, str) else None, op=index)


def checked_out(out: Any, ids: Any, dtype: int) -> Array:
    """Check everything about `out` that does not depend on the table.

    The array is never converted, because the rows would then be written to a copy.
    """
    on_gpu = hasattr(ids, "__cuda_array_interface__")
    if not isinstance(out, type(ids) if on_gpu else np.ndarray):
        wanted = "a CuPy array, since the ids are on the GPU" if on_gpu else "a NumPy array"
        given = f"{type(out).__module__.partition('.')[0]}.{type(out).__name__}"
        raise InvalidRequest(f"out must be {wanted}, not {given.removeprefix('builtins.')}")
    if on_gpu and out.size and out.device != ids.device:
        raise InvalidRequest("out is on another GPU than the ids")
    if out.dtype != (rows := FLOATS.get(dtype, FLOAT32)):
        raise InvalidRequest(f"out has dtype {out.dtype}, but the rows are read as {rows}")
    if not out.flags.c_contiguous:
        raise InvalidRequest("out must be contiguous, in row-major order")
    if not on_gpu and not (out.flags.writeable and out.flags.aligned):
        raise InvalidRequest("out must be writable, and aligned to its dtype")
    if type(out) is not np.ndarray and not on_gpu and np.ma.is_masked(out):
        raise InvalidRequest("out has a mask, which would hide some of the rows that are read")
    return out if on_gpu else np.asarray(out)


def check_out_shape(out: Array, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise InvalidRequest(f"out has shape {out.shape}, but the rows have shape {shape}")


def _padding(padding_id: Any) -> int | bytes:
    if isinstance(padding_id, str):
        return key_bytes("padding_id", padding_id)
    number = scalars.integer("padding_id", padding_id, -(2**63), 2**64 - 1)
    return number - 2**64 if number >= 2**63 else number  # Ids compare by bit pattern.


def plan_lookup(
    table: str, ids: Any, missing: Any, padding: Any, dtype: Any, out: Any, to_array: ArrayConverter
) -> Plan:
    try:
        ids = to_keys(ids, to_array)
        try:
            missing, dtype = _MISSING[missing], FLOAT_CODES[dtype]
        except (KeyError, TypeError):
            missing, dtype = scalars.choice("missing", missing, _MISSING), float_code(dtype)
        if padding is not None:
            padding = _padding(padding)
        if out is not None:
            out = checked_out(out, ids, dtype)
    except InvalidRequest as error:
        raise error._with(table=table, op=0) from None
    # fmt: off
    return new_plan((LOOKUP, table, ids, None, None, None, None, None, missing, dtype, padding,
                     None, out, 0, None))
    # fmt: on


def _plan_pool(op: Pool, to_array: ArrayConverter) -> Plan:
    ids: Any = op.ids
    lengths: Any = op.lengths
    weights: Any = op.weights
    has_bounds = lengths is not None or op.offsets is not None
    if not has_bounds and (bags := as_bags("ids", ids, KEYS)) is not None:
        ids, lengths = flatten(bags)
        if not isinstance(weights, list | tuple | None):
            weights = complete("weights", weights, NUMBERS)
        bags = weights if getattr(weights, "ndim", 0) == 2 else as_bags("weights", weights, NUMBERS)
        if bags is not None:
            weights, weight_lengths = flatten(bags)
            if weight_lengths != lengths:
                raise InvalidRequest("weights must have the same bags as ids, one for each id")
    ids = to_keys(ids, to_array)
    return new_plan(
        (
            POOL,
            scalars.table_name(op.table),
            ids,
            None,
            None if lengths is None else integers("lengths", lengths, to_array),
            # No kernel checks offsets, so they go to the host to be validated.
            None if op.offsets is None else integers("offsets", op.offsets, to_host),
            None if weights is None else to_floats("weights", weights, to_array, NUMBERS),
            scalars.choice("mode", op.mode, _MODES),
            scalars.choice("missing", op.missing, _MISSING),
            pb.DTYPE_UNSPECIFIED,
            None if op.padding_id is None else _padding(op.padding_id),
            None,
            None if op.out is None else checked_out(op.out, ids, pb.DTYPE_FLOAT32),
            0,
            None,
        )
    )


def _table_names(tables: Any) -> tuple[str, ...]:
    try:
        # The join checks every name without a loop in Python.
        if type(tables) in (list, tuple) and tables and "".join(tables).isascii():
            return tuple(tables)
    except TypeError:
        pass
    if isinstance(tables, str | bytes) or not isinstance(tables, Sequence | np.ndarray):
        raise InvalidRequest(f"Features takes a list of table names, not {brief(tables)}")
    if not len(tables):
        raise InvalidRequest("Features needs at least one table")
    return tuple(map(scalars.table_name, tables))


def _plan_features(op: Features, to_array: ArrayConverter) -> Plan:
    tables = _table_names(op.tables)
    return new_plan(
        (
            POOL,
            tables[0],
            to_keys(op.ids, to_array),
            None,
            None if op.lengths is None else integers("lengths", op.lengths, to_array),
            None,
            None if op.weights is None else to_floats("weights", op.weights, to_array, NUMBERS),
            scalars.choice("mode", op.mode, _MODES),
            scalars.choice("missing", op.missing, _MISSING),
            float_code(op.dtype),
            None if op.padding_id is None else _padding(op.padding_id),
            None,
            None,
            0,
            tables,
        )
    )


def plan_read(op: object, to_array: ArrayConverter) -> Plan:
    if isinstance(op, Lookup):
        table = op.table
        if type(table) is not str or not table.isascii():  # This saves a call for each op.
            table = scalars.table_name(table)
        return plan_lookup(table, op.ids, op.missing, op.padding_id, op.dtype, op.out, to_array)
    if isinstance(op, Pool):
        return _plan_pool(op, to_array)
    if isinstance(op, Features):
        return _plan_features(op, to_array)
    raise InvalidRequest(f"read takes Lookup, Pool and Features ops, not {type(op).__name__}")


# These are the fields of a plan from `lengths` to `padding_id`, for a write that has no read op.
_NO_OPTIONS = None, None, None, None, pb.MISSING_INIT, pb.DTYPE_UNSPECIFIED, None


def _plan_write(op: object, to_array: ArrayConverter) -> Plan:
    options: tuple[Any, ...]
    if isinstance(op, Backward):
        read = plan_read(op.forward, to_array)
        table, ids, tables = read.table, read.ids, read.tables
        options = *read[4:9], pb.DTYPE_UNSPECIFIED, read.padding_id
    elif isinstance(op, (Update, Put, Delete)):
        table, ids = scalars.table_name(op.table), to_keys(op.ids, to_array)
        options, tables = _NO_OPTIONS, None
    else:
        raise InvalidRequest(
            "write takes Put, Update and Delete ops, and a read op's backward(), "
            f"not {type(op).__name__}"
        )
    if isinstance(op, Delete):
        return Plan(DELETE, table, ids)
    if isinstance(op, Put):
        kind, values, lr = PUT, to_floats("rows", op.rows, to_array, ROWS, narrow=True), None
    else:
        kind, values = UPDATE, to_floats("gradients", op.grads, to_array, ROWS)
        lr = None if op.lr is None else scalars.number("lr", op.lr)
    if values.ndim == 1 and ids.ndim == 0:  # A single id is sent as a list of one id.
        values = values[None]
    return new_plan((kind, table, ids, values, *options, lr, None, 0, tables))


def _plan_each(
    plan: Callable[[object, ArrayConverter], Plan], ops: Iterable[object], to_array: ArrayConverter
) -> list[Plan]:
    if type(ops) is not list and not isinstance(ops, Iterable):
        raise InvalidRequest(f"ops must be in a list, as in [{type(ops).__name__}(...)]")
    plans: list[Plan] = []
    for op in ops:
        try:
            plans.append(plan(op, to_array))
        except InvalidRequest as error:
            raise with_op_context(error, op, len(plans)) from None
    return plans


def plan_reads(ops: Iterable[ReadOp], to_array: ArrayConverter) -> list[Plan]:
    return _plan_each(plan_read, ops, to_array)


def plan_writes(ops: Iterable[WriteOp], to_array: ArrayConverter) -> list[Plan]:
    return _plan_each(_plan_write, ops, to_array)
