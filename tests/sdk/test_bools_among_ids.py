"""These tests check that a bool among ids is rejected with its position, in any container."""

from collections import deque

import numpy as np
import pytest

from column_support import arrow, pandas, polars
from hotrows import InvalidRequest
from support import make


def tensor(values):
    return pytest.importorskip("torch").tensor(values)


@pytest.mark.parametrize(
    ("build", "at"),
    [
        (lambda: True, 0),
        (lambda: (2, 3, False), 2),
        (lambda: [2, np.True_], 1),
        (lambda: [np.int64(2), True], 1),
        (lambda: [2, np.array(True)], 1),
        (lambda: [2, 2**63, True], 2),
        (lambda: deque([2, True]), 1),
        (lambda: np.array([2, True], object), 1),
        (lambda: np.array([False, True]), 0),
        (lambda: [[2, 3], [2, True]], 3),
        (lambda: [np.array([2, 3]), np.array([True, False])], 2),
        (lambda: [2, tensor(True)], 1),
        (lambda: [tensor([2, 3]), tensor([True, False])], 2),
        (lambda: pandas().Series([2, True]), 1),
        (lambda: pandas().Series([True, False], dtype="boolean"), 0),
        (lambda: pandas().DataFrame({"a": [2, 3], "b": [True, False]}), 1),
        (lambda: polars().DataFrame({"a": [2, 3], "b": [True, False]}), 1),
        (lambda: polars().Series([[True]]), 0),
        (lambda: arrow().table({"a": [2, 3], "b": [True, False]}), 1),
        (lambda: [2, arrow().scalar(True)], 1),
    ],
)
def test_a_bool_is_no_id(local, build, at):
    table, ids = make(local), build()
    for call in (table.lookup, table.pool, lambda ids: table.search([1, 1], exclude=ids)):
        with pytest.raises(InvalidRequest, match="is a bool") as caught:
            call(ids)
        assert (caught.value.reason, caught.value.position) == ("INVALID_REQUEST", at)
    with pytest.raises(InvalidRequest, match="is a bool"):
        table.pool([0, 1, 2], lengths=ids)


@pytest.mark.parametrize(
    "build", [lambda: np.ma.array(1, mask=True), lambda: tensor(True), lambda: np.ma.masked]
)
def test_a_single_id_is_neither_masked_nor_a_bool(local, build):
    table = make(local)
    for call in (table.lookup, table.__contains__, lambda id: table.pool([[1]], padding_id=id)):
        with pytest.raises(InvalidRequest):
            call(build())
