"""This module defines the ops that only graph rewrites produce, and infers each op's dtypes."""

from typing import Any, Literal

import numpy as np

from hotrows._common.dtypes import BOOL, FLOAT32, INT64, dense_dtype
from hotrows_server._models.graph import Graph, Node
from hotrows_server.dense._array import Array
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._onnx import OPS, Op
from hotrows_server.dense._onnx.arithmetic import ONNX_DTYPES, cast_dtype
from hotrows_server.dense._onnx.generators import fill_value, shape_of, size_of
from hotrows_server.dense._onnx.registry import OFF, Flag, HostArray, HostInts, as_item

# These ops read only their input's shape, and none of its values.
SHAPE_OPS: dict[str, Any] = {"Shape": shape_of, "Size": size_of}
CAST_CODES = {dense_dtype(name): code for code, name in ONNX_DTYPES.items()}
COMPARISONS = frozenset(
    {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
)
_INT64_OPS = frozenset({"Shape", "Size", "NonZero", "ArgMax", "ArgMin"})


def _linear(name: str, activation: Literal["relu", "gelu"] | None) -> Op:
    def run(
        a: Array, b: Array, bias: Array | None = None, *, transB: Flag = OFF, tf32: Flag = OFF
    ) -> Array:
        return matmul(a, b.T if transB else b, bias=bias, activation=activation, tf32=bool(tf32))

    return Op(name, run)


def _squeeze_if(x: Array, axes: HostInts, condition: HostArray) -> Array:
    return OPS["Squeeze"].run([x, axes], {})[0] if as_item("the condition", condition) else x


LINEAR = _linear("MatMul+Add", None)
LINEAR_RELU = _linear("MatMul+Add+Relu", "relu")
LINEAR_GELU = _linear("MatMul+Add+Gelu", "gelu")
LINEAR_NAMES = LINEAR.name, LINEAR_RELU.name, LINEAR_GELU.name
SQUEEZE_IF = Op("If", _squeeze_if)


def cast_node(source: int, result: int, dtype: np.dtype[Any], label: str) -> Node:
    return Node(OPS["Cast"], [source], [result], {"to": CAST_CODES[dtype]}, label)


def output_dtypes(graph: Graph, node: Node, count: int) -> list[np.dtype[Any]]:
    """Infer the dtypes of a node's first `count` outputs. The node must have passed `Op.check`."""
    op, attributes = node.op, node.attributes
    inputs = [None if each is None else graph.dtypes[each] for each in node.inputs]
    dtypes: list[Any] = [inputs[0]] * count
    if op.name in COMPARISONS:
        dtypes[0] = BOOL
    elif op.name in _INT64_OPS or (op.name == "ReduceSum" and inputs[0] == BOOL):
        dtypes[0] = INT64
    elif op.name in ("Where", "CastLike"):
        dtypes[0] = inputs[1]
    elif op.name == "ConstantOfShape":
        dtypes[0] = fill_value(**attributes).dtype
    elif op.name == "Cast":
        dtypes[0] = cast_dtype("Cast: to", attributes["to"])
    elif op.name in ("Dropout", "LayerNormalization"):
        dtypes[1:] = [BOOL if op.name == "Dropout" else FLOAT32] * (count - 1)
    elif op.name == "BatchNormalization":
        dtypes[1:] = inputs[3:]
    elif op.name == "Attention":
        dtypes[1:3] = inputs[1:3]
    return dtypes[:count]
