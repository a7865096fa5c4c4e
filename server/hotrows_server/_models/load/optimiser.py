"""This module rewrites a graph to give the same results with fewer kernels.

It folds constants, recognises GELU, and fuses nodes into the matmul or convolution before them.
"""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, FLOAT_DTYPES
from hotrows._common.errors import Reason
from hotrows_server._models import graph_ops
from hotrows_server._models.graph import Graph, Node
from hotrows_server._models.graph_ops import CAST_CODES, SHAPE_OPS
from hotrows_server._models.host_eval import Budget, OverBudget
from hotrows_server._models.load import gelu
from hotrows_server._models.load.shape_inference import InferredShapes
from hotrows_server.dense._errors import error_context
from hotrows_server.dense._onnx import OPS
from hotrows_server.dense._onnx.generators import fill_value

# This is the budget for constant folding, in addition to the cost of transposing and scaling every
# weight.
_SPARE_WORK, _SPARE_BYTES = 1 << 27, 64 << 20


def _is_no_op(graph: Graph, node: Node) -> bool:
    if node.op.name == "Cast":
        return graph.dtypes[node.reads[0]] == graph.dtypes[node.outputs[0]]
    if node.op.name == "Dropout" and len(node.outputs) == 1:
        mode = graph.constant_value(node.input(2))
        return node.input(2) is None or (mode is not None and mode.size == 1 and not mode.item())
    return node.op.name == "Identity"


def _folded(graph: Graph, node: Node, budget: Budget) -> list[NDArray[Any]] | None:
    """Return the results of a node that reads only constants, or None to leave it in the graph."""
    inputs: list[Any] = [graph.constant_value(each) for each in node.inputs]
    try:
        with error_context(node.label):
            if shape_op := SHAPE_OPS.get(node.op.name):
                return [shape_op(inputs[0].shape, **node.attributes)]
            return budget.run(node, inputs)
    except OverBudget:  # The node stays in the graph, where the limits of a run apply to it.
        return None
    except InvalidRequest as error:
        floats = graph.dtypes[node.outputs[0]] in FLOAT_DTYPES
        if floats and error.reason == Reason.VALUE_OUT_OF_RANGE:
            return None  # It overflows 16 bits, but a later pass may move it to float32.
        raise


def _fold_constants(graph: Graph, budget: Budget) -> None:
    aliases: dict[Any, int] = {}  # This maps the result of each dropped no-op to its input.
    kept = []
    for node in graph.nodes:
        node.inputs = [aliases.get(each, each) for each in node.inputs]
        if node.op.name == "CastLike":
            node.op, node.inputs = OPS["Cast"], node.inputs[:1]
            node.attributes = {"to": CAST_CODES[graph.dtypes[node.outputs[0]]]}
        # An Expand is a view, so it takes no memory on the device.
        elif node.op.name == "ConstantOfShape":
            value = graph.add_constant(graph.labels[node.outputs[0]], fill_value(**node.attributes))
            node.op, node.inputs, node.attributes = OPS["Expand"], [value, *node.inputs], {}
        if _is_no_op(graph, node):
            aliases[node.outputs[0]] = node.reads[0]
            continue
        is_constant = all(each in graph.constants for each in node.reads)
        if is_constant and (results := _folded(graph, node, budget)):
            graph.constants.update(zip(node.outputs, results, strict=False))
        else:
            kept.append(node)
    graph.nodes = kept
    graph.outputs = [(aliases.get(value, value), port) for value, port in graph.outputs]


def _as_bias(values: NDArray[Any] | None, columns: int, rank: int) -> NDArray[Any] | None:
    """Return a constant as a vector with one value for each column of a matmul, or None.

    Adding the vector must equal adding the constant, for any result with at least `rank` axes.
    """
    if values is None or values.ndim > rank or values.shape[-1:] not in ((), (1,), (columns,)):
        return None
    return np.resize(values, columns) if set(values.shape[:-1]) <= {1} else None


