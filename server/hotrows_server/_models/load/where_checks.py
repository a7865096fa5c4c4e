"""This module limits the value checks of integer ops to the results that a Where selects.

A graph cannot branch for each value, so models compute both sides and then select, as in `where(b
!= 0, a // b, 0)`. A division by zero on the discarded side must not fail the run. T5 casts `log(0)`
to an integer in this way.
"""

from collections import defaultdict

from hotrows._common.dtypes import FLOAT_DTYPES
from hotrows_server._models.graph import Graph, Node
from hotrows_server._models.graph_ops import COMPARISONS, SHAPE_OPS
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._onnx import Op

_ELEMENTWISE = COMPARISONS | frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sign", "Min", "Max", "Clip", "Cast"}
    | {"Identity", "Not", "And", "Or", "Xor", "Where"}
)
_MAX_BRANCHES = 8  # This limit is per value, because each branch adds a node to the graph.

# A branch is a Where node and the value of its condition that selects the branch.
_Branch = tuple[Node, bool]


def _branches(graph: Graph) -> dict[int, set[_Branch]]:
    """Return the values that reach only branches of Where nodes, through elementwise ops."""
    uses: defaultdict[int, set[_Branch]] = defaultdict(set)
    used_elsewhere = {value for value, _ in graph.outputs}
    found: dict[int, set[_Branch]] = {}
    for node in reversed(graph.nodes):
        name, result = node.op.name, node.outputs[0]
        if name in SHAPE_OPS:
            continue
        selected = result not in used_elsewhere and len(uses[result]) <= _MAX_BRANCHES
        if name in _ELEMENTWISE and selected:
            found[result] = uses[result]
        for at, operand in enumerate(node.inputs):
            if operand is None:
                continue
            if name == "Where" and at:
                uses[operand].add((node, at == 1))
            elif result in found:
                uses[operand].update(found[result])
            else:
                used_elsewhere.add(operand)
    return found


def _checks_values(graph: Graph, node: Node) -> bool:
    """Return whether a node can fail because of the values of its inputs."""
    if graph.dtypes[node.outputs[0]].kind != "i":
        return False
    if node.op.name == "Cast":
        return graph.dtypes[node.reads[0]] in FLOAT_DTYPES
    if node.op.name in ("Div", "Mod"):
        divisor = graph.constant_value(node.input(1))
        return divisor is None or not divisor.all()
    return node.op.name == "Pow"


def _check_op(node: Node, kept_if: bool) -> Op:
    """Return an op that reruns a node only for its checks, with 1 for each discarded operand."""
    op, attributes = node.op, node.attributes

    def run(selected: Array, condition: Array, *operands: Array) -> Array:
        kept = condition if kept_if else ~condition
        op.run([select(kept, each, 1) for each in operands], attributes)
        return selected

    return Op("Check", run)


def check_only_kept_values(graph: Graph) -> None:
    branches, nodes = _branches(graph), list[Node]()
    waiting: defaultdict[Node, list[tuple[Node, Op]]] = defaultdict(list)
    for node in graph.nodes:
        nodes.append(node)
        if node.outputs[0] in branches and _checks_values(graph, node):
            for where, kept_if in branches[node.outputs[0]]:
                waiting[where].append((node, _check_op(node, kept_if)))
            node.op = node.op.unchecked()
        for checked, op in waiting.pop(node, ()):
            # The result passes through the check node, which would otherwise be pruned as unused.
            (result,) = nodes[-1].outputs
            selected = graph.add_value(graph.labels[result], graph.dtypes[result])
            nodes[-1].outputs = [selected]
            inputs = [selected, node.inputs[0], *checked.inputs]
            nodes.append(Node(op, inputs, [result], {}, checked.label))
    graph.nodes = nodes
