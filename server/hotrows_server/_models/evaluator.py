"""This module evaluates a graph, node by node, on a backend.

An evaluation never waits for the device, so its kernels can be recorded and replayed. It therefore
detects only that some 16-bit result is infinite or NaN. If one is, a slower second pass determines
whether that is an overflow.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32
from hotrows._common.formatting import brief
from hotrows_server._models.graph import Graph, Node, Port
from hotrows_server._models.graph_ops import LINEAR, SHAPE_OPS
from hotrows_server._models.host_eval import (
    Budget,
    OverBudget,
    placeholder,
    to_backend,
    without_repeats,
)
from hotrows_server._models.placement import Placement
from hotrows_server._models.slicing import rebound, sliced
from hotrows_server._native import check_cancelled
from hotrows_server.dense._array import Array, empty
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import ReduceOp
from hotrows_server.dense._errors import DeferredCheck, deferred_checks, error_context, with_prefix
from hotrows_server.dense._layout import Shape
from hotrows_server.dense._networks import windows
from hotrows_server.dense._onnx.overflow import may_overflow, raise_on_overflow, run_checked

# These bound the host's work for one set of shapes, as (values, bytes). The first budget is for
# nodes that must run on the host. The second is for nodes that run there only to save kernels.
_REQUIRED_BUDGET, _OPTIONAL_BUDGET = (1 << 26, 64 << 20), (1 << 23, 4 << 20)
# If an input of these ops is infinite or NaN, then so is one of their results.
_PROPAGATE_NON_FINITE = frozenset(
    {"Add", "Sub", "Mul", "Sum", "MatMul", "Gemm", "Conv", LINEAR.name}
    | {"LayerNormalization", "RMSNormalization"}
)

Inputs = Mapping[str, Array | NDArray[Any]]
_NodeCallback = Callable[[Node], None]


class Evaluation(NamedTuple):
    """An `Evaluation` holds a graph's outputs, and the checks to read once its kernels have run."""

    outputs: list[Array]
    checks: list[DeferredCheck]
    # These are the float32 sums of 16-bit results. If any sum is not finite, call
    # `Evaluator.check_overflow`.
    sums: Array


def filter_order(backend: Backend, weights: Array | NDArray[Any]) -> Shape:
    """Return the axis order for a filter. A GPU's tensor cores need 16-bit data channels-last."""
    order = tuple(range(weights.ndim))
    last = backend.gpu is not None and weights.dtype.itemsize == 2 and weights.ndim in (4, 5)
    return (0, *order[2:], 1) if last else order


def _summed_values(graph: Graph) -> set[int]:
    """Return the values that may overflow, except those whose overflow a later sum would show."""
    consumers = graph.consumers()

    def shows_overflow(consumer: Node | None) -> bool:
        if consumer is None or consumer.op.name not in _PROPAGATE_NON_FINITE:
            return False
        return may_overflow(consumer.op.name, graph.dtypes[consumer.outputs[0]])

    return {
        value
        for node in graph.nodes
        for value in node.outputs
        if may_overflow(node.op.name, graph.dtypes[value])
        and not all(map(shows_overflow, consumers[value]))
    }


