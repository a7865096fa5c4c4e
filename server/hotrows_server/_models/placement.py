"""This module decides which nodes of a graph run on the host, and where each constant is kept."""

import math
from typing import NamedTuple

from hotrows import InvalidRequest
from hotrows_server._models.graph import Graph, Node, Port
from hotrows_server._models.graph_ops import SHAPE_OPS

_MAX_HOST_INPUT_VALUES = 64
# The host keeps constants up to this size, so that static nodes run once for each set of shapes.
_SMALL_BYTES = 256 << 10


class Placement(NamedTuple):
    """A `Placement` divides a graph's inputs, nodes and constants between host and device."""

    host_inputs: set[int]
    required: set[Node]  # These nodes decide shapes, so they must run on the host.
    # These depend only on shapes, constants and host inputs, so they may run on the host.
    static: set[Node]
    on_host: set[int]  # These two sets hold constants, and a constant may be in both.
    on_device: set[int]


def _may_decide_shapes(port: Port) -> bool:
    """Return whether an input is small enough to decide a shape.

    Each new value of such an input compiles a new program, so the input must not be bulk data.
    """
    extents = [each for each in port.shape or () if isinstance(each, int)]
    if port.shape is None or len(extents) < len(port.shape):
        return False
    return not extents or (port.dtype.kind in "ib" and math.prod(extents) <= _MAX_HOST_INPUT_VALUES)


def _shape_dependencies(graph: Graph) -> tuple[dict[int, Node], set[Node]]:
    """Return the values that decide shapes, and the nodes that must run on the host.

    Each value is mapped to a node whose result depends on it, for error messages.
    """
    deciding: dict[int, Node] = {}
    required = set()
    for node in reversed(graph.nodes):
        dependent = next((deciding[each] for each in node.outputs if each in deciding), None)
        if dependent is not None or node.op.on_host >= set(range(len(node.inputs))):
            required.add(node)
        if dependent is not None and node.op.name not in SHAPE_OPS:
            deciding.update(dict.fromkeys(node.reads, dependent))
        for at in node.op.on_host - node.op.index_inputs:
            if (value := node.input(at)) is not None:
                deciding[value] = node
    return deciding, required


def plan_placement(graph: Graph) -> Placement:
    deciding, required = _shape_dependencies(graph)
    host_inputs = deciding.keys() & graph.inputs.keys()
    for each in sorted(host_inputs):
        if not _may_decide_shapes(graph.inputs[each]):
            node = deciding[each]
            what = "where it writes" if node.op.name == "ScatterND" else "the shape of its result"
            raise InvalidRequest(
                f"{node.label}, {node.op.name}: {what} depends on the values of input "
                f"{graph.labels[each]}; only shapes, constants, single numbers and inputs of a "
                f"fixed size of up to {_MAX_HOST_INPUT_VALUES} integers may decide that"
            )
    known = {*graph.constants, *host_inputs}
    static, on_device = set(), {value for value, _ in graph.outputs}
    on_host: set[int] = set()
    for node in graph.nodes:
        if node.op.name in SHAPE_OPS or known.issuperset(node.reads):
            static.add(node)
            known.update(node.outputs)
        for at, value in enumerate(node.inputs):
            if value is not None and (values := graph.constant_value(value)) is not None:
                small = node in static and values.nbytes <= _SMALL_BYTES
                needs_host = small or node in required or at in node.op.on_host
                (on_host if needs_host else on_device).add(value)
    return Placement(host_inputs, required, static, on_host, on_device & graph.constants.keys())
