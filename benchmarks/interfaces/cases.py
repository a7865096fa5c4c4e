"""This module lists the calls that the `calls` benchmark times, and creates what they use.

To add a call, add a `Case` to `all_cases`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import hotrows
from hotrows import Features, Lookup, Stack

ROWS, DIM = 250_000, 64
FIELDS, FIELD_ROWS = [f"field{i}" for i in range(26)], 10_000
WORDS, SEARCHED_ROWS, DLRM_NUMBERS = 50_000, 100_000, 13
SETS = 8  # A case rotates through this many sets of arguments.

ONE_LOOKUP, INTEGERS, STRINGS = "lookup of 1", "lookup of 1,024", "lookup of 1,024 strings"
SEPARATE_OPS, ONE_FEATURES = "26 tables, separate ops", "Features of 26 x 1"


class Handles(NamedTuple):
    """`Handles` holds a blocking or asyncio client, with its tables and its model."""

    db: Any
    rows: Any  # No case changes this table, so every server has the same rows in it.
    words: Any
    searched: Any
    trained: Any
    keyed: Any
    dlrm: Any


class Write(NamedTuple):
    """A `Write` says how to check a case that changes the rows of its first argument's ids."""

    table: str
    # This takes the rows before the write, and then the case's other arguments.
    expected: Callable[..., Any]


class Case(NamedTuple):
    """A `Case` is one kind of call at one size."""

    name: str
    # This takes the handles, and then the arguments.
    send: Callable[..., Any]
    # This draws arguments, whose size is also what the bare socket sends.
    draw: Callable[[], tuple[Any, ...]]
    write: Write | None = None
    # This runs before each call, with the same arguments, and is not timed.
    prepare: Callable[..., Any] | None = None

    @property
    def needs_model(self) -> bool:
        return self.name.startswith("DLRM")

    def argument_sets(self, count: int = SETS) -> list[tuple[Any, ...]]:
        return [self.draw() for _ in range(count)]


_rng = np.random.default_rng(0)


def _ids(*shape: int, below: int = ROWS) -> NDArray[np.int64]:
    return _rng.integers(below, size=shape)


def _floats(*shape: int) -> NDArray[np.float32]:
    return _rng.standard_normal(shape, np.float32)


def _field_ids(batch: int) -> NDArray[np.int64]:
    return _ids(len(FIELDS), batch, below=FIELD_ROWS)


def _lookups(ids: Any) -> list[Lookup]:
    return list(map(Lookup, FIELDS, ids))


def _words(numbers: Any) -> list[str]:
    return [f"sku-{number}" for number in numbers]


def _distinct_ids(count: int) -> NDArray[np.int64]:
    return _rng.choice(ROWS, count, replace=False)


def lookup(count: int) -> Case:
    return Case(f"lookup of {count:,}", lambda h, ids: h.rows.lookup(ids), lambda: (_ids(count),))


def _pool(bags: int, size: int) -> Case:
    name = f"pool of {bags:,} x {size}"
    return Case(name, lambda h, ids: h.rows.pool(ids), lambda: (_ids(bags, size),))


def _features(batch: int) -> Case:
    name = f"Features of {len(FIELDS)} x {batch:,}"
    return Case(name, lambda h, x: h.db.read([Features(FIELDS, x)]), lambda: (_field_ids(batch),))


def put(count: int) -> Case:
    return Case(
        f"put of {count:,}",
        lambda h, ids, rows: h.trained.put(ids, rows),
        lambda: (_distinct_ids(count), _floats(count, DIM)),
        Write("trained", lambda _, rows: rows),
    )


def _update(count: int) -> Case:
    return put(count)._replace(
        name=f"update of {count:,}",
        send=lambda h, ids, gradients: h.trained.update(ids, gradients),
        write=Write("trained", np.subtract),
    )


def _delete(count: int) -> Case:
    ones = np.ones((count, DIM), np.float32)
    return Case(
        f"delete of {count:,}",
        lambda h, ids: h.keyed.delete(ids),
        lambda: (_distinct_ids(count),),
        Write("keyed", np.zeros_like),
        prepare=lambda h, ids: h.keyed.put(ids, ones),
    )


