"""This package reads an ONNX model, checks it and optimises its graph."""
