"""These tests load torch checkpoints, and tensors in memory."""

import os
import pickle
import zipfile

import pytest
import torch
from binary_support import ROWS, assert_rejected, chunks_of, pairs, read

WEIGHT = torch.tensor(ROWS)


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save(content):
        path = tmp_path / "pytorch_model.bin"
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip")
        return path

    return save


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_never_runs(tmp_path, save):
    marker = tmp_path / "marker"
    assert_rejected(save({"w": WEIGHT, "x": Marker(marker)}), "disallowed pickled object.*mkdir")
    for protocol in (0, 2, 5):
        (plain := tmp_path / "plain.pt").write_bytes(pickle.dumps(Marker(marker), protocol))
        assert_rejected(plain, "disallowed pickled object")
    assert not marker.exists()


def test_nested_tensors_have_dotted_names(save):
    model = {"users.weight": torch.nn.Parameter(WEIGHT), "items": [{"weight": WEIGHT.T}]}
    model["self"] = model
    path = save({"epoch": 3, "model": model})
    assert_rejected(path, r"'model.users.weight' \(float32 \[3, 2\]\), 'model.items.0.weight'")
    assert pairs(path, tensor="model.users.weight") == (None, ROWS.tolist())
    with chunks_of(1):
        assert pairs(path, tensor="model.items.0.weight") == (None, ROWS.T.tolist())


def test_keys_are_a_tensor_or_a_list(save):
    assert read(save({"w": WEIGHT, "ids": torch.tensor([7, 8, 9]).int()})).keys == [7, 8, 9]
    assert read(save({"w": WEIGHT, "vocab": ["a", "b", "c"]})).keys == ["a", "b", "c"]
    assert_rejected(save({"w": WEIGHT, "vocab": ["a", None, "c"]}), "row 1 .*None")


def test_a_vocabulary_may_be_a_dict(save):
    for vocab in {"c": 2, "a": 0, "b": 1}, {2: "c", 0: "a", 1: "b"}:
        assert read(save({"w": WEIGHT, "vocab": vocab})).keys == ["a", "b", "c"]
    assert_rejected(
        path := save({"w": WEIGHT, "row_of": {9: 2, 7: 0, 8: 1}}), "may or may not be the keys"
    )
    assert read(path, key_column="row_of").keys == [7, 8, 9]
    for vocab in {"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 2}, {0: 1, 1: 2, 2: 0}:
        assert_rejected(path := save({"w": WEIGHT, "vocab": vocab}), "'vocab'.* keys=")
        assert read(path, key_column=False).found.details["left out"] == "'vocab'"
    assert read(save({"w": WEIGHT, "config": {"dim": 2, "rows": 3, "epochs": 9}})).keys is None


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_single_tensor_keeps_its_dtype(save, dtype):
    tensor = WEIGHT.to(getattr(torch, dtype)).requires_grad_()
    for table in read(tensor, keys=torch.arange(3)), read(save(tensor), keys=range(3)):
        assert table.found.dtype == table.rows.dtype.name == dtype.replace("64", "32")
        assert (table.keys, table.rows.tolist()) == ([0, 1, 2], ROWS.tolist())


def test_tensors_that_are_not_plain_numbers_are_rejected(save):
    assert_rejected(save({"w": WEIGHT.double() * 1e38}), "row 1 .*out of range for float32")
    assert_rejected(save({"w": WEIGHT.to_sparse()}), "to_dense")
    assert_rejected(WEIGHT.to(torch.float8_e4m3fn), "float8")
    assert_rejected(WEIGHT.to("meta"), "no values")


def test_a_tensor_with_a_column_of_ids_needs_key_column(save):
    matrix = torch.tensor([[7, 0.5], [9, 1.5]])
    for content in matrix, {"w": matrix}:
        assert_rejected(save(content), "pass key_column=0")
        assert pairs(save(content), key_column=0) == ([7, 9], [[0.5], [1.5]])


def test_a_truncated_checkpoint_is_rejected(save):
    path = save({"w": WEIGHT})
    whole = path.read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 3):
        path.write_bytes(whole[:size])
        assert_rejected(path, "cut short")


def test_archives_are_checked_and_may_be_recompressed(tmp_path):
    torch.save({"w": WEIGHT}, path := tmp_path / "t.pt")
    packed = tmp_path / "packed.pt"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert pairs(packed) == (None, ROWS.tolist())
    path.write_bytes(path.read_bytes().replace(ROWS.tobytes(), (-ROWS).tobytes()))
    assert_rejected(path, "CRC")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": WEIGHT}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert pairs(path) == (None, ROWS.tolist())
