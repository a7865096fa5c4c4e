"""This module infers symbolic shapes, which hold in every successful run at any input size.

A rule states only what is certain, and the result of an op without a rule is unknown. The file's
declared shapes are used only for its inputs, because no run is checked against the others.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

from hotrows import InvalidRequest
from hotrows_server._models.graph import Graph, Node
from hotrows_server._models.graph_ops import COMPARISONS, LINEAR_NAMES
from hotrows_server.dense import _layout
from hotrows_server.dense._onnx import OPS

_Extents = tuple[int | None, ...]


class SymbolicShape(NamedTuple):
    """A `SymbolicShape` is the part of a value's shape that is known before a run."""

    axes: _Extents  # These are the trailing axes. None is an unknown extent.
    ranked: bool = True  # Whether `axes` has all of the axes, so that the rank is known.

    def __str__(self) -> str:
        extents = ("?" if each is None else str(each) for each in self.axes)
        return f"[{', '.join([*([] if self.ranked else ['...']), *extents])}]"

    @property
    def rank(self) -> int | None:
        return len(self.axes) if self.ranked else None

    def extent(self, axis: int) -> int | None:
        there = -len(self.axes) <= axis < (len(self.axes) if self.ranked else 0)
        return self.axes[axis] if there else None


_UNKNOWN = SymbolicShape((), ranked=False)


class _ShapeMismatch(Exception):
    """A `_ShapeMismatch` means that a node's input shapes make it fail in every run."""


# A rule takes the graph, a node, and the symbolic shapes of the node's inputs.
_Rule = Callable[..., SymbolicShape]
_RULES: dict[str, _Rule] = {}


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _unify(*extents: int | None) -> int | None:
    """Return the extent that all the known extents share, and raise if they differ."""
    if len(known := set(extents) - {None}) > 1:
        raise _ShapeMismatch
    return known.pop() if known else None


def _size(extents: _Extents) -> int | None:
    known = [each for each in extents if each is not None]
    size = math.prod(known)
    return size if len(known) == len(extents) and size < 2**63 else None


def _constant_ints(graph: Graph, node: Node, at: int) -> tuple[int, ...] | None:
    values = graph.constant_value(node.input(at))
    if values is None or values.dtype.kind != "i" or values.size > _layout.MAX_RANK:
        return None
    return tuple(map(int, values.reshape(-1)))


def _with_unknown(x: SymbolicShape, axes: _layout.Axes) -> SymbolicShape:
    """Return a shape in which these axes, or all axes for None, have unknown extents."""
    if not x.ranked:
        return _UNKNOWN
    along = _layout.axes(axes, len(x.axes))
    return SymbolicShape(tuple(None if at in along else n for at, n in enumerate(x.axes)))


def _broadcast_shapes(*operands: SymbolicShape) -> SymbolicShape:
    axes = []
    for back, column in enumerate(zip_longest(*(x.axes[::-1] for x in operands), fillvalue=1)):
        hidden = any(not x.ranked and back >= len(x.axes) for x in operands)
        ones = not hidden and set(column) == {1}
        axes.append(1 if ones else _unify(*(each for each in column if each != 1)))
    return SymbolicShape(tuple(axes[::-1]), all(x.ranked for x in operands))


