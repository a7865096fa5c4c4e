"""This module moves the arithmetic before a softmax to float32, where masking cannot overflow.

A softmax converts its input to float32 anyway, so this costs little. It also exempts these nodes
from overflow detection, whose slow second pass a mask's infinities would trigger in every run.
"""

from hotrows._common.dtypes import FLOAT32, FLOAT_DTYPES
from hotrows_server._models.graph import Graph, Node
from hotrows_server._models.graph_ops import CAST_CODES, SHAPE_OPS, cast_node
from hotrows_server.dense._onnx.overflow import may_overflow

# Models use these ops to build and apply attention masks.
_MASKING_OPS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Cast", "Where", "Max", "Min", "Clip", "Trilu", "Pad"}
    | {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice"}
    | {"Concat"}
)


def _nodes_before_softmax(graph: Graph) -> set[Node]:
    """Return the masking nodes whose results go only to softmaxes or to other such nodes."""
    consumers, found = graph.consumers(), set[Node]()

    def accepts_float32(consumer: Node | None, value: int) -> bool:
        if consumer is None:
            return False
        if consumer.op.name == "Attention":
            return consumer.input(3) == value and consumer.reads.count(value) == 1
        return consumer in found or consumer.op.name in ("Softmax", *SHAPE_OPS)

    for node in reversed(graph.nodes):
        value = node.outputs[0]
        masking = node.op.name in _MASKING_OPS and graph.dtypes[value] in FLOAT_DTYPES
        if masking and all(accepts_float32(consumer, value) for consumer in consumers[value]):
            found.add(node)
    return found


def widen_masking(graph: Graph) -> None:
    before_softmax = _nodes_before_softmax(graph)
    nodes: list[Node] = []
    wide: dict[int, int] = {}  # This maps a 16-bit value to its float32 copy.
    changed: set[int] = set()  # These values have changed their own dtype to float32.

    def widened(value: int | None, label: str) -> int | None:
        if value is None or graph.dtypes[value] not in FLOAT_DTYPES - {FLOAT32}:
            return value
        if value not in wide:
            wide[value] = graph.add_value(graph.labels[value], FLOAT32)
            nodes.append(cast_node(value, wide[value], FLOAT32, label))
        return wide[value]

    for node in graph.nodes:
        result, name = node.outputs[0], node.op.name
        dtype, reads_changed = graph.dtypes[result], not changed.isdisjoint(node.reads)
        if node in before_softmax and (reads_changed or may_overflow(name, dtype)):
            if name == "Cast":
                node.attributes = {"to": CAST_CODES[FLOAT32]}
            else:
                node.inputs = [widened(value, node.label) for value in node.inputs]
            if dtype != FLOAT32:
                graph.dtypes[result] = FLOAT32
                changed.add(result)
        nodes.append(node)
        if name == "Softmax" and reads_changed:
            node.outputs = [graph.add_value(graph.labels[result], FLOAT32)]
            nodes.append(cast_node(node.outputs[0], result, dtype, node.label))
    graph.nodes = nodes
