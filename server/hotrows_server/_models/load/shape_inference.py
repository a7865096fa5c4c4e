"""What holds of each value's shape in every run that succeeds, whatever the inputs' sizes.

A rule claims only what is certain, and of an op that has none, nothing is claimed. Shapes that a
file declares for anything but its inputs are not used, since no run is checked against them.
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


class Outline(NamedTuple):
    axes: _Extents = ()  # The last ones. None is an extent that may vary.
    whole: bool = False  # Whether there are no others before them.

    def __str__(self) -> str:
        extents = ("?" if each is None else str(each) for each in self.axes)
        return f"[{', '.join([*([] if self.whole else ['...']), *extents])}]"

    @property
    def rank(self) -> int | None:
        return len(self.axes) if self.whole else None

    def extent(self, axis: int) -> int | None:
        there = -len(self.axes) <= axis < (len(self.axes) if self.whole else 0)
        return self.axes[axis] if there else None


class _Misfit(Exception):
    """The node fails in every run."""


_Rule = Callable[..., Outline]  # Of the graph, a node, and the outlines of what that reads.
_RULES: dict[str, _Rule] = {}


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _agreed(*extents: int | None) -> int | None:
    if len(known := set(extents) - {None}) > 1:
        raise _Misfit
    return known.pop() if known else None


def _size(extents: _Extents) -> int | None:
    known = [each for each in extents if each is not None]
    size = math.prod(known)
    return size if len(known) == len(extents) and size < 2**63 else None


def _integers(graph: Graph, node: Node, at: int) -> tuple[int, ...] | None:
    values = graph.known(node.input(at))
    if values is None or values.dtype.kind != "i" or values.size > _layout.MAX_RANK:
        return None
    return tuple(map(int, values.reshape(-1)))


def _varying(x: Outline, axes: _layout.Axes) -> Outline:
    """Return an outline in which these axes, or all, may have any extent."""
    if not x.whole:
        return Outline()
    along = _layout.axes(axes, len(x.axes))
    return Outline(tuple(None if at in along else n for at, n in enumerate(x.axes)), True)


def _common(*operands: Outline) -> Outline:
    axes = []
    for back, column in enumerate(zip_longest(*(x.axes[::-1] for x in operands), fillvalue=1)):
        hidden = any(not x.whole and back >= len(x.axes) for x in operands)
        ones = not hidden and set(column) == {1}
        axes.append(1 if ones else _agreed(*(each for each in column if each != 1)))
    return Outline(tuple(axes[::-1]), all(x.whole for x in operands))


@_rule("Identity", "Cast", "CastLike", "Dropout", "Clip", "Trilu", "CumSum", "ScatterND", "Not")
@_rule("Neg", "Abs", "Sign", "Floor", "Ceil", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin")
@_rule("Cos", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Sigmoid", "HardSigmoid")
@_rule("Swish", "HardSwish", "Tanh", "Softplus", "Mish", "Softmax", "LogSoftmax")
@_rule("LayerNormalization", "RMSNormalization", "LpNormalization")
def _same(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    return x


@_rule("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean")
@_rule("And", "Or", "Xor", "Where", *COMPARISONS)
def _broadcast(graph: Graph, node: Node, *operands: Outline) -> Outline:
    return _common(*operands)


@_rule("MatMul", "Gemm", *LINEAR_NAMES)
def _product(graph: Graph, node: Node, a: Outline, b: Outline, *_: Outline) -> Outline:
    if node.attributes.get("transA"):
        a = _varying(a, None)
    if node.attributes.get("transB"):
        b = Outline(b.axes[::-1], True) if b.whole else Outline()
    if a.rank == 0 or b.rank == 0:
        raise _Misfit
    if len(b.axes) < 2:
        return Outline()
    _agreed(a.extent(-1), b.axes[-2])
    if b.rank == 2:
        return Outline((*a.axes[:-1], b.axes[-1]), a.whole)
    if len(a.axes) < 2:
        return Outline()
    batch = _common(Outline(a.axes[:-2], a.whole), Outline(b.axes[:-2], b.whole))
    return Outline((*batch.axes, a.axes[-2], b.axes[-1]), batch.whole)


@_rule("Conv")
def _conv(graph: Graph, node: Node, x: Outline, w: Outline, *_: Outline) -> Outline:
    if (rank := _agreed(x.rank, w.rank)) is None or rank < 3:
        return Outline()
    _agreed(x.extent(1), _size((w.extent(1), node.attributes.get("group", 1))))
    return Outline((x.extent(0), w.extent(0), *[None] * (rank - 2)), True)


@_rule("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def _pool(graph: Graph, node: Node, x: Outline) -> Outline:
    extent = 1 if node.op.name.startswith("Global") else None
    return Outline((*x.axes[:2], *[extent] * (len(x.axes) - 2)), True) if x.whole else Outline()


@_rule("BatchNormalization")
def _batch_norm(graph: Graph, node: Node, x: Outline, *statistics: Outline) -> Outline:
    _agreed(x.extent(1), *(each.extent(-1) for each in statistics))
    return x


@_rule(*(name for name in OPS if name.startswith("Reduce")))
def _reduction(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    axes = node.attributes.get("axes") or _integers(graph, node, 1)
    keeps = node.attributes.get("keepdims", 1)
    if not (x.whole and axes):
        return _varying(x, None) if keeps else Outline()
    over = _layout.axes(axes, len(x.axes))
    kept = (1 if at in over else n for at, n in enumerate(x.axes) if keeps or at not in over)
    return Outline(tuple(kept), True)


@_rule("Flatten")
def _flatten(graph: Graph, node: Node, x: Outline) -> Outline:
    axis = node.attributes.get("axis", 1)
    return Outline((_size(x.axes[:axis]), _size(x.axes[axis:])) if x.whole else (None, None), True)


@_rule("Reshape")
def _reshape(graph: Graph, node: Node, x: Outline, shape: Outline) -> Outline:
    if (wanted := _integers(graph, node, 1)) is not None:
        return Outline(tuple(each if each > 0 else None for each in wanted), True)
    rank = shape.extent(0)
    return Outline() if rank is None or rank > _layout.MAX_RANK else Outline((None,) * rank, True)


@_rule("Transpose")
def _transpose(graph: Graph, node: Node, x: Outline) -> Outline:
    order = node.attributes.get("perm", range(len(x.axes))[::-1])
    if x.rank != len(order):
        return Outline()
    return Outline(tuple(x.axes[at] for at in _layout.axes(order, len(order))), True)


@_rule("Unsqueeze")
def _unsqueeze(graph: Graph, node: Node, x: Outline, _: Outline) -> Outline:
    if not x.whole or (axes := _integers(graph, node, 1)) is None:
        return Outline()
    added, old = _layout.axes(axes, rank := len(x.axes) + len(axes)), iter(x.axes)
    return Outline(tuple(1 if at in added else next(old) for at in range(rank)), True)


@_rule("Squeeze")
def _squeeze(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    if not x.whole or (axes := _integers(graph, node, 1)) is None:
        return Outline()
    dropped = _layout.axes(axes, len(x.axes))
    _agreed(1, *(x.axes[at] for at in dropped))
    return Outline(tuple(n for at, n in enumerate(x.axes) if at not in dropped), True)


@_rule("Concat")
def _concat(graph: Graph, node: Node, *parts: Outline) -> Outline:
    if (rank := _agreed(*(each.rank for each in parts))) is None:
        return Outline()
    along, axes = _layout.axis(node.attributes["axis"], rank), []
    for at in range(rank):
        extents = [each.extent(at - rank) for each in parts]
        total = None if None in extents else _size((sum(filter(None, extents)),))
        axes.append(total if at == along else _agreed(*extents))
    return Outline(tuple(axes), True)


@_rule("Slice")
def _slice(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    return _varying(x, _integers(graph, node, 3))


@_rule("Split")
def _split(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    return _varying(x, node.attributes.get("axis", 0))


@_rule("Pad", "Tile", "GatherElements")
def _resized(graph: Graph, node: Node, x: Outline, *_: Outline) -> Outline:
    return _varying(x, None)


@_rule("Gather")
def _gather(graph: Graph, node: Node, x: Outline, indices: Outline) -> Outline:
    if not x.whole:
        return Outline()
    along = _layout.axis(node.attributes.get("axis", 0), len(x.axes))
    before = x.axes[:along] if indices.whole else ()
    return Outline((*before, *indices.axes, *x.axes[along + 1 :]), indices.whole)


@_rule("Shape")
def _shape(graph: Graph, node: Node, x: Outline) -> Outline:
    listed = x.axes[node.attributes.get("start") : node.attributes.get("end")]
    return Outline((len(listed) if x.whole else None,), True)


class Outlines:
    """`misfit` names the first node whose operands can never suit it, if one is found."""

    def __init__(self, graph: Graph) -> None:
        self.misfit: str | None = None
        self._of = {value: Outline(each.shape, True) for value, each in graph.constants.items()}
        for value, port in graph.inputs.items():
            axes = tuple(each if isinstance(each, int) else None for each in port.shape or ())
            self._of[value] = Outline(axes, port.shape is not None)
        for node in graph.nodes:
            if (rule := _RULES.get(node.op.name)) is None:
                continue
            operands = [self[each] for each in node.reads]
            try:
                made = rule(graph, node, *operands)
            except (_Misfit, InvalidRequest):
                shapes = " and ".join(map(str, operands[:8]))
                self.misfit = self.misfit or (
                    f"{node.label}, {node.op.name}: it cannot take shapes {shapes}, whatever the "
                    "sizes of the model's inputs"
                )
                continue
            if len(made.axes) <= _layout.MAX_RANK:
                alike = node.outputs if node.op.name == "Split" else node.outputs[:1]
                self._of.update(dict.fromkeys(alike, made))

    def __getitem__(self, value: int) -> Outline:
        return self._of.get(value, Outline())
