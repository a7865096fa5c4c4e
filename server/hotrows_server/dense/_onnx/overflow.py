"""This module detects results that overflow a 16-bit float.

A result that would be infinite or NaN in float32 too is not an overflow, and is allowed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, FLOAT_DTYPES, largest
from hotrows._common.errors import Reason
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends.kernel_args import ReduceOp
from hotrows_server.dense._errors import error_context, raise_if_any
from hotrows_server.dense._onnx.registry import Op
from hotrows_server.dense._operands import as_dtype, is_float
from hotrows_server.dense._reductions import reduce

_CASTS = frozenset({"Cast", "CastLike"})
# The results of these ops are bounded, or are no larger than their inputs.
_NEVER_OVERFLOW = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "If"}
    | {"Pad", "Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Where", "Trilu"}
    | {"Neg", "Abs", "Sign", "Floor", "Ceil", "Sqrt", "Log", "Sin", "Cos", "Erf", "Clip", "Max"}
    | {"Min", "Mean", "Relu", "Gelu", "Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Tanh"}
    | {"Softplus", "Mish", "Softmax", "Dropout", "ReduceMean", "ReduceMax", "ReduceMin", "Range"}
    | {"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "LpNormalization"}
    | {"ConstantOfShape"}
)
# Attention masks use the lowest value of their dtype to mean minus infinity. These ops may turn
# that value into a real minus infinity, which is not an error.
_APPLY_MASKS = _CASTS | {"Add", "Sub", "Sum", "LogSoftmax"}


def may_overflow(op_name: str, dtype: np.dtype[Any]) -> bool:
    """Return whether an op's result in this dtype can be infinite where float32 is finite."""
    if dtype == np.float16:
        return op_name not in _NEVER_OVERFLOW
    # bfloat16 has the exponents of float32, but rounds the largest float32 values to infinity.
    return dtype in FLOAT_DTYPES and dtype != FLOAT32 and op_name in _CASTS


def _is_finite(x: Array) -> Array:
    return abs(x) < math.inf


def raise_on_overflow(result: Array, wide: Array, masks: Sequence[Array] = ()) -> None:
    """Raise if `result` is not finite where `wide`, the same result in more bits, is finite."""
    overflowed = _is_finite(as_dtype(wide, FLOAT32)) & ~_is_finite(result)
    for mask in masks:
        overflowed &= (mask != -largest(mask.dtype)) | (result != -math.inf)
    error = InvalidRequest(
        f"a value overflows {result.dtype}, whose largest is {largest(result.dtype):,.5g}",
        advice="scale the values down, or use a dtype with a wider range",
        reason=Reason.VALUE_OUT_OF_RANGE,
    )
    raise_if_any(overflowed, error)


def run_checked(op: Op, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
    """Run an op, and reject a 16-bit overflow. This waits for any result that could overflow."""
    outputs = op.run(inputs, attributes)
    if not any(
        may_overflow(op.name, each.dtype)
        and not math.isfinite(reduce(ReduceOp.sum, each, None, dtype=FLOAT32))
        for each in outputs
    ):
        return outputs
    if op.name in _CASTS:
        inputs = wide_outputs = inputs[:1]
    else:
        wide = [as_dtype(each, FLOAT32) if _is_float_array(each) else each for each in inputs]
        wide_outputs = op.run(wide, attributes)
    masks = list(filter(_is_float_array, inputs)) if op.name in _APPLY_MASKS else []
    with error_context(op.name, ": "):
        for result, wide_result in zip(outputs, wide_outputs, strict=True):
            if may_overflow(op.name, result.dtype):
                raise_on_overflow(result, wide_result, masks)
    return outputs


def _is_float_array(value: Any) -> bool:
    return isinstance(value, Array) and is_float(value)
