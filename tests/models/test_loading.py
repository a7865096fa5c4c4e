"""These tests check which sources `load_model` accepts, and its errors for the others."""

import gzip
import io
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from run_support import error_message

import hotrows
from hotrows import InvalidRequest
from hotrows._files import onnx_file

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
W = np.arange(6, dtype=np.float32).reshape(3, 2)
B = np.array([10, 20], np.float32)


def affine(weight=W, bias=B):
    """Return a model whose weight is an initializer, and whose bias is in a node."""
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(bias, "b")),
        helper.make_node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", extent])
        for name, extent in zip("xy", weight.shape, strict=True)
    )
    graph = helper.make_graph(nodes, "affine", [x], [y], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def is_affine(model):
    return model.run({"x": X})["y"].tolist() == (X @ W + B).tolist()


@pytest.fixture
def split(tmp_path):
    """Return the path of a model whose weights are in m.onnx.data."""
    (folder := tmp_path / "model").mkdir()
    apart = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(affine(), folder / "m.onnx", location="m.onnx.data", **apart)
    return folder / "m.onnx"


def redirect(path, **entries):
    """Edit the weight's external_data entries. None removes an entry."""
    model = onnx.load(path, load_external_data=False)
    said = model.graph.initializer[0].external_data
    entries = {each.key: each.value for each in said} | entries
    del said[:]
    for key, value in entries.items():
        if value is not None:
            said.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def test_every_kind_of_source(local, tmp_path, split):
    data = affine().SerializeToString()
    (whole := tmp_path / "whole.onnx").write_bytes(data)
    program = type("ONNXProgram", (), {"model_proto": affine()})()
    for source in (whole, str(whole), split, data, memoryview(data), affine(), program):
        assert is_affine(local.load_model("m", source, replace=True))


def test_a_model_is_uploaded_in_many_messages(holdable):
    weight = np.random.default_rng(0).standard_normal((3, 600_000), np.float32)
    model = affine(weight, np.zeros(600_000, np.float32))
    model.graph.node.append(helper.make_node("ReduceMax", ["y"], ["top"], axes=[1], keepdims=0))
    top = helper.make_tensor_value_info("top", onnx.TensorProto.FLOAT, ["batch"])
    model.graph.output[0].CopyFrom(top)
    with hotrows.connect(holdable.address) as db:  # This server limits messages to 1 MiB.
        out = db.load_model("m", model).run({"x": np.eye(3, dtype=np.float32)})
    assert out["top"].tolist() == weight.max(axis=1).tolist()


def test_float16_on_request(local):
    full, half = (local.load_model(str(d), affine(), dtype=d) for d in (None, "float16"))
    assert (full.info().dtype, half.info().dtype) == (None, "float16")
    assert 2 * half.info().device_bytes == full.info().device_bytes and is_affine(half)
    with pytest.raises(InvalidRequest, match="dtype must be .*, not 'int8'"):
        local.load_model("m", affine(), dtype="int8")


def test_missing_weights_are_named(local, split):
    os.unlink(f"{split}.data")
    assert f"{split}.data, which is missing" in error_message(local, split)


def test_weights_that_are_cut_short_are_named(local, split):
    os.truncate(f"{split}.data", 20)
    assert f"{split}.data is cut short, or is another model's: it has 20" in error_message(
        local, split
    )


def test_bytes_have_no_folder_to_find_weights_in(local, split, monkeypatch):
    monkeypatch.chdir(split.parent)
    for source in (split.read_bytes(), onnx.load(split, load_external_data=False)):
        assert "its weights are in 'm.onnx.data'; pass the path" in error_message(local, source)
    assert is_affine(local.load_model("m", "m.onnx"))


def test_weights_may_not_be_outside_the_models_folder(local, split, tmp_path):
    (outside := tmp_path / "model2.data").write_bytes(W.tobytes())
    (split.parent / "link").symlink_to(outside)
    for location in ("../model2.data", "a/../../model2.data", outside, "link"):
        redirect(split, location=location, offset=0)
        assert "leads out of the model's folder" in error_message(local, split)


def test_weights_in_a_folder_below_with_no_offset_or_length(local, split):
    (split.parent / "weights").mkdir()
    (split.parent / "weights/w").write_bytes(W.tobytes())
    redirect(split, location="weights/w", offset=None, length=None)
    assert is_affine(local.load_model("m", split))


def test_both_files_may_be_links_into_a_cache(local, split, tmp_path):
    for name in ("m.onnx", "m.onnx.data"):
        (tmp_path / name).symlink_to(split.with_name(name))
    (linked := tmp_path / "revision").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        (tmp_path / name).rename(linked / name)
    assert is_affine(local.load_model("m", linked / "m.onnx"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": None}, "in a file named ''"),
        ({"location": "a\0b"}, "in a file named"),
        ({"offset": -4}, "no valid offset and length"),
        ({"length": "many"}, "no valid offset and length"),
        ({"offset": 2**70}, "is cut short"),
    ],
)
def test_a_bad_reference_to_weights(local, split, entries, message):
    redirect(split, **entries)
    assert message in error_message(local, split)


def test_a_model_that_is_exported_again_during_its_load(local, split, monkeypatch):
    def export_first(outside):
        split.with_name("m.onnx.data").write_bytes(bytes(100))
        bring_in(outside)

    bring_in = onnx_file._bring_in
    monkeypatch.setattr(onnx_file, "_bring_in", export_first)
    assert "it changed while it was being loaded" in error_message(local, split)


def test_the_size_is_checked_before_anything_large_is_read(local, split, monkeypatch):
    monkeypatch.setattr(onnx_file, "_bring_in", None)
    os.truncate(f"{split}.data", 1 << 40)  # The file is sparse.
    redirect(split, offset=0, length=1 << 40)
    assert "with its weights, it takes 1,099,511," in error_message(local, split)
    os.truncate(split, 1 << 40)
    assert "it takes 1,099,511,627,776 bytes, over the limit of 1 GiB" in error_message(
        local, split
    )


def test_files_that_are_not_models_are_rejected(local, tmp_path):
    data, path = affine().SerializeToString(), tmp_path / "m.onnx"
    assert "No such file" in error_message(local, path)
    assert "it is a folder" in error_message(local, tmp_path)
    assert "not a numpy.ndarray" in error_message(local, W)
    assert "not None; with dynamo=False" in error_message(local, None)
    assert error_message(local, 3).endswith("not an int")
    for contents, message in {
        b"": "it is empty",
        data[:-30]: "it is not an ONNX model, or is damaged or cut short",
        b"id,x\n1,2\n": "it is not an ONNX model",
        b"PK\x03\x04" + bytes(99): "it is a zip archive",
        gzip.compress(data): "it is gzipped",
        b"version https://git-lfs.github.com/spec/v1\n": "it is a Git LFS pointer",
    }.items():
        path.write_bytes(contents)
        assert error_message(local, path).startswith(f"{path}: {message}")


def test_only_loading_a_model_needs_onnx():
    code = (
        "import sys; sys.modules['onnx'] = None; import hotrows;"
        "from hotrows._files.onnx_file import read_model; read_model(b'model')"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "InvalidRequest: the model: loading a model needs onnx" in errors


def test_a_file_object_is_read_whole_wherever_it_stands(local, tmp_path):
    data, written = affine().SerializeToString(), io.BytesIO()
    written.write(data)
    (path := tmp_path / "m.onnx").write_bytes(data)
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(path, "rb") as file, open(reading, "rb") as pipe:
        for source in (written, written, io.BytesIO(data), file, pipe):
            assert is_affine(local.load_model("m", source, replace=True))


def test_a_file_object_that_cannot_be_a_model(local, tmp_path, monkeypatch):
    for mode in ("wb", "r"):
        with open(tmp_path / "m.onnx", mode) as file:
            assert "open it with mode 'rb'" in error_message(local, file)
    assert "it is closed" in error_message(local, file)
    assert "it is empty" in error_message(local, io.BytesIO())
    monkeypatch.setattr(onnx_file, "MAX_MODEL_BYTES", 10)
    assert "11 bytes or more, over the limit" in error_message(local, io.BytesIO(bytes(11)))