class _Pass:
    """A `_Pass` holds the values of one pass over a graph, and waits for each check at once."""

    def __init__(self, evaluator: "Evaluator") -> None:
        self._graph, self._placement, self._backend, self._weights = evaluator
        self._required, self._optional = Budget(*_REQUIRED_BUDGET), Budget(*_OPTIONAL_BUDGET)
        self._host = {value: self._graph.constants[value] for value in self._placement.on_host}
        self._device = dict(self._weights)

    def _check_input(self, converted: Array, given: Array) -> None:
        raise_on_overflow(converted, given)

    def _run_op(self, node: Node, inputs: list[Any]) -> tuple[Array, ...]:
        return run_checked(node.op, inputs, node.attributes)

    def _set_input(self, value: int, port: Port, given: Array | NDArray[Any]) -> None:
        if not isinstance(given, Array):
            self._host[value] = given
        elif given.dtype == port.dtype:
            self._device[value] = given
        else:
            unique = without_repeats(given)
            converted = unique.astype(port.dtype)
            if may_overflow("Cast", port.dtype):
                with error_context(f"input {brief(port.name)}"):
                    self._check_input(converted, unique)
            self._device[value] = converted.broadcast_to(given.shape)

    def _on_device(self, value: int) -> Array:
        if value not in self._device:
            self._device[value] = to_backend(self._backend, self._host[value])
        return self._device[value]

    def _shape(self, value: int) -> Shape:
        return (self._host[value] if value in self._host else self._device[value]).shape

    def _host_step(self, node: Node) -> list[NDArray[Any]] | None:
        if shape_op := SHAPE_OPS.get(node.op.name):
            return [shape_op(self._shape(node.reads[0]), **node.attributes)]
        if node not in self._placement.static or not all(each in self._host for each in node.reads):
            return None
        inputs = [None if each is None else self._host[each] for each in node.inputs]
        if node in self._placement.required:
            return self._required.run(node, inputs)
        with contextlib.suppress(OverBudget):
            return self._optional.run(node, inputs)
        return None

    def _device_step(self, node: Node) -> tuple[Array, ...]:
        inputs: list[Any] = []
        for at, value in enumerate(node.inputs):
            if value is None:
                inputs.append(None)
            elif at not in node.op.on_host:
                inputs.append(self._on_device(value))
            elif value in self._host:
                self._required.spend(self._host[value].size)
                inputs.append(self._host[value])
            else:
                inputs.append(self._device[value])
        if node.op.name == "Conv" and node.inputs[1] in self._weights:
            x, weights = inputs[:2]
            # Otherwise the convolution would copy the weights into the axis order of x on every
            # run.
            if x.ndim == weights.ndim:
                inputs[0] = windows.in_order(x, filter_order(self._backend, weights))
        return self._run_op(node, inputs)

    def _step(self, node: Node) -> None:
        try:
            if (results := self._host_step(node)) is not None:
                self._host.update(zip(node.outputs, results, strict=False))
            else:
                self._device.update(zip(node.outputs, self._device_step(node), strict=False))
        except OverBudget:
            raise InvalidRequest(
                f"{node.op.name}: the model's work on shapes and indices is over the limit "
                f"of {_REQUIRED_BUDGET[0]:,} values or {_REQUIRED_BUDGET[1] >> 20} MiB"
            ) from None

    def run(self, inputs: Inputs, on_empty: _NodeCallback | None = None) -> list[Array]:
        """Run every node, free each value after its last use, and return the graph's outputs."""
        graph = self._graph
        for value, port in graph.inputs.items():
            self._set_input(value, port, inputs[port.name])
        last_uses = {value: node for node in graph.nodes for value in (*node.reads, *node.outputs)}
        kept = {value for value, _ in graph.outputs}
        for node in graph.nodes:
            check_cancelled()
            with error_context(node.label):
                self._step(node)
            if on_empty and any(0 in self._shape(value) for value in node.outputs):
                on_empty(node)
            for value in (*node.reads, *node.outputs):
                if last_uses[value] is node and value not in kept:
                    self._host.pop(value, None)
                    self._device.pop(value, None)
        return [self._on_device(value) for value, _ in graph.outputs]


class _DeferredPass(_Pass):
    """A `_DeferredPass` never waits. It leaves checks and sums for its caller to read later."""

    def __init__(self, evaluator: "Evaluator") -> None:
        super().__init__(evaluator)
        self.checks: list[DeferredCheck] = []
        self._summed = _summed_values(self._graph)
        input_sums = sum(may_overflow("Cast", port.dtype) for port in self._graph.inputs.values())
        self.sums = empty(self._backend, (len(self._summed) + input_sums,), FLOAT32)
        self.sums_used = 0

    def _add_sum(self, x: Array) -> None:
        """Sum an array, which takes one kernel. The sum is finite only if every value is finite."""
        if x.size:
            total = self.sums[self.sums_used].reshape((1,) * x.ndim)
            self._backend.kernels.reduce(ReduceOp.sum, total._view, x._view)
            self.sums_used += 1

    def _check_input(self, converted: Array, given: Array) -> None:
        self._add_sum(converted)

    def _run_op(self, node: Node, inputs: list[Any]) -> tuple[Array, ...]:
        with deferred_checks() as checks:
            outputs = node.op.run(inputs, node.attributes)
        prefix = f"{node.label}, {node.op.name}: "
        self.checks += [DeferredCheck(c.failed, with_prefix(prefix, c.error)) for c in checks]
        for value, output in zip(node.outputs, outputs, strict=False):
            if value in self._summed:
                self._add_sum(output)
        return outputs


class Evaluator(NamedTuple):
    """An `Evaluator` runs a graph whose weights have been uploaded to a backend."""

    graph: Graph
    placement: Placement
    backend: Backend
    weights: dict[int, Array]

    def with_backend(self, backend: Backend) -> "Evaluator":
        """Return an evaluator of the same weights on a dry-run, recording or sliced backend."""
        weights = {
            value: placeholder(backend, each.shape, each.dtype, each._view[4])
            if backend.is_dry_run
            else Array(backend, each._view)
            for value, each in self.weights.items()
        }
        return Evaluator(self.graph, self.placement, backend, weights)

    def evaluate(self, inputs: Inputs, on_empty: _NodeCallback | None = None) -> Evaluation:
        """Run the graph without waiting for the device.

        Inputs that decide shapes must be NumPy arrays. Only float inputs may differ from their
        declared dtype. `on_empty` is called for each node that has an empty result.
        """
        deferred = _DeferredPass(self)
        outputs = deferred.run(inputs, on_empty)
        return Evaluation(outputs, deferred.checks, deferred.sums[: deferred.sums_used])

    def check_overflow(self, inputs: Inputs) -> None:
        """Run the graph again, checking each node, and raise for the first value that overflows."""
        backend = sliced(self.backend)
        _Pass(self.with_backend(backend)).run(
            {name: rebound(each, backend) for name, each in inputs.items()}
        )