@_rule("Identity", "Cast", "CastLike", "Dropout", "Clip", "Trilu", "CumSum", "ScatterND", "Not")
@_rule("Neg", "Abs", "Sign", "Floor", "Ceil", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin")
@_rule("Cos", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Sigmoid", "HardSigmoid")
@_rule("Swish", "HardSwish", "Tanh", "Softplus", "Mish", "Softmax", "LogSoftmax")
@_rule("LayerNormalization", "RMSNormalization", "LpNormalization")
def _same(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    return x


@_rule("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean")
@_rule("And", "Or", "Xor", "Where", *COMPARISONS)
def _broadcast(graph: Graph, node: Node, *operands: SymbolicShape) -> SymbolicShape:
    return _broadcast_shapes(*operands)


@_rule("MatMul", "Gemm", *LINEAR_NAMES)
def _product(
    graph: Graph, node: Node, a: SymbolicShape, b: SymbolicShape, *_: SymbolicShape
) -> SymbolicShape:
    if node.attributes.get("transA"):
        a = _with_unknown(a, None)
    if node.attributes.get("transB"):
        b = SymbolicShape(b.axes[::-1]) if b.ranked else _UNKNOWN
    if a.rank == 0 or b.rank == 0:
        raise _ShapeMismatch
    if len(b.axes) < 2:
        return _UNKNOWN
    _unify(a.extent(-1), b.axes[-2])
    if b.rank == 2:
        return SymbolicShape((*a.axes[:-1], b.axes[-1]), a.ranked)
    if len(a.axes) < 2:
        return _UNKNOWN
    batch = _broadcast_shapes(
        SymbolicShape(a.axes[:-2], a.ranked), SymbolicShape(b.axes[:-2], b.ranked)
    )
    return SymbolicShape((*batch.axes, a.axes[-2], b.axes[-1]), batch.ranked)


@_rule("Conv")
def _conv(
    graph: Graph, node: Node, x: SymbolicShape, w: SymbolicShape, *_: SymbolicShape
) -> SymbolicShape:
    if (rank := _unify(x.rank, w.rank)) is None or rank < 3:
        return _UNKNOWN
    _unify(x.extent(1), _size((w.extent(1), node.attributes.get("group", 1))))
    return SymbolicShape((x.extent(0), w.extent(0), *[None] * (rank - 2)))


@_rule("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def _pool(graph: Graph, node: Node, x: SymbolicShape) -> SymbolicShape:
    extent = 1 if node.op.name.startswith("Global") else None
    return SymbolicShape((*x.axes[:2], *[extent] * (len(x.axes) - 2))) if x.ranked else _UNKNOWN


@_rule("BatchNormalization")
def _batch_norm(
    graph: Graph, node: Node, x: SymbolicShape, *statistics: SymbolicShape
) -> SymbolicShape:
    _unify(x.extent(1), *(each.extent(-1) for each in statistics))
    return x


@_rule(*(name for name in OPS if name.startswith("Reduce")))
def _reduction(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    axes = node.attributes.get("axes") or _constant_ints(graph, node, 1)
    keeps = node.attributes.get("keepdims", 1)
    if not (x.ranked and axes):
        return _with_unknown(x, None) if keeps else _UNKNOWN
    over = _layout.axes(axes, len(x.axes))
    kept = (1 if at in over else n for at, n in enumerate(x.axes) if keeps or at not in over)
    return SymbolicShape(tuple(kept))


@_rule("Flatten")
def _flatten(graph: Graph, node: Node, x: SymbolicShape) -> SymbolicShape:
    axis = node.attributes.get("axis", 1)
    return SymbolicShape((_size(x.axes[:axis]), _size(x.axes[axis:])) if x.ranked else (None, None))


@_rule("Reshape")
def _reshape(graph: Graph, node: Node, x: SymbolicShape, shape: SymbolicShape) -> SymbolicShape:
    if (wanted := _constant_ints(graph, node, 1)) is not None:
        return SymbolicShape(tuple(each if each > 0 else None for each in wanted))
    rank = shape.extent(0)
    return _UNKNOWN if rank is None or rank > _layout.MAX_RANK else SymbolicShape((None,) * rank)


@_rule("Transpose")
def _transpose(graph: Graph, node: Node, x: SymbolicShape) -> SymbolicShape:
    order = node.attributes.get("perm", range(len(x.axes))[::-1])
    if x.rank != len(order):
        return _UNKNOWN
    return SymbolicShape(tuple(x.axes[at] for at in _layout.axes(order, len(order))))


@_rule("Unsqueeze")
def _unsqueeze(graph: Graph, node: Node, x: SymbolicShape, _: SymbolicShape) -> SymbolicShape:
    if not x.ranked or (axes := _constant_ints(graph, node, 1)) is None:
        return _UNKNOWN
    added, old = _layout.axes(axes, rank := len(x.axes) + len(axes)), iter(x.axes)
    return SymbolicShape(tuple(1 if at in added else next(old) for at in range(rank)))


@_rule("Squeeze")
def _squeeze(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    if not x.ranked or (axes := _constant_ints(graph, node, 1)) is None:
        return _UNKNOWN
    dropped = _layout.axes(axes, len(x.axes))
    _unify(1, *(x.axes[at] for at in dropped))
    return SymbolicShape(tuple(n for at, n in enumerate(x.axes) if at not in dropped))


@_rule("Concat")
def _concat(graph: Graph, node: Node, *parts: SymbolicShape) -> SymbolicShape:
    if (rank := _unify(*(each.rank for each in parts))) is None:
        return _UNKNOWN
    along, axes = _layout.axis(node.attributes["axis"], rank), []
    for at in range(rank):
        extents = [each.extent(at - rank) for each in parts]
        total = None if None in extents else _size((sum(filter(None, extents)),))
        axes.append(total if at == along else _unify(*extents))
    return SymbolicShape(tuple(axes))


@_rule("Slice")
def _slice(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    return _with_unknown(x, _constant_ints(graph, node, 3))


@_rule("Split")
def _split(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    return _with_unknown(x, node.attributes.get("axis", 0))


@_rule("Pad", "Tile", "GatherElements")
def _resized(graph: Graph, node: Node, x: SymbolicShape, *_: SymbolicShape) -> SymbolicShape:
    return _with_unknown(x, None)


@_rule("Gather")
def _gather(graph: Graph, node: Node, x: SymbolicShape, indices: SymbolicShape) -> SymbolicShape:
    if not x.ranked:
        return _UNKNOWN
    along = _layout.axis(node.attributes.get("axis", 0), len(x.axes))
    before = x.axes[:along] if indices.ranked else ()
    return SymbolicShape((*before, *indices.axes, *x.axes[along + 1 :]), indices.ranked)


@_rule("Shape")
def _shape(graph: Graph, node: Node, x: SymbolicShape) -> SymbolicShape:
    listed = x.axes[node.attributes.get("start") : node.attributes.get("end")]
    return SymbolicShape((len(listed) if x.ranked else None,))


class InferredShapes:
    """`InferredShapes` maps each value of a graph to its symbolic shape.

    `mismatch` is the error message for the first node that can never accept its inputs' shapes, or
    None.
    """

    def __init__(self, graph: Graph) -> None:
        self.mismatch: str | None = None
        self._shapes = {value: SymbolicShape(each.shape) for value, each in graph.constants.items()}
        for value, port in graph.inputs.items():
            axes = tuple(each if isinstance(each, int) else None for each in port.shape or ())
            self._shapes[value] = SymbolicShape(axes, port.shape is not None)
        for node in graph.nodes:
            if (rule := _RULES.get(node.op.name)) is None:
                continue
            operands = [self[each] for each in node.reads]
            try:
                inferred = rule(graph, node, *operands)
            except (_ShapeMismatch, InvalidRequest):
                shapes = " and ".join(map(str, operands[:8]))
                self.mismatch = self.mismatch or (
                    f"{node.label}, {node.op.name}: it cannot take shapes {shapes}, whatever the "
                    "sizes of the model's inputs"
                )
                continue
            if len(inferred.axes) <= _layout.MAX_RANK:
                alike = node.outputs if node.op.name == "Split" else node.outputs[:1]
                self._shapes.update(dict.fromkeys(alike, inferred))

    def __getitem__(self, value: int) -> SymbolicShape:
        return self._shapes.get(value, _UNKNOWN)
