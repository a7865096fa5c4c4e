"""This module binds a caller's arrays and read ops to a model's inputs, and validates them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, FLOAT_DTYPES, FLOATS, largest
from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows_server._models.graph import Port
from hotrows_server._models.read_buffers import ReadShapes, stacked_shape
from hotrows_server._native import Reads
from hotrows_server.dense._array import Array
from hotrows_server.dense._errors import error_context
from hotrows_server.dense._layout import Shape
from hotrows_server.dense._operands import inexact_integers, overflowing_values

_MAX_NAMED = 20  # An error message lists at most this many inputs.


class Binding(NamedTuple):
    """A `Binding` pairs an input of a model with the data that a run gives for it."""

    port: Port
    source: Any  # An array, the index of a read op, or the range of read ops in a Stack.
    shape: Shape  # The shape that the model sees, after a batch of one is broadcast.


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(map(brief, names[:_MAX_NAMED])) + more if names else "none"


def _shape_text(shape: Sequence[int | str | None]) -> str:
    axes = ("?" if axis is None else brief(axis).strip("'") for axis in shape)
    return f"[{', '.join(axes)}]"


def describe(bindings: Sequence[Binding]) -> str:
    """List the inputs with their shapes, for an error message."""
    shown = (
        f"{brief(binding.port.name)} of {_shape_text(binding.shape)}"
        for binding in bindings[:_MAX_NAMED]
    )
    return ", ".join(shown) or "no inputs"


def _check_names(ports: Sequence[Port], given: Mapping[str, Any]) -> None:
    names = [port.name for port in ports]
    known = set(names)
    if unknown := [name for name in given if name not in known]:
        raise InvalidRequest(f"it has no input {_names(unknown)}; its inputs are {_names(names)}")
    if missing := [name for name in names if given.get(name) is None]:
        raise InvalidRequest(f"input {_names(missing)} is missing; its inputs are {_names(names)}")


def _binding(port: Port, source: Any, shapes: ReadShapes) -> Binding:
    if isinstance(source, range):
        shape: Shape = stacked_shape(shapes, source)
        dtype = FLOATS[shapes[source[0]][1]]
    elif isinstance(source, int):
        shape, dtype = tuple(shapes[source][0]), FLOATS[shapes[source][1]]
        if len(shape) == 1 and port.shape is not None and len(port.shape) == 2:
            shape = (1, *shape)  # The row of a single id becomes a batch of one.
    else:
        shape, dtype = source.shape, source.dtype
    suits = port.dtype in FLOAT_DTYPES or dtype not in FLOAT_DTYPES
    # An empty list defaults to a float dtype, so an empty array suits any input.
    if not suits and (0 not in shape or isinstance(source, int | range)):
        raise InvalidRequest(f"it takes {port.dtype}, not {dtype}")
    return Binding(port, source, shape)


def _with_batch(binding: Binding, batch: int) -> Binding:
    shape = binding.shape
    return binding._replace(shape=(batch, *shape[1:])) if shape[:1] == (1,) else binding


def _first_axis(binding: Binding) -> int | str | None:
    """Return the declared first axis, which the inputs of one batch share, or None."""
    declared = binding.port.shape
    if not declared or len(declared) != len(binding.shape) or declared[0] in (1, "?"):
        return None
    return declared[0]


def _broadcast(bindings: list[Binding]) -> list[Binding]:
    batches: dict[int | str | None, Binding] = {}  # The first input that gives each axis a batch.
    axes = [_first_axis(binding) for binding in bindings]
    for binding, axis in zip(bindings, axes, strict=True):
        if axis is None or binding.shape[0] == 1:
            continue
        first = batches.setdefault(axis, binding)
        if isinstance(axis, str) and first.shape[0] != binding.shape[0]:
            raise InvalidRequest(
                f"input {brief(binding.port.name)} has a batch of {binding.shape[0]:,}, but input "
                f"{brief(first.port.name)} of {first.shape[0]:,}; each must have as many, or one"
            )
    return [
        _with_batch(binding, batches[axis].shape[0]) if axis in batches else binding
        for binding, axis in zip(bindings, axes, strict=True)
    ]


def _check_shape(binding: Binding) -> None:
    if (declared := binding.port.shape) is None:
        return
    pairs = list(zip(declared, binding.shape, strict=False))
    wrong = [at for at, (wanted, n) in enumerate(pairs) if isinstance(wanted, int) and wanted != n]
    if len(declared) != len(binding.shape) or wrong:
        fixed = wrong == [0] and len(declared) == len(binding.shape)
        raise InvalidRequest(
            f"input {brief(binding.port.name)} has shape {_shape_text(binding.shape)}, but must "
            f"have {_shape_text(declared)}"
            + ("; export it with a dynamic batch size to allow others" if fixed else "")
        )


def bind(
    ports: Sequence[Port], given: Mapping[str, Any], shapes: ReadShapes
) -> list[list[Binding]]:
    """Return the candidate bindings of a model's inputs, in the order to try them.

    Inputs that declare the same first axis share a batch, and a batch of one is broadcast to it.
    Differently named axes may be independent, as for users times items. They are treated as one
    batch only in the second candidate, for a model that cannot run with the first.
    """
    _check_names(ports, given)
    bindings = []
    for port in ports:
        with error_context(f"input {brief(port.name)}", ": "):
            bindings.append(_binding(port, given[port.name], shapes))
    bindings = _broadcast(bindings)
    for binding in bindings:
        _check_shape(binding)

    def dynamic(binding: Binding) -> bool:
        declared = binding.port.shape
        return bool(binding.shape) and (declared is None or not isinstance(declared[0], int))

    batches = {binding.shape[0] for binding in bindings if dynamic(binding)}
    if len(batches) != 2 or 1 not in batches:
        return [bindings]
    (batch,) = batches - {1}
    return [bindings, [_with_batch(each, batch) if dynamic(each) else each for each in bindings]]


def check_fits(name: str, values: Any, dtype: np.dtype[Any]) -> None:
    """Reject integers that an input's dtype would change, and floats that would overflow it."""
    if values.dtype.kind == "i":
        beyond = inexact_integers(values, dtype)
    elif values.dtype.kind != "b" and dtype in FLOAT_DTYPES - {FLOAT32, values.dtype}:
        beyond = overflowing_values(values, dtype)
        if dtype != np.float16:  # A float32 mask's lowest value may round to minus infinity.
            beyond = beyond[beyond != -largest(FLOAT32)]
    else:
        return
    if beyond.size:
        raise InvalidRequest(
            f"input {brief(name)} takes {dtype}, which cannot hold {beyond[0]}",
            reason=Reason.VALUE_OUT_OF_RANGE,
            position=int((values == beyond[0]).argmax()),
        )


def check_rows_fit(binding: Binding, rows: Array, reads: Reads) -> None:
    """Reject rows from read ops that overflow an input's dtype, naming the op and the row."""
    if rows.dtype == binding.port.dtype:
        return
    try:
        check_fits(binding.port.name, rows.numpy(), binding.port.dtype)
    except InvalidRequest as error:
        assert error.position is not None
        ops = binding.source if isinstance(binding.source, range) else [binding.source]
        position, stacked = divmod(error.position // rows.shape[-1], len(ops))
        op = ops[stacked]
        raise error._with(table=reads.table_name(op, position), op=op, position=position) from None
