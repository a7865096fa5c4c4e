"""This package runs ONNX models and single ONNX ops on the device that holds the tables.

`load` turns a file into an optimised graph, once. `run` compiles that graph for each set of input
shapes and replays it. `compute` runs one op.
"""

from hotrows_server._models.model import Model
from hotrows_server._models.run.runner import Runner

__all__ = ["Model", "Runner"]
