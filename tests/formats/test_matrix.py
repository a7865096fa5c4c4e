"""These tests load matrices in which one column holds the ids."""

import numpy as np
import pytest
from binary_support import assert_rejected, chunks_of, pairs, table_metadata, write

IDS = [70, 12, 95]
ROWS = np.array([[0.5, 1], [1.5, 1], [2.5, 1]])


@pytest.fixture(params=["npy", "fortran", "npz"])
def save(request, tmp_path):
    def save(matrix):
        with (path := tmp_path / "t").open("wb") as file:
            writer = np.savez_compressed if request.param == "npz" else np.save
            writer(file, np.asfortranarray(matrix) if request.param == "fortran" else matrix)
        return path

    return save


@pytest.mark.parametrize("column", [0, 2])
def test_a_column_like_ids_is_rejected_and_each_suggested_option_works(save, column):
    path = save(matrix := np.insert(ROWS, column, IDS, axis=1))
    assert_rejected(path, f"pass key_column={column}, or key_column=False")
    with chunks_of(1):
        assert pairs(path, key_column=column) == (IDS, ROWS.tolist())
    assert pairs(path, key_column=False) == pairs(path, dim=3) == (None, matrix.tolist())


@pytest.mark.parametrize(
    "matrix", [ROWS, np.arange(6.0).reshape(3, 2), np.c_[IDS, ROWS].astype("f2"), [[7, 0.5]]]
)
def test_other_whole_numbers_are_values(save, matrix):
    assert pairs(save(matrix)) == (None, np.asarray(matrix).tolist())


def test_a_column_of_keys_must_be_exact(save):
    assert_rejected(save(ROWS), "row 0 .*not an integer", key_column=0)
    assert_rejected(save(np.c_[[1, 2**24, 3], ROWS].astype("f4")), "row 1 .*float32", key_column=0)
    assert pairs(save([[2**60 + 1, 5]]), key_column=0) == ([2**60 + 1], [[5]])


def test_an_array_in_memory_has_no_key_column_by_default():
    matrix = np.c_[IDS, ROWS]
    assert pairs(matrix) == (None, matrix.tolist())
    assert pairs(matrix, key_column=0) == (IDS, ROWS.tolist())


@pytest.mark.parametrize("format", ["npy", "safetensors"])
def test_an_export_is_not_checked_for_a_column_of_ids(tmp_path, format):
    matrix = np.c_[IDS, ROWS].astype("f4")
    path = write(tmp_path / f"t.{format}", table_metadata(dim=3, num_rows=3), None, matrix)
    assert pairs(path) == (None, matrix.tolist())
    if format == "npy":
        assert np.load(path, mmap_mode="r").tolist() == matrix.tolist()
