"""This module converts a search to the form that a transport sends, and defines its result.

It checks only what the conversion needs. The server validates the rest.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._common import scalars
from hotrows._common.arrays import (
    Array,
    ArrayConverter,
    as_bags,
    flatten,
    to_floats,
    to_host,
    to_keys,
)
from hotrows._common.containers import cells_of, find_unusable, library_of
from hotrows._common.dtypes import INT64
from hotrows._common.errors import InvalidRequest
from hotrows._common.missing_values import KEYS, ROWS, complete
from hotrows._common.ops import Features, Lookup, Pool, Stack
from hotrows._common.planning.plan import Plan, plan_read, with_op_context
from hotrows._common.results import Version
from hotrows._common.strings import starts_with_string
from hotrows.v1 import hotrows_pb2 as pb

Metric = Literal["dot", "cosine", "l2"]

MAX_K = 1024
_METRICS = {"dot": pb.METRIC_DOT, "cosine": pb.METRIC_COSINE, "l2": pb.METRIC_L2}
_NO_KEYS = np.empty(0, INT64)
_BY_KEY = "for the neighbours of a key, give Lookup(table, key)"


@dataclass(frozen=True, eq=False, slots=True)
class SearchResult:
    """A `SearchResult` holds the best rows for each query. The caller owns its arrays."""

    keys: NDArray[Any]
    """The shape is (queries, k), best first. Unused entries are -1, 2**64 - 1 or ""."""
    scores: NDArray[np.float32]
    """The shape is the same. Unused entries are -inf, or inf with the "l2" metric."""
    counts: NDArray[np.int64]
    """For each query, how many of its k entries are used."""
    version: Version
    """The version of the searched rows, and of any rows that were read as queries."""


class SearchPlan(NamedTuple):
    """A `SearchPlan` is one search, with its arrays and options converted for a transport."""

    table: str
    queries: Array | Plan
    k: int
    metric: int
    # This may be a `Strings`. Without `lengths`, it has a row for each query, or is flat for a
    # single query.
    exclude: Array
    lengths: Array | None
    stamp: int = 0


def _reject_non_rows(queries: object) -> None:
    """Give specific errors for likely mistakes, which NumPy would only call non-numeric input."""
    listed = isinstance(queries, list | tuple)
    first = queries[0] if isinstance(queries, list | tuple) and queries else queries
    given = f"a {'list of ' if listed else ''}{type(first).__name__}"
    if starts_with_string(queries):
        raise InvalidRequest(f"queries must be rows, not strings; {_BY_KEY}")
    if isinstance(first, Lookup | Pool):
        raise InvalidRequest(f"queries cannot be {given}; give one Lookup or Pool with all the ids")
    if hasattr(first, "rows") and not library_of(first):  # A polars frame has rows too.
        raise InvalidRequest(
            f"queries cannot be {given}; give its .rows, or one Lookup(table, keys), which is read "
            "on the server"
        )


def _queries(queries: object, to_array: ArrayConverter) -> Array | Plan:
    if isinstance(queries, (Lookup, Pool)):
        try:
            if queries.out is not None:
                raise InvalidRequest("the queries have out=, but their rows stay on the server")
            return plan_read(queries, to_array)
        except InvalidRequest as error:
            raise with_op_context(error, queries, 0) from None
    if isinstance(queries, (Stack, Features)):
        given = "a Stack" if isinstance(queries, Stack) else "Features"
        raise InvalidRequest(
            f"queries cannot be {given}, whose shape is (batch, ops, dim); give an array, a Lookup "
            "or a Pool"
        )
    if type(queries) is not np.ndarray or queries.dtype.kind != "f":
        _reject_non_rows(queries)
    array = to_floats("queries", queries, to_array, ROWS)
    if array.ndim == 0:
        raise InvalidRequest(f"queries must be rows, not one number; {_BY_KEY}")
    return array


def _listed(value: Any) -> Any:
    """Return a set, a view of a dict or a generator as a list, and anything else as it is."""
    if isinstance(value, list | tuple | range | np.ndarray | str | bytes | Mapping):
        return value
    is_array = hasattr(value, "dtype") or hasattr(value, "__array__") or library_of(value)
    return list(value) if isinstance(value, Iterable) and not is_array else value


def _keys_within(value: Any, max_axes: int) -> Array:
    found = to_keys(value, to_host)
    if found.ndim > max_axes:
        raise InvalidRequest(
            "the keys are nested too deep; give a flat list of keys for each query, or a 2-D array"
        )
    return found


def _exclusions(exclude: Any) -> tuple[Array, Array | None]:
    """Return the excluded keys and, if each query has its own list, the lists' lengths."""
    if exclude is None:
        return _NO_KEYS, None
    if type(exclude) is np.ndarray and exclude.dtype is INT64:  # It cannot hide a missing value.
        return _keys_within(exclude, 2), None
    exclude = _listed(exclude)
    if not isinstance(exclude, list | tuple):
        # In a column of lists, a null in place of a whole list excludes nothing, just as None does.
        cells = cells_of(exclude) if find_unusable(exclude, integers=True) else None
        exclude = complete("ids", exclude, KEYS) if cells is None else cells
    if isinstance(exclude, list | tuple):
        exclude = [_listed(each) for each in exclude]
        # None may replace one query's list, but it is an error within a flat list of keys.
        if not np.isscalar(next((each for each in exclude if each is not None), None)):
            exclude = [_NO_KEYS if each is None else each for each in exclude]
    # An empty list is treated as flat keys, so it excludes nothing for any number of queries.
    if not (bags := as_bags("ids", exclude, KEYS)):
        return _keys_within(exclude, 2), None
    if all(type(bag) is np.ndarray and bag.dtype == INT64 and bag.ndim == 1 for bag in bags):
        flat, lengths = np.concatenate(bags), [len(bag) for bag in bags]
        return flat, np.array(lengths, INT64)
    items, lengths = flatten(bags)
    return _keys_within(items, 1), np.array(lengths, INT64)


def plan_search(
    table: str,
    queries: object,
    k: object,
    metric: object,
    exclude: object,
    to_array: ArrayConverter,
) -> SearchPlan:
    try:
        excluded, lengths = _exclusions(exclude)
    except InvalidRequest as error:
        raise error._with(f"in exclude, {error._problem}", table=table) from None
    try:
        return SearchPlan(
            table,
            _queries(queries, to_array),
            scalars.integer("k", k, 1, MAX_K),
            scalars.choice("metric", metric, _METRICS),
            excluded,
            lengths,
        )
    except InvalidRequest as error:
        # An error from the read op that supplies the queries already names that op's table and
        # index.
        raise error._with(table=error.table or table) from None
