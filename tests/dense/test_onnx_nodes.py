"""These tests run ONNX's own node tests for every supported op, by `compute` and as models."""

import contextlib
import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from dense_support import BFLOAT16, wide
from onnx.backend.test.case import node

import hotrows
from hotrows._common.arrays import dense_values, to_host
from hotrows_server._models.load import reader
from hotrows_server._models.load.shape_inference import InferredShapes
from hotrows_server.dense._onnx import OPS
from hotrows_server.dense._onnx.arithmetic import ONNX_DTYPES

# These cases are left out, for the reasons given. docs/compute.md has the same list.
LEFT_OUT = {
    r"cast(like)?_.*(FLOAT[468]|INT[24]).*": "types of 8 bits and fewer are not offered",
    r"cast_FLOAT(16)?_to_DOUBLE": "float64 is not offered",
    r"equal_string(_broadcast)?": "strings are not offered",
    r"identity_(sequence|opt)": "inputs are arrays, not sequences or optionals",
    r"maxpool_with_argmax_2d_precomputed_(pads|strides)": "MaxPool gives no indices",
    r"dropout_random_old": "it is of opset 11",
    r"mod_.*float.*": "Mod takes integers",
    r"training_dropout(_default)?(_mask)?": "nothing is dropped at random",
}
# Earlier versions expect the result that we give.
if np.lib.NumpyVersion(onnx.__version__) >= "1.24.0":
    LEFT_OUT["averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"] = (
        "it counts what a window hangs over the end as padding; torch and onnxruntime do not"
    )


@functools.cache
def all_cases():
    """Import only the supported ops' test modules, since importing them all takes seconds."""
    wanted = {name.lower() for name in OPS} | {"constant", "rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node.__name__}.{module.name}")
    cases = {}
    for case in node._NodeTestCases:
        if "_expanded" not in case.name:
            cases.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return cases


def cases_of(op):
    return [case for case in all_cases()[op] if len(case.model.graph.node) == 1]


def left_out(case):
    return any(re.fullmatch(f"test_{pattern}", case.name) for pattern in LEFT_OUT)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def data_of(case):
    for inputs, outputs in case.data_sets:
        names = [each.name for each in case.model.graph.input]
        yield dict(zip(names, map(as_array, inputs), strict=True)), list(map(as_array, outputs))


def compare(case, results, outputs):
    assert len(results) == len(outputs), case.name
    for ours, theirs in zip(results, outputs, strict=True):
        # Narrow and unsigned integers come back widened, and float64 as float32.
        expected = dense_values("outputs", np.asarray(theirs), to_host)
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), case.name
        # ONNX's test runner uses the same tolerance.
        rtol = max(case.rtol, 2**-6) if ours.dtype == BFLOAT16 else case.rtol
        np.testing.assert_allclose(wide(ours), wide(expected), rtol, case.atol, err_msg=case.name)


def check(db, case):
    (step,) = case.model.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in step.attribute}
    if "num_outputs" in OPS[step.op_type].attributes:
        attributes["num_outputs"] = len(step.output)
    for given, outputs in data_of(case):
        assert all(hasattr(value, "shape") for value in given.values()), case.name
        if "value" in attributes:  # An attribute travels as a number, and an integer is int64.
            attributes["value"] = as_array(attributes["value"]).item()
            outputs = [
                each.astype(np.int64) if each.dtype.kind == "i" else each for each in outputs
            ]
        results = db.compute(step.op_type, *map(given.get, step.input), **attributes)
        results = results if isinstance(results, tuple) else (results,)
        assert len(results) == len(step.output), case.name
        compare(case, [r for r, name in zip(results, step.output, strict=True) if name], outputs)


@pytest.mark.parametrize("op", OPS)
def test_every_case_passes(remote, local, op):
    cases = [case for case in cases_of(op) if not left_out(case)]
    assert cases
    for case in cases:
        check(remote, case)
        check(local, case)


def model_cases(op):
    """Select the cases whose inputs, outputs and opset a model supports."""
    for case in cases_of(op):
        if case.name == "test_dropout_default_old":
            continue
        ports = [*case.model.graph.input, *case.model.graph.output]
        if not left_out(case) and all(p.type.tensor_type.elem_type in ONNX_DTYPES for p in ports):
            yield case


@pytest.mark.parametrize("op", [*OPS, "Constant"])
def test_every_case_passes_as_a_model(local, op, tmp_path):
    cases = list(model_cases(op))
    assert cases
    for case in cases:
        onnx.save(case.model, path := tmp_path / f"{case.name}.onnx")
        model = local.load_model(case.name, path)
        for given, outputs in data_of(case):
            results = model.run(given)
            compare(case, [results[each.name] for each in case.model.graph.output], outputs)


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
        assert theirs <= set(op.attributes) <= theirs | {"tf32", "axes", "num_outputs"}, name


def test_inferred_shapes_agree_with_every_case():
    rng, claimed = np.random.default_rng(0), 0
    for case in (case for op in OPS for case in model_cases(op)):
        graph = reader.read(case.model.SerializeToString())
        ports = dict(graph.inputs)
        given, outputs = next(data_of(case))
        for _ in range(6):
            graph.inputs = {}
            # Make some inputs constants, and declare less of the others' shapes.
            for value, port in ports.items():
                values, chance = np.asarray(given[port.name]), rng.random()
                graph.constants[value] = values
                if chance < 0.6:
                    shape = tuple(n if rng.random() < 0.6 else None for n in values.shape)
                    graph.inputs[value] = port._replace(shape=shape if chance < 0.45 else None)
                    del graph.constants[value]
            shapes = InferredShapes(graph)
            assert shapes.mismatch is None, case.name
            for (value, _), output in zip(graph.outputs, outputs, strict=True):
                inferred, shape = shapes[value], np.shape(output)
                assert inferred.rank in (None, len(shape)), case.name
                for at in range(-len(inferred.axes), 0):
                    assert inferred.axes[at] in (None, shape[at]), case.name
                claimed += inferred.ranked
    assert claimed > 1000
