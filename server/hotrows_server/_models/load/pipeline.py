"""This module runs the passes that turn an ONNX file into a validated and optimised graph."""

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOATS, float_code
from hotrows._common.errors import Reason
from hotrows_server._models import placement
from hotrows_server._models.evaluator import Evaluator, filter_order
from hotrows_server._models.graph import Node, Port
from hotrows_server._models.host_eval import placeholder, to_backend, without_repeats
from hotrows_server._models.load import masks, mixed_precision, optimiser, where_checks
from hotrows_server._models.load.shape_inference import InferredShapes
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits
from hotrows_server.dense._errors import with_prefix

# A probe is a dry run with made-up input sizes, which finds a model that can never run.
_PROBE_LIMITS = DryRunLimits(1 << 30, 1 << 62, 1 << 62)
_PROBE_EXTENTS = (2, 1, 840)  # The last is divisible by every number up to 8.


class PreparedModel:
    """A `PreparedModel` is an optimised graph whose weights are still in host memory.

    The constructor raises InvalidRequest for a model that cannot run.
    """

    def __init__(self, data: bytes, dtype: str | None = None) -> None:
        # This import is lazy because onnx is slow to load.
        from hotrows_server._models.load import reader

        narrow = None if dtype is None else FLOATS[float_code(dtype)]
        graph = self._graph = reader.read(data)
        graph.prune()
        # Shapes are inferred twice. Before optimisation, an error names the file's own ops.
        # Afterwards, more constants are known.
        mismatch = InferredShapes(graph).mismatch
        where_checks.check_only_kept_values(graph)
        optimiser.optimise(graph)
        mismatch = mismatch or InferredShapes(graph).mismatch
        if narrow is not None:
            mixed_precision.autocast(graph, narrow, placement.plan_placement(graph).static)
        masks.widen_masking(graph)
        self._placement = placement.plan_placement(graph)
        self.inputs: tuple[Port, ...] = tuple(graph.inputs.values())
        self.outputs: tuple[Port, ...] = tuple(port for _, port in graph.outputs)
        # The values of these inputs decide shapes.
        self.host_inputs = {graph.inputs[each].name for each in self._placement.host_inputs}
        self.ops = [node.op.name for node in graph.nodes]
        self.nbytes = sum(
            without_repeats(graph.constants[each]).nbytes for each in self._placement.on_device
        )
        self._check_runnable(mismatch)

    def _probe(self, extent: int) -> InvalidRequest | None:
        """Dry-run the model with each dynamic axis at this extent, and return the error, if any."""
        dry = Backend("dry", device := DryRunDevice(_PROBE_LIMITS))
        constants = self._graph.constants
        weights = {
            value: placeholder(dry, constants[value].shape, constants[value].dtype)
            for value in self._placement.on_device
        }
        evaluator = Evaluator(self._graph, self._placement, dry, weights)
        empty_nodes: list[Node] = []
        try:
            inputs = {}
            for name, dtype, declared in self.inputs:
                shape = tuple(n if isinstance(n, int) else extent for n in declared or ())
                inputs[name] = placeholder(dry, shape, dtype)
            evaluator.evaluate(inputs, on_empty=empty_nodes.append)
        except InvalidRequest as error:
            if device.out_of_memory:  # A real run may have smaller inputs, or a higher limit.
                return None
            varies = any(not isinstance(n, int) for port in self.inputs for n in port.shape or ())
            # An empty slice or a bad value can fail in the same way at every probed size and yet
            # succeed at another. Naming the size makes the errors differ, so that the model is
            # accepted.
            bad_value = error.reason in (Reason.DIVISION_BY_ZERO, Reason.VALUE_OUT_OF_RANGE)
            if varies and (empty_nodes or bad_value):
                return with_prefix(f"at size {extent}, ", error)
            return error
        return None

    def _check_runnable(self, mismatch: str | None) -> None:
        """Reject a model that has a shape mismatch, or has the same error at every probed size.

        Different errors prove nothing, because the model may need a size that was not probed.
        """
        if not self.host_inputs and all(port.shape is not None for port in self.inputs):
            first, *others = _PROBE_EXTENTS
            if (error := self._probe(first)) is None:
                return
            if all(str(self._probe(each)) == str(error) for each in others):
                raise error
        if mismatch:
            raise InvalidRequest(mismatch)

    def upload(self, backend: Backend) -> Evaluator:
        """Upload the weights. This can be called only once, because it frees the host's copies."""
        graph = self._graph
        filters = {node.inputs[1] for node in graph.nodes if node.op.name == "Conv"}
        weights: dict[int, Array] = {}
        for value in sorted(self._placement.on_device):
            values = graph.constants[value]
            order = filter_order(backend, values) if value in filters else range(values.ndim)
            weights[value] = to_backend(backend, values.transpose(order)).permute(np.argsort(order))
        graph.constants = {value: graph.constants[value] for value in self._placement.on_host}
        return Evaluator(graph, self._placement, backend, weights)
