"""These tests check the precision, the size and the limits of int8 tables."""

import numpy as np
import pytest

from hotrows import InvalidRequest, Normal, Pool, Put, Uniform, Update
from support import same_bits

LAYOUTS = {
    "dense": {"num_rows": 300},
    "keyed": {},
    "host": {"num_rows": 300, "placement": "host", "cache_bytes": 20_000},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [1, 2, 7, 12, 128, 1027])
def test_a_value_is_within_half_a_step_of_its_rows_range(db, layout, dim):
    rng = np.random.default_rng(dim)
    values = (rng.normal(2, size=(300, dim)) * 10.0 ** rng.integers(-20, 20, (300, 1))).astype("f4")
    table = db.create_table("t", dim=dim, dtype="int8", **LAYOUTS[layout])
    table.put(np.arange(600) % 300, np.concatenate([values[::-1], values]))
    rows = table[range(300)]
    bound = np.ptp(values, axis=1) / 510 + np.abs(values).max(1) * 1e-6
    assert (np.abs(rows - values) <= bound[:, None]).all()
    assert same_bits(table.to_numpy()[1], rows)
    bags = rng.integers(300, size=(9, 19))
    assert same_bits(table.pool(bags).rows, sum(rows[column] for column in bags.T))
    assert same_bits(table.pool(bags, mode="max").rows, rows[bags].max(1))


def test_a_row_takes_a_byte_a_value_and_eight_more(db):
    assert db.create_table("t", dim=128, num_rows=10, dtype=np.int8).info().row_bytes == 1360


def test_rows_that_are_exact(db):
    rows = [[0, 0, 0], [-7.5, -7.5, -7.5], [0, 255, 17], [-(2.0**126), 2.0**126, 2.0**126]]
    table = db.create_table("t", dim=3, num_rows=5, dtype="int8")
    table.put(range(4), rows)
    np.testing.assert_allclose(table[range(5)], [*rows, [0, 0, 0]], rtol=2e-7)
    table.put([0], np.float16([[1, 256, 2]]))
    assert table.lookup([0], dtype="float16").rows.tolist() == [[1, 256, 2]]


@pytest.mark.parametrize(("init", "span"), [(Normal(2, 1), 2 * 2 * 5.77), (Uniform(-1, 3, 1), 4)])
def test_initial_rows_are_near_a_float_tables(db, init, span):
    exact, coded = (
        db.create_table(dtype, dim=13, num_rows=500, dtype=dtype, init=init).to_numpy()[1]
        for dtype in ("float32", "int8")
    )
    assert np.abs(coded - exact).max() <= span / 509


def test_what_an_int8_table_rejects(db):
    table = db.create_table("t", dim=2, num_rows=2, dtype="int8")
    for op, message in (
        (Update("t", [0], [[1, 1]]), "int8 table cannot be updated, since most steps are smaller"),
        (Pool("t", [[0]]).backward([[1, 1]]), "int8 table cannot be updated"),
        (Put("t", [0], [[1, np.inf]]), "non-finite value"),
        (Put("t", [0], [[1, 2e38]]), "out of range for int8"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            db.write([op])
    with pytest.raises(InvalidRequest, match="dtype must be 'float32', 'float16' or 'bfloat16'"):
        table.lookup([0], dtype="int8")
    assert not table[[0, 1]].any()
