"""An ONNX model, read, checked and optimised, and ready to be placed on a backend."""

from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOATS, float_code
from hotrows._common.errors import Reason
from hotrows_server._models import placement
from hotrows_server._models.evaluator import Evaluator, filter_order
from hotrows_server._models.graph import Port
from hotrows_server._models.host_eval import placeholder, to_backend, unbroadcast_host
from hotrows_server._models.load import masks, mixed_precision, optimiser, where_checks
from hotrows_server._models.load.shape_inference import InferredShapes
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._dry_run import DryRunDevice, Limits
from hotrows_server.dense._value_checks import with_prefix

_PROBE_LIMITS = Limits(1 << 30, 1 << 62, 1 << 62)
_PROBE_EXTENTS = (2, 1, 840)


class _ProbeDevice(DryRunDevice):
    """Notes that a run was refused for its size, which a real one's limits may allow."""

    too_large = False

    def allocate(self, size: int) -> Any:
        self.too_large |= self.allocated + size > _PROBE_LIMITS.peak_bytes
        return super().allocate(size)


class PreparedModel:
    """Raises InvalidRequest for a model that cannot run. It takes host memory alone."""

    def __init__(self, data: bytes, dtype: str | None = None) -> None:
        from hotrows_server._models.load import reader  # It imports onnx, which is slow.

        narrow = None if dtype is None else FLOATS[float_code(dtype)]
        graph = self._graph = reader.read(data)
        graph.prune()
        # Before and after: one has the file's own ops, and the other knows more constants.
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
        # Those whose values decide shapes.
        self.host_inputs = frozenset(
            graph.inputs[each].name for each in self._placement.host_inputs
        )
        self.ops = [node.op.name for node in graph.nodes]
        self.nbytes = sum(
            unbroadcast_host(graph.constants[each]).nbytes for each in self._placement.on_device
        )
        self._check_runnable(mismatch)

    def _probe(self, extent: int) -> InvalidRequest | None:
        """Return why a run fails if each dynamic axis has this extent."""
        dry = Backend("dry", device := _ProbeDevice(_PROBE_LIMITS))
        constants = self._graph.constants
        weights = {
            value: placeholder(dry, constants[value].shape, constants[value].dtype)
            for value in self._placement.on_device
        }
        empties: list[bool] = []
        try:
            inputs = {
                name: placeholder(
                    dry, tuple(n if isinstance(n, int) else extent for n in shape or ()), dtype
                )
                for name, dtype, shape in self.inputs
            }
            Evaluator(self._graph, self._placement, dry, weights).evaluate(
                inputs, lambda: empties.append(True)
            )
        except InvalidRequest as error:
            if device.too_large:
                return None
            varies = any(not isinstance(n, int) for port in self.inputs for n in port.shape or ())
            # An empty slice or a bad value fails alike at every size tried, yet may not at others.
            bad_value = error.reason in (Reason.DIVISION_BY_ZERO, Reason.VALUE_OUT_OF_RANGE)
            if varies and (empties or bad_value):
                return with_prefix(f"at size {extent}, ", error)
            return error
        return None

    def _check_runnable(self, mismatch: str | None) -> None:
        """Refuse a model that fails in the same words at each trial size, or that has a misfit.

        Failing in different words proves nothing, since it may need a size that was not tried.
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
        """Upload the weights, once: the host does not keep its copies."""
        graph = self._graph
        filters = {node.inputs[1] for node in graph.nodes if node.op.name == "Conv"}
        weights: dict[int, Array] = {}
        for value in sorted(self._placement.on_device):
            values = graph.constants[value]
            order = filter_order(backend, values) if value in filters else range(values.ndim)
            weights[value] = to_backend(backend, values.transpose(order)).permute(np.argsort(order))
        graph.constants = {value: graph.constants[value] for value in self._placement.on_host}
        return Evaluator(graph, self._placement, backend, weights)
