"""ONNX's own node tests, through `compute`, for every op that it offers."""

import contextlib
import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from dense_support import wide
from onnx.backend.test.case import node

import hotrows
from hotrows._arrays import dense_values, to_host
from hotrows_server.dense._onnx import OPS

# Each case that is left out, and why. docs/compute.md has the same list.
LEFT_OUT = {
    r"cast_.*(FLOAT[468]|INT[24]).*": "types of 8 bits and fewer are not offered",
    r"cast_FLOAT(16)?_to_DOUBLE": "float64 is not offered",
    r"equal_string(_broadcast)?": "strings are not offered",
    r"identity_(sequence|opt)": "inputs are arrays, not sequences or optionals",
    r"maxpool_with_argmax_2d_precomputed_(pads|strides)": "MaxPool gives no indices",
}
if np.lib.NumpyVersion(onnx.__version__) >= "1.24.0":  # Before that, it expects what we give.
    LEFT_OUT["averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"] = (
        "it counts what a window hangs over the end as padding; torch and onnxruntime do not"
    )


@functools.cache
def all_cases():
    """Importing an op's module makes its cases, and all modules would take several seconds."""
    wanted = {name.lower() for name in OPS}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node.__name__}.{module.name}")
    return [case for case in node._NodeTestCases if not case.name.endswith("_expanded")]


def cases_of(op):
    return [c for c in all_cases() if [each.op_type for each in c.model.graph.node] == [op]]


def left_out(case):
    return any(re.fullmatch(f"test_{pattern}", case.name) for pattern in LEFT_OUT)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(db, case):
    graph = case.model.graph
    (step,) = graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in step.attribute}
    for inputs, outputs in case.data_sets:
        given = {each.name: as_array(v) for each, v in zip(graph.input, inputs, strict=True)}
        assert all(hasattr(value, "shape") for value in given.values()), case.name
        results = db.compute(step.op_type, *map(given.get, step.input), **attributes)
        results = results if isinstance(results, tuple) else (results,)
        assert len(results) == len(outputs), case.name
        for ours, theirs in zip(results, map(as_array, outputs), strict=True):
            # Narrow and unsigned integers come back widened, and float64 as float32.
            expected = dense_values("outputs", np.asarray(theirs), to_host)
            assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), case.name
            np.testing.assert_allclose(
                wide(ours), wide(expected), case.rtol, case.atol, err_msg=case.name
            )


@pytest.mark.parametrize("op", OPS)
def test_every_case_passes(remote, local, op):
    cases = [case for case in cases_of(op) if not left_out(case)]
    assert cases
    for case in cases:
        check(remote, case)
        check(local, case)


def test_nothing_is_left_out_that_would_pass(local):
    cases = [case for op in OPS for case in cases_of(op) if left_out(case)]
    assert cases
    for case in cases:
        with contextlib.suppress(hotrows.InvalidRequest, AssertionError):
            check(local, case)
            pytest.fail(f"{case.name} passes")


def test_ops_have_onnxs_attributes():
    for name, op in OPS.items():
        theirs = set(onnx.defs.get_schema(name).attributes)
        assert theirs <= set(op.attributes) <= theirs | {"tf32", "axes"}, name
