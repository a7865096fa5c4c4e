"""This module builds small models from ONNX's text syntax, and runs them directly on a backend."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from hotrows_server._models.load.pipeline import PreparedModel
from hotrows_server.dense._array import upload
from hotrows_server.dense._backends import Backend, backend_of


def model(text, opset=20, **weights):
    """`text` is a graph without its name, and any functions of the domain `local` after it."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph '
    parsed = onnx.parser.parse_model(head + text)
    for name, values in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return parsed


def prepare(proto, dtype=None):
    return PreparedModel(proto.SerializeToString(), dtype)


def evaluate(loaded, evaluator, backend, inputs):
    given = {
        name: np.asarray(values)
        if name in loaded.host_inputs
        else upload(backend, np.asarray(values))
        for name, values in inputs.items()
    }
    outputs, checks, sums = evaluator.evaluate(given)
    if not np.isfinite(sums.numpy()).all():
        evaluator.check_overflow(given)
    for failed, error in checks:
        if failed:
            raise error
    return [each.numpy() for each in outputs]


def run(loaded, device, **inputs):
    backend = backend_of(device)
    return evaluate(loaded, loaded.upload(backend), backend, inputs)


def reference(source, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"]).run(None, inputs)


class Spy:
    """A `Spy` records the kernels that are called, with their arguments."""

    def __init__(self, device):
        self._real, self.calls = backend_of(device), []
        self.backend = Backend(self._real.name, self, self._real.gpu)

    def __getattr__(self, name):
        def call(*arguments):
            done = getattr(self._real.kernels, name)(*arguments)
            if done is not False and name not in ("allocate", "upload", "missing"):
                self.calls.append((name, arguments))
            return done

        return call


def launches(loaded, device, **inputs):
    """Return the calls of one evaluation."""
    spy = Spy(device)
    evaluator = loaded.upload(backend_of(device)).with_backend(spy.backend)
    evaluator.evaluate({name: upload(spy.backend, values) for name, values in inputs.items()})
    return spy.calls