def _search(queries: int, k: int) -> Case:
    name = f"search, {queries} x top {k}"
    return Case(name, lambda h, x: h.searched.search(x, k=k), lambda: (_floats(queries, DIM),))


def _dlrm(batch: int) -> Case:
    return Case(
        f"DLRM, batch {batch}",
        lambda h, dense, ids: h.dlrm.run({"dense": dense, "sparse": Stack(_lookups(ids))}),
        lambda: (_floats(batch, DLRM_NUMBERS), list(_field_ids(batch))),
    )


def _compute(rows: int) -> Case:
    name = f"compute of {rows * DIM:,}"
    return Case(name, lambda h, x: h.db.compute("Relu", x), lambda: (_floats(rows, DIM),))


def all_cases() -> list[Case]:
    return [
        *map(lookup, (1, 64, 1024, 16_384)),
        Case(STRINGS, lambda h, x: h.words.lookup(x), lambda: (_words(_ids(1024, below=WORDS)),)),
        _pool(1, 50),
        _pool(1024, 50),
        Case(SEPARATE_OPS, lambda h, x: h.db.read(_lookups(x)), lambda: (list(_field_ids(1)),)),
        *map(_features, (1, 512)),
        *map(put, (1, 1024)),
        *map(_update, (64, 1024, 16_384)),
        *map(_delete, (1, 1024)),
        _search(1, 10),
        _search(64, 100),
        *map(_dlrm, (1, 100, 512)),
        *map(_compute, (1, 4096)),
    ]


def create_tables(db: hotrows.Client) -> None:
    normal = hotrows.Normal(std=0.3)
    db.create_table("rows", dim=DIM, num_rows=ROWS, init=normal)
    db.create_table("searched", dim=DIM, num_rows=SEARCHED_ROWS, dtype="float16", init=normal)
    db.create_table("trained", dim=DIM, num_rows=ROWS, init=normal, optimizer=hotrows.SGD(lr=1))
    db.create_table("keyed", dim=DIM)
    words = db.create_table("words", dim=DIM, key_type="string")
    words.put(_words(range(WORDS)), db.table("rows")[np.arange(WORDS)])
    for name in FIELDS:
        db.create_table(name, dim=DIM, num_rows=FIELD_ROWS, init=normal)


async def resolved(result: Any) -> Any:
    """Return the result of a call on either the blocking or the asyncio client."""
    return await result if inspect.isawaitable(result) else result


async def open_handles(db: Any) -> Handles:
    await resolved(db.wait_ready())
    tables = [await resolved(db.table(name)) for name in Handles._fields[1:-1]]
    models = [await resolved(db.model(name)) for name in await resolved(db.models())]
    return Handles._make([db, *tables, models[0] if models else None])


def arrays_in(value: Any) -> list[NDArray[Any]]:
    """Return the data in a call's arguments or result. A write's result is its version."""
    if isinstance(value, hotrows.ReadResult):
        return [value.rows]
    if isinstance(value, hotrows.SearchResult):
        return [value.keys, value.scores]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [array for part in value for array in arrays_in(part)]
    return [np.asarray(value.encode() if isinstance(value, str) else value)]


async def checked_call(case: Case, handles: Handles, arguments: tuple[Any, ...]) -> Any:
    """Make one call, and return its result. If it is a write, check its effect against NumPy."""
    if case.prepare:
        await resolved(case.prepare(handles, *arguments))
    if case.write is None:
        return await resolved(case.send(handles, *arguments))
    table, (ids, *others) = getattr(handles, case.write.table), arguments
    before = (await resolved(table.lookup(ids))).rows
    version = await resolved(case.send(handles, *arguments))
    after = (await resolved(table.lookup(ids))).rows
    assert not np.array_equal(after, before), f"{case.name} changed nothing"
    np.testing.assert_allclose(after, case.write.expected(before, *others), 1e-6, 1e-6)
    return version
