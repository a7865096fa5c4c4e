"""ONNX models that run beside the tables. The SDK's `load_model` is the way in."""

from hotrows_server._models.model import Model
from hotrows_server._models.run.program import Slow
from hotrows_server._models.run.runner import Runner

__all__ = ["Model", "Runner", "Slow"]
