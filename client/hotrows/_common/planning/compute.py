"""This module converts a dense op, or the inputs of a model, to the form that a transport sends.

It checks only what the conversion needs. The server validates the rest.
"""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common import scalars
from hotrows._common.arrays import ArrayConverter, dense_values, reject_rounded_integers
from hotrows._common.dtypes import DENSE_DTYPES
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.ops import Features, Lookup, Pool, Stack
from hotrows._common.planning.plan import Plan, plan_read, with_op_context
from hotrows._common.results import ReadResult
from hotrows.v1 import hotrows_pb2 as pb

Input = NDArray[Any] | Plan | list[Plan] | None  # A list of plans stands for a `Stack`.

_STACKABLE = Lookup, Pool
_READ_OPS = *_STACKABLE, Features


def reads_in(inputs: Iterable[Input]) -> Iterator[Plan]:
    """Yield the read ops among the inputs, including those in a `Stack`."""
    for each in inputs:
        if isinstance(each, Plan):
            yield each
        elif isinstance(each, list):
            yield from each


def _encodable(value: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode.

    The server rejects the result as unknown.
    """
    return value if value.isascii() else value.encode(errors="replace").decode()


def _attribute(name: str, value: Any) -> pb.Attribute:
    def integer(item: Any) -> int:
        plain = int(item) if isinstance(item, bool) else item
        return scalars.integer(f"attribute {brief(name)}", plain, -(2**63), 2**63 - 1)

    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):  # The onnx package stores strings as bytes.
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return pb.Attribute(text=_encodable(value))
    if isinstance(value, numbers.Integral):
        return pb.Attribute(integer=integer(value))
    if isinstance(value, numbers.Real):
        return pb.Attribute(number=float(value))
    if isinstance(value, Sequence):
        return pb.Attribute(integers=pb.Attribute.Integers(values=map(integer, value)))
    raise InvalidRequest(
        f"attribute {brief(name)} must be a number, a string or a list of integers, "
        f"not {brief(value)}"
    )


def plan_operator(op: object, attributes: Mapping[str, Any]) -> pb.Operator:
    if not isinstance(op, str):
        raise InvalidRequest(f"the op must be an ONNX name, such as 'MatMul', not {brief(op)}")
    if not attributes:
        return pb.Operator(name=_encodable(op))
    given = {_encodable(k): _attribute(k, v) for k, v in attributes.items() if v is not None}
    return pb.Operator(name=_encodable(op), attributes=given)


def _plan_input_reads(
    label: object,
    ops: Sequence[Any],
    kinds: tuple[type, ...],
    reads: list[Plan],
    to_array: ArrayConverter,
) -> list[Plan]:
    """Plan the read ops of one input, and append them to `reads`, the request's list.

    `kinds` are the classes of op that the input may have.
    """
    first = len(reads)
    try:
        for op in ops:
            if not isinstance(op, kinds):
                raise InvalidRequest(
                    f"input {brief(label)}: Stack takes Lookup and Pool ops, "
                    f"not {type(op).__name__}"
                )
            if getattr(op, "out", None) is not None:
                raise InvalidRequest(
                    f"input {brief(label)} has out=, but its rows stay on the server"
                )
            reads.append(plan_read(op, to_array))
    except InvalidRequest as error:
        raise with_op_context(error, op, len(reads)) from None
    return reads[first:]


def _reject_mistakes(label: object, value: Any) -> None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, _STACKABLE):
        raise InvalidRequest(f"input {brief(label)} is a list of read ops; put it in Stack([...])")
    if isinstance(first, Features):
        raise InvalidRequest(f"input {brief(label)} is a list of Features ops; give one by itself")
    if isinstance(first, ReadResult):
        raise InvalidRequest(
            f"input {brief(label)} is the result of a read; pass its .rows, or the Lookup or Pool"
        )
    if hasattr(first, "lookup"):
        raise InvalidRequest(f"input {brief(label)} is a table; pass Lookup(table.name, ids)")


def _input(label: object, value: Any, reads: list[Plan], to_array: ArrayConverter) -> Input:
    if type(value) is np.ndarray and value.dtype in DENSE_DTYPES:
        return value
    if isinstance(value, _READ_OPS):
        return _plan_input_reads(label, [value], _READ_OPS, reads, to_array)[0]
    if isinstance(value, Stack):
        if not isinstance(value.ops, list | tuple):
            raise InvalidRequest(
                f"input {brief(label)}: Stack takes a list of Lookup and Pool ops, not "
                f"{type(value.ops).__name__}"
            )
        return _plan_input_reads(label, value.ops, _STACKABLE, reads, to_array)
    if value is None:
        return None
    if type(value) is not np.ndarray:
        _reject_mistakes(label, value)
    what = f"the values of input {brief(label)}"
    array: NDArray[Any] = dense_values(what, value, to_array)
    if type(value) is not np.ndarray or value.dtype.hasobject:
        reject_rounded_integers(what, value, array)
    return array


def plan_inputs(inputs: Iterable[Any], to_array: ArrayConverter) -> list[Input]:
    reads: list[Plan] = []
    return [_input(position, value, reads, to_array) for position, value in enumerate(inputs)]


def plan_named_inputs(inputs: object, to_array: ArrayConverter) -> dict[str, Input]:
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InvalidRequest(
            f"run takes a dict of the model's inputs by name, not {type(inputs).__name__}"
        )
    for name in inputs:
        if not isinstance(name, str):
            raise InvalidRequest(f"an input's name must be a string, not {brief(name)}")
    reads: list[Plan] = []
    return {
        _encodable(name): _input(name, value, reads, to_array) for name, value in inputs.items()
    }