class _Fuser:
    """A `_Fuser` merges batch norms, biases and activations into a matmul or a convolution.

    A node is merged only if it is the sole consumer of the result before it.
    """

    def __init__(self, graph: Graph, budget: Budget) -> None:
        self._graph, self._budget = graph, budget
        self._consumers, self._shapes = graph.consumers(), InferredShapes(graph)
        self._absorbed: set[Node] = set()

    def run(self) -> None:
        for node in self._graph.nodes:
            with contextlib.suppress(OverBudget):
                if node.op.name == "Conv":
                    self._fold_batch_norm(node, 0)
                elif node.op.name in ("Gemm", "MatMul"):
                    self._fuse_matmul(node)
        self._graph.nodes = [each for each in self._graph.nodes if each not in self._absorbed]

    def _consumer(self, node: Node, name: str) -> Node | None:
        """Return the sole consumer of a node's result if its op is `name`, or else None."""
        consumers = self._consumers[node.outputs[0]]
        only = consumers[0] if len(consumers) == 1 else None
        return only if only is not None and only.op.name == name else None

    def _absorb(self, node: Node, following: Node) -> None:
        node.outputs = following.outputs
        self._absorbed.add(following)

    def _fold_batch_norm(self, node: Node, axis: int) -> None:
        """Fold a following batch norm into the weights, whose output channels are on `axis`."""
        graph, norm = self._graph, self._consumer(node, "BatchNormalization")
        weights, bias = graph.constant_value(node.input(1)), graph.constant_value(node.input(2))
        if norm is None or norm.attributes.get("training_mode") or weights is None:
            return
        given = [graph.constant_value(each) for each in (*norm.inputs[1:], *node.reads[2:])]
        if weights.ndim < 2 or weights.dtype not in FLOAT_DTYPES:
            return
        channels = weights.shape[axis]
        vectors = [each for each in given if each is not None and each.shape == (channels,)]
        if len(vectors) < len(given) or (bias is not None and bias.dtype != weights.dtype):
            return
        self._budget.spend(2 * weights.size + 8 * channels, weights.nbytes + vectors[0].nbytes)
        with np.errstate(all="ignore"):
            scale, shift, mean, variance, *old_bias = (each.astype(np.float64) for each in vectors)
            factor = scale / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
            spread = factor.astype(FLOAT32).reshape(-1, *[1] * (weights.ndim - 1 - axis))
            folded = [
                each.astype(weights.dtype, copy=False)
                for each in (weights * spread, (sum(old_bias) - mean) * factor + shift)
            ]
        if all(np.isfinite(each).all() for each in folded):
            labels = graph.labels[node.reads[1]], graph.labels[norm.reads[2]]
            node.inputs[1:] = map(graph.add_constant, labels, folded)
            self._absorb(node, norm)

    def _set_bias(self, node: Node, value: int, rank: int) -> bool:
        """Make a constant the bias of a matmul, and return whether that was possible."""
        graph = self._graph
        weights, given = graph.constant_value(node.input(1)), graph.constant_value(value)
        if weights is None or weights.ndim != 2 or given is None:
            return False
        columns = weights.shape[0 if node.attributes.get("transB") else 1]
        self._budget.spend(columns, columns * given.itemsize)
        if (bias := _as_bias(given, columns, rank)) is None:
            return False
        same = bias.shape == given.shape
        node.inputs[2:] = [value if same else graph.add_constant(graph.labels[value], bias)]
        return True

    def _fuse_matmul(self, node: Node) -> None:
        # Unlike ONNX's Gemm, ours takes any rank. A product with a matrix has at least one axis.
        attributes, result = node.attributes, self._shapes[node.outputs[0]]
        rank = max(len(result.axes), 1)
        if node.op.name == "Gemm":
            weights, bias = self._graph.constant_value(node.input(1)), node.input(2)
            scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
            if scaled or attributes.get("transA") or weights is None or weights.ndim != 2:
                return
            if bias is not None and not self._set_bias(node, bias, rank):
                return
            if result.rank == 2:  # The channel axis is the column axis only at rank 2.
                self._fold_batch_norm(node, 0 if attributes.get("transB") else 1)

        def fuse(op: Any, following: Node) -> None:
            node.op = op
            node.attributes = {k: v for k, v in attributes.items() if k in op.attributes}
            self._absorb(node, following)

        if node.input(2) is None and (add := self._consumer(node, "Add")):
            (other,) = set(add.reads) - {node.outputs[0]}
            if self._set_bias(node, other, rank):
                fuse(graph_ops.LINEAR, add)
        if relu := self._consumer(node, "Relu"):
            fuse(graph_ops.LINEAR_RELU, relu)
        elif (act := self._consumer(node, "Gelu")) and act.attributes.get("approximate") == "tanh":
            fuse(graph_ops.LINEAR_GELU, act)


def optimise(graph: Graph) -> None:
    """Optimise a graph in place. The graph must already be pruned."""
    size = sum(each.nbytes for each in graph.constants.values())
    budget = Budget(_SPARE_WORK + 4 * size, _SPARE_BYTES + 2 * size)
    _fold_constants(graph, budget)
    gelu.recognise(graph)
    graph.prune()
    _Fuser(graph, budget).run()
    graph.prune()
