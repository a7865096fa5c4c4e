"""This module replaces the expanded form of GELU with one Gelu node.

Both of torch's exporters write the expanded form before opset 20.
"""

import math
from collections.abc import Iterator
from typing import Any

from hotrows._common.dtypes import FLOAT_DTYPES
from hotrows_server._models.graph import Graph, Node
from hotrows_server.dense._onnx import OPS

# A pattern is _X (the input of the GELU), a number, or a tuple of an op's name and the patterns of
# its inputs.
_X = "x"
_CUBES = [("Pow", _X, 3.0), ("Mul", _X, ("Mul", _X, _X))]
_ERF_TERMS: list[tuple[str, Any]] = [
    ("none", ("Erf", ("Div", _X, math.sqrt(2)))),
    ("none", ("Erf", ("Mul", _X, math.sqrt(0.5)))),
    *(
        ("tanh", ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", _X, ("Mul", 0.044715, cube)))))
        for cube in _CUBES
    ),
]
_PATTERNS = [
    (approximate, ("Mul", first, ("Mul", *others)))
    for approximate, term in _ERF_TERMS
    for plus_one in [("Add", term, 1.0)]
    for first, *others in ((0.5, _X, plus_one), (_X, 0.5, plus_one), (plus_one, _X, 0.5))
]


def _matches(
    graph: Graph, producers: dict[int, Node], pattern: Any, value: int, x: int | None
) -> Iterator[int | None]:
    """Yield each value of _X with which the pattern matches. `x` is the value bound so far."""
    if pattern is _X:
        if x in (None, value):
            yield value
    elif isinstance(pattern, float):
        known = graph.constant_value(value)
        scalar = math.nan if known is None or known.ndim else known.item()
        if math.isclose(scalar, pattern, rel_tol=1e-6):
            yield x
    elif (node := producers.get(value)) and node.op.name == pattern[0]:
        orders = [node.reads, node.reads[::-1]] if pattern[0] in ("Add", "Mul") else [node.reads]
        for first, *rest in orders:
            for found in _matches(graph, producers, pattern[1], first, x):
                yield from (
                    _matches(graph, producers, pattern[2], rest[0], found) if rest else [found]
                )


def recognise(graph: Graph) -> None:
    """Rewrite each match. The nodes that become unused stay in the graph until it is pruned."""
    if not any(node.op.name in ("Erf", "Tanh") for node in graph.nodes):
        return
    producers = {node.outputs[0]: node for node in graph.nodes}
    for node in graph.nodes:
        if node.op.name == "Mul" and graph.dtypes[node.outputs[0]] in FLOAT_DTYPES:
            for approximate, pattern in _PATTERNS:
                x = next(_matches(graph, producers, pattern, node.outputs[0], None), None)
                if x is not None:
                    node.op, node.inputs = OPS["Gelu"], [x]
                    node.attributes = {"approximate": approximate}
                    break
