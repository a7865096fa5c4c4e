"""This module defines `Model`, a loaded model whose weights are on the device."""

from collections import Counter

from hotrows import OutOfMemory
from hotrows._common.dtypes import CODES, DENSE_CODES
from hotrows._common.formatting import format_bytes
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._models.graph import Port
from hotrows_server._models.load.pipeline import PreparedModel
from hotrows_server._native import HEADROOM_BYTES


def _port(port: Port) -> pb.ModelInfo.Port:
    message = pb.ModelInfo.Port(name=port.name, any_shape=port.shape is None)
    message.dtype = CODES[port.dtype]  # type: ignore[assignment]
    for axis in port.shape or ():
        if isinstance(axis, str):
            message.shape.add(name=axis)
        else:
            message.shape.add(extent=axis)
    return message


class Model:
    """A `Model` is a named ONNX model that is ready to run.

    The constructor raises InvalidRequest if the model cannot run, and OutOfMemory if its weights do
    not fit.
    """

    def __init__(self, name: str, data: bytes, dtype: str | None, compute: ComputeRunner) -> None:
        self.name, self.dtype = name, dtype
        prepared = PreparedModel(data, dtype)
        self.inputs, self.outputs = prepared.inputs, prepared.outputs
        self.host_inputs, self.nbytes = prepared.host_inputs, prepared.nbytes
        self._ops = Counter(prepared.ops)
        backend = compute.backend
        free = compute.engine.memory()[0]
        if self.nbytes > free - HEADROOM_BYTES // 2:
            raise OutOfMemory(
                f"model '{name}' does not fit: its weights need {format_bytes(self.nbytes)}, and "
                f"{backend.name} has {format_bytes(free)} free, of which requests keep "
                f"{format_bytes(HEADROOM_BYTES // 2)}; load it with dtype='float16', or "
                "drop a table or a model"
            )
        self.evaluator = prepared.upload(backend)

    def info(self) -> pb.ModelInfo:
        return pb.ModelInfo(
            name=self.name,
            dtype=DENSE_CODES.get(self.dtype, pb.DTYPE_UNSPECIFIED),  # type: ignore[arg-type]
            inputs=map(_port, self.inputs),
            outputs=map(_port, self.outputs),
            ops=self._ops,
            device_bytes=self.nbytes,
        )
