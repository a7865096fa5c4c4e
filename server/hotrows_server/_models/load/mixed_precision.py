"""This module converts a graph to mixed precision: 16 bits, except where float32 is needed.

Matmuls and convolutions run in 16 bits ("narrow"). So do the nodes after them, until a node meets a
float32 value: an input, a sum, a power, or an extreme constant such as a mask's -1e9 or a norm's
1e-12. Values gathered from constants, such as the rows of an embedding table, are narrow only if a
matmul would round them anyway.
"""

from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, FLOAT_DTYPES, largest
from hotrows._common.errors import Reason
from hotrows_server._models.graph import Graph, Node
from hotrows_server._models.graph_ops import LINEAR_NAMES, SHAPE_OPS, cast_node, output_dtypes
from hotrows_server._models.host_eval import without_repeats

_MATMUL_OPS = frozenset({"MatMul", "Gemm", "Conv", "Einsum", *LINEAR_NAMES})
# These ops may exceed the range of 16 bits, or are the steps of a normalisation.
_FLOAT32_OPS = frozenset(
    {"Exp", "Log", "Pow", "Reciprocal", "CumSum", "LogSoftmax"}
    | {f"Reduce{kind}" for kind in ("Sum", "Mean", "L1", "L2", "SumSquare", "Prod")}
)
# These ops compute in float32 internally, so their parameters stay in float32 whatever the dtype of
# their first input.
_NORM_OPS = frozenset({"BatchNormalization", "LayerNormalization", "RMSNormalization"})
_MOVEMENT_OPS = frozenset(
    {"Concat", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Split", "Pad"}
)
# These ops keep a small error in their inputs small, unlike a comparison or a cast to integers.
_STABLE_OPS = (
    _MOVEMENT_OPS
    | _NORM_OPS
    | {"Gather", "Slice", "Expand", "Tile", "Where", "Add", "Sub", "Mul", "Div", "Sum", "Mean"}
    | {"Pow", "Sqrt", "ReduceSum", "ReduceMean", "ReduceMax", "Softmax", "Attention"}
    | {"Relu", "Gelu", "Sigmoid", "Tanh"}
)
_PERIODIC_OPS = frozenset({"Sin", "Cos"})
_LARGE_TABLE = 1 << 16  # Rounding a table with fewer values would save too little memory.
# A constant whose largest magnitude is outside this range is assumed to be an epsilon or a mask.
_SAFE_RANGE = 2.0**-13, 2.0**10


class _Autocast:
    """An `_Autocast` chooses a float dtype for each node of a graph, and inserts the casts."""

    def __init__(self, graph: Graph, narrow_dtype: np.dtype[Any]) -> None:
        self._graph, self._narrow = graph, narrow_dtype
        self._consumers = graph.consumers()
        self._nodes: list[Node] = []
        self._casts: dict[tuple[int, np.dtype[Any]], int] = {}
        self._maxima: dict[int, float] = {}
        # These nodes run in 16 bits: matmuls, and nodes that only move values towards matmuls.
        self._narrowed: set[Node | None] = set()
        # These nodes affect the outputs only through matmuls, which round their operands anyway.
        self._before_matmul: set[Node | None] = set()
        # These are Sin, Cos and the nodes that combine their angles. Rounding a large angle would
        # lose its phase.
        self._angles: set[Node | None] = set()
        for node in reversed(graph.nodes):
            name = node.op.name
            consumers = self._value_consumers(node)
            angle = not self._angles.isdisjoint(consumers)
            if name in _PERIODIC_OPS or (angle and name in (*_MOVEMENT_OPS, "Add", "Mul")):
                self._angles.add(node)
            if angle:
                continue
            if name in _MATMUL_OPS or (name in _MOVEMENT_OPS and consumers <= self._narrowed):
                self._narrowed.add(node)
            if name in _MATMUL_OPS or (name in _STABLE_OPS and consumers <= self._before_matmul):
                self._before_matmul.add(node)

    def _value_consumers(self, node: Node) -> set[Node | None]:
        """Return the consumers of a node's results, except those that read only a shape."""
        consumers = (each for value in node.outputs for each in self._consumers[value])
        return {each for each in consumers if each is None or each.op.name not in SHAPE_OPS}

    def _max_abs(self, value: int) -> float:
        """Return a constant's largest finite magnitude."""
        if value not in self._maxima:
            sizes = np.abs(without_repeats(self._graph.constants[value]), dtype=FLOAT32)
            self._maxima[value] = float(np.max(sizes, initial=0, where=np.isfinite(sizes)))
        return self._maxima[value]

    def _in_safe_range(self, value: int) -> bool:
        return not (peak := self._max_abs(value)) or _SAFE_RANGE[0] <= peak <= _SAFE_RANGE[1]

    def _cast(self, value: int, dtype: np.dtype[Any], label: str) -> int:
        graph = self._graph
        if graph.dtypes[value] == dtype:
            return value
        if (value, dtype) not in self._casts:
            if (values := graph.constant_value(value)) is None:
                made = graph.add_value(graph.labels[value], dtype)
                self._nodes.append(cast_node(value, made, dtype, label))
            elif self._max_abs(value) > largest(dtype):
                raise InvalidRequest(
                    f"{label}: the weight {graph.labels[value]} reaches {self._max_abs(value):g}, "
                    f"which does not fit in {dtype}",
                    advice="load the model in a wider dtype",
                    reason=Reason.VALUE_OUT_OF_RANGE,
                )
            else:
                with np.errstate(all="ignore"):
                    cast = np.broadcast_to(without_repeats(values).astype(dtype), values.shape)
                made = graph.add_constant(graph.labels[value], cast)
            self._casts[value, dtype] = made
        return self._casts[value, dtype]

    def _is_summed_product(self, node: Node) -> bool:
        """Return whether a node is the multiplication inside a norm or a dot product."""
        consumers = self._consumers[node.outputs[0]]
        summed = any(each is not None and each.op.name in _FLOAT32_OPS for each in consumers)
        return node.op.name == "Mul" and (summed or node.inputs[0] == node.inputs[1])

    def _worth_narrowing(self, value: int) -> bool:
        values = without_repeats(self._graph.constants[value])
        return values.size >= _LARGE_TABLE or np.array_equal(values.astype(self._narrow), values)

    def _may_round(self, node: Node, tables: list[int]) -> bool:
        """Return whether a node whose float inputs are all constants may store them in 16 bits."""
        consumers = self._value_consumers(node)
        if consumers <= self._narrowed:
            return all(self._max_abs(each) <= largest(self._narrow) for each in tables)
        return consumers <= self._before_matmul and all(
            self._in_safe_range(each) and self._worth_narrowing(each) for each in tables
        )

    def _dtype(self, node: Node, operands: list[int]) -> np.dtype[Any]:
        graph = self._graph
        constants = [each for each in operands if each in graph.constants]
        if node in self._narrowed:
            return self._narrow
        sums = node.op.name == "ScatterND" and node.attributes.get("reduction", "none") != "none"
        if node.op.name in _FLOAT32_OPS or sums or self._is_summed_product(node):
            return FLOAT32
        if constants == operands:
            return self._narrow if self._may_round(node, constants) else graph.dtypes[operands[0]]
        if not all(map(self._in_safe_range, constants)):
            return FLOAT32
        if not self._angles.isdisjoint(self._value_consumers(node)):
            return FLOAT32
        dtypes = {graph.dtypes[each] for each in operands if each not in graph.constants}
        return FLOAT32 if len(dtypes) > 1 else dtypes.pop()

    def _convert(self, node: Node) -> None:
        graph = self._graph
        floats = {
            at: value
            for at, value in enumerate(node.inputs)
            if value is not None
            and at not in node.op.on_host
            and graph.dtypes[value] in FLOAT_DTYPES
        }
        if not floats or node.op.name in ("Cast", *SHAPE_OPS):
            return
        if node.op.name in _NORM_OPS:
            dtype, floats = FLOAT32, {at: value for at, value in floats.items() if at}
        else:
            dtype = self._dtype(node, list(floats.values()))
        for at, value in floats.items():
            node.inputs[at] = self._cast(value, dtype, node.label)

    def run(self, static: set[Node]) -> None:
        graph = self._graph
        for node in graph.nodes:
            if node not in static:
                self._convert(node)
            made = output_dtypes(graph, node, len(node.outputs))
            for value, dtype in zip(node.outputs, made, strict=True):
                graph.dtypes[value] = dtype
            self._nodes.append(node)
        graph.outputs = [
            (self._cast(value, port.dtype, f"output {graph.labels[value]}"), port)
            for value, port in graph.outputs
        ]
        graph.nodes = self._nodes
        graph.prune()


def autocast(graph: Graph, dtype: np.dtype[Any], static: set[Node]) -> None:
    """Convert a graph to `dtype`. The `static` nodes, which work on shapes, keep their dtypes."""
    _Autocast(graph, dtype).run(static)
