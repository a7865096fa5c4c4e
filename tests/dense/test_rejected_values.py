"""These tests check that arrays and `compute` reject values that would give a wrong result."""

import numpy as np
import pytest

from hotrows import InvalidRequest
from hotrows._common.errors import Reason

BIG = np.float16([[300]])
REFUSED = [
    (("Div", [1, 2], [1, 0]), {}, "Div: an integer is divided by zero"),
    (("Mod", np.int32([1]), np.int32(0)), {}, "Mod: an integer is divided by zero"),
    (("Pow", [0], [-1]), {}, "Pow: .* negative power"),
    (("Pow", [0], [-1.0]), {}, "Pow: .* negative power"),
    (("Pow", [-4], [0.5]), {}, "Pow: .* NaN"),
    (("ReduceMean", np.zeros(0, np.int32)), {}, "ReduceMean: .* by zero"),
    (("ReduceMean", np.zeros(0, np.int64)), {}, "ReduceMean: .* by zero"),
    (("Cast", [np.nan]), {"to": 7}, "Cast: .* cannot become int64"),
    (("CastLike", [2.0**31], np.int32(0)), {}, "CastLike: .* cannot become int32"),
    (("MatMul", BIG, BIG), {}, "MatMul: a value overflows float16"),
    (("Add", np.float16([np.inf, 65504]), np.float16(65504)), {}, "Add: .* overflows float16"),
    (("Cast", [100_000]), {"to": 10}, "Cast: .* overflows float16"),
    (("Cast", [3.4e38]), {"to": 16}, "Cast: .* overflows bfloat16"),
]


def test_compute_rejects_division_by_zero_and_values_out_of_range(db):
    for arguments, attributes, message in REFUSED:
        with pytest.raises(InvalidRequest, match=message):
            db.compute(*arguments, **attributes)
    assert db.compute("Div", np.float16([1]), np.float16(0)).tolist() == [np.inf]
    assert db.compute("Add", np.float16([-65504, -np.inf]), -BIG[0]).tolist() == [-np.inf] * 2
    assert db.compute("Div", np.zeros(0, np.int64), [0]).size == 0
    assert db.compute("Floor", [np.inf, 3e38]).tolist() == [np.inf, np.float32(3e38)]


def test_an_attention_mask_with_one_column_broadcasts(local):
    v = np.float32([0, 3, 6]).reshape(1, 1, 3, 1)
    for mask in np.ones((1, 1, 3, 1), bool), np.zeros((3, 1)):
        np.testing.assert_allclose(local.compute("Attention", v * 0, v, v, mask), 3, 1e-6)


def test_zero_to_a_negative_integer_power_is_rejected_and_changes_nothing(put):
    x = put([2, 0])
    for power in lambda: x**-1, lambda: x ** put([1, -1]), lambda: 0**-x, lambda: x.__ipow__(-1):
        with pytest.raises(InvalidRequest, match="negative power") as caught:
            power()
        assert caught.value.reason == Reason.DIVISION_BY_ZERO
    assert x.tolist() == [2, 0] and (x ** put([-1, 0])).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_float_that_an_integer_cannot_hold_is_rejected(put, dtype):
    for value in np.nan, np.inf, -np.inf, 2.0**31, -(2.0**32):
        with pytest.raises(InvalidRequest, match="cannot become int32") as caught:
            put([1, value], dtype).astype("int32")
        assert caught.value.reason == Reason.VALUE_OUT_OF_RANGE


def test_data_that_overflows_its_dtype_is_rejected(put):
    for values in [65520.0], [-100_000], np.float32([1e5]):
        with pytest.raises(InvalidRequest, match="does not fit in float16"):
            put(values, "float16")
    assert put([65519.0, -np.inf], "float16").tolist() == [65504, -np.inf]


@pytest.mark.parametrize(
    "wrap", [list, np.array, lambda values: pytest.importorskip("torch").tensor(np.array(values))]
)
def test_a_float64_beyond_float32_does_not_become_infinite(db, wrap):
    with pytest.raises(
        InvalidRequest, match=r"fit in float32, but position 2 is -1e\+39"
    ) as caught:
        db.compute("Abs", wrap([np.inf, 1.0, -1e39]))
    assert (caught.value.reason, caught.value.position) == (Reason.VALUE_OUT_OF_RANGE, 2)
    largest = float(np.finfo(np.float32).max)
    assert db.compute("Abs", wrap([-np.inf, largest + 1e30])).tolist() == [np.inf, largest]


def test_an_overflow_in_a_broadcast_array_has_its_position_in_the_whole(local):
    with pytest.raises(InvalidRequest, match="position 4 is 1e"):
        local.compute("Abs", np.broadcast_to([[1.0], [1e39]], (2, 4)))
    with pytest.raises(InvalidRequest, match="position 0 is 1e"):
        local.compute("Abs", 1e39)
