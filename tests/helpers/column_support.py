"""This module builds each kind of container that can mark a value as missing.

A builder takes a NumPy array of int64, float32 or str objects, and a mask of the same shape that is
true where a value is to be missing. It skips the test if its library is absent.
"""

import functools
import warnings
from collections import deque

import numpy as np
import pytest

COLUMNS = {}  # For 1-D values.
GRIDS = {}  # For 2-D values.
# These take a list of lists, in which None stands for a missing value or for a missing list.
LISTS = {}
RAGGED_LISTS = {}  # These are the entries of LISTS whose lists may differ in length.

pandas = functools.partial(pytest.importorskip, "pandas")
polars = functools.partial(pytest.importorskip, "polars")
arrow = functools.partial(pytest.importorskip, "pyarrow")


def kinds(builders, dtype):
    """Return a parameter for each builder that takes values of this NumPy kind."""
    return [
        pytest.param(build, id=name) for name, (build, takes) in builders.items() if dtype in takes
    ]


def builder(*registries, takes="ifO"):
    def register(build):
        for registry in registries:
            registry[build.__name__] = build, takes
        return build

    return register


def marked(values, mask, mark=None):
    objects = values.astype(object)
    for index in np.argwhere(mask):
        objects[tuple(index)] = mark
    return objects


def arrow_type(values):
    pa = arrow()
    return pa.string() if values.dtype == object else pa.from_numpy_dtype(values.dtype)


def polars_type(values):
    pl = polars()
    return {"i": pl.Int64, "f": pl.Float32, "O": pl.String}[values.dtype.kind]


def nullable_type(values):
    return {"i": "Int64", "f": "Float32", "O": "string"}[values.dtype.kind]


@builder(COLUMNS, GRIDS)
def list_with_none(values, mask):
    return marked(values, mask).tolist()


@builder(COLUMNS, GRIDS)
def deque_with_none(values, mask):
    return deque(list_with_none(values, mask))


@builder(COLUMNS, GRIDS, takes="iO")
def list_with_nan(values, mask):
    return marked(values, mask, float("nan")).tolist()


@builder(COLUMNS, GRIDS)
def list_with_pandas_na(values, mask):
    return marked(values, mask, pandas().NA).tolist()


@builder(COLUMNS, GRIDS)
def list_with_pandas_nat(values, mask):
    return marked(values, mask, pandas().NaT).tolist()


@builder(COLUMNS, GRIDS)
def object_array(values, mask):
    return marked(values, mask)


@builder(COLUMNS, GRIDS)
def masked_array(values, mask):
    return np.ma.array(values, mask=mask)


@builder(COLUMNS, GRIDS)
def items_of_masked_array(values, mask):
    return list(masked_array(values, mask))


def string_dtype(values, mask, mark):
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("this NumPy has no StringDType")
    return marked(values, mask, mark).astype(np.dtypes.StringDType(na_object=mark))


@builder(COLUMNS, GRIDS, takes="O")
def string_dtype_with_none(values, mask):
    return string_dtype(values, mask, None)


@builder(COLUMNS, GRIDS, takes="O")
def string_dtype_with_nan(values, mask):
    return string_dtype(values, mask, np.nan)


@builder(COLUMNS, GRIDS, takes="O")
def string_dtype_with_text(values, mask):
    return string_dtype(values, mask, "n/a")


@builder(GRIDS, takes="O")
def rows_of_string_dtype(values, mask):
    return list(string_dtype_with_text(values, mask))


@builder(COLUMNS, GRIDS, takes="if")
def masked_tensor(values, mask):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):  # torch calls the class a prototype.
        return torch.masked.masked_tensor(torch.tensor(values), torch.tensor(~mask))


@builder(COLUMNS)
def pandas_array(values, mask):
    return pandas().array(list_with_none(values, mask), dtype=nullable_type(values))


@builder(COLUMNS)
def pandas_series(values, mask):
    return pandas().Series(pandas_array(values, mask))


@builder(COLUMNS)
def pandas_index(values, mask):
    return pandas().Index(pandas_array(values, mask))


@builder(COLUMNS)
def pandas_objects(values, mask):
    return pandas().Series(marked(values, mask, np.nan), dtype=object)


@builder(COLUMNS, takes="O")
def pandas_default_strings(values, mask):
    return pandas().Series(list_with_none(values, mask))


@builder(COLUMNS)
def pandas_categorical(values, mask):
    pd = pandas()
    categories, codes = np.unique(values, return_inverse=True)
    return pd.Series(pd.Categorical.from_codes(np.where(mask, -1, codes), categories))


@builder(COLUMNS, takes="fO")
def pandas_sparse(values, mask):
    pd = pandas()
    return pd.Series(pd.arrays.SparseArray(marked(values, mask, np.nan).astype(values.dtype)))


@builder(COLUMNS)
def pandas_arrow(values, mask):
    pd = pandas()
    return pd.Series(pd.arrays.ArrowExtensionArray(arrow_array(values, mask)))


@builder(COLUMNS)
def pandas_arrow_dictionary(values, mask):
    pd = pandas()
    return pd.Series(pd.arrays.ArrowExtensionArray(arrow_null_in_dictionary(values, mask)))


@builder(COLUMNS)
def polars_series(values, mask):
    return polars().Series(list_with_none(values, mask), dtype=polars_type(values))


@builder(COLUMNS, takes="O")
def polars_categorical(values, mask):
    return polars_series(values, mask).cast(polars().Categorical)


@builder(COLUMNS, takes="O")
def polars_enum(values, mask):
    return polars_series(values, mask).cast(polars().Enum(sorted(set(values))))


@builder(COLUMNS)
def arrow_array(values, mask):
    return arrow().array(list_with_none(values, mask), arrow_type(values))


@builder(COLUMNS)
def arrow_slice(values, mask):
    """The nulls that are outside the slice do not count."""
    items = [None, *list_with_none(values, mask), None]
    return arrow().array(items, arrow_type(values))[1:-1]


def chunked(array):
    return arrow().chunked_array([array[:2], array[2:2], array[2:]])


@builder(COLUMNS)
def arrow_chunks(values, mask):
    return chunked(arrow_array(values, mask))


@builder(COLUMNS)
def arrow_null_index(values, mask):
    return chunked(arrow_array(values, mask).dictionary_encode())


@builder(COLUMNS)
def arrow_null_in_dictionary(values, mask):
    """The dictionary has a null even when no index refers to it."""
    pa = arrow()
    dictionary = pa.array([None, *values.tolist()], arrow_type(values))
    indices = np.where(mask, 0, 1 + np.arange(len(values)))
    return chunked(pa.DictionaryArray.from_arrays(indices, dictionary))


@builder(COLUMNS, takes="O")
def arrow_from_polars_categorical(values, mask):
    return arrow().chunked_array(polars_categorical(values, mask))


@builder(COLUMNS)
def arrow_runs(values, mask):
    whole = arrow().array([None, *list_with_none(values, mask)], arrow_type(values))
    return pytest.importorskip("pyarrow.compute").run_end_encode(whole)[1:]


@builder(COLUMNS)
def arrow_extension(values, mask):
    pa = arrow()
    kind = pa.opaque(arrow_type(values), "id", "tests")
    return pa.ExtensionArray.from_storage(kind, arrow_array(values, mask))


@builder(COLUMNS)
def arrow_scalars(values, mask):
    return list(arrow_array(values, mask))


@builder(COLUMNS)
def arrow_list_scalar(values, mask):
    pa = arrow()
    return pa.scalar(list_with_none(values, mask), pa.list_(arrow_type(values)))


def by_column(build, values, mask):
    return {f"c{at}": build(values[:, at], mask[:, at]) for at in range(values.shape[1])}


@builder(GRIDS)
def pandas_frame(values, mask):
    return pandas().DataFrame(by_column(pandas_series, values, mask))


@builder(GRIDS)
def polars_frame(values, mask):
    return polars().DataFrame(by_column(polars_series, values, mask))


@builder(GRIDS)
def arrow_table(values, mask):
    return arrow().table(by_column(arrow_null_in_dictionary, values, mask))


@builder(GRIDS)
def rows_of_polars(values, mask):
    return list(map(polars_series, values, mask))


@builder(GRIDS)
def rows_of_arrow(values, mask):
    return list(map(arrow_null_in_dictionary, values, mask))


@builder(GRIDS, takes="if")
def arrow_tensors(values, mask):
    pa = arrow()
    kind = pa.fixed_shape_tensor(arrow_type(values), values.shape[1:])
    storage = pa.array(list_with_none(values, mask), kind.storage_type)
    return pa.ExtensionArray.from_storage(kind, storage)


def list_builder(build):
    """Register a builder that takes lists, and an array that shows the type of their values."""
    LISTS[build.__name__] = build, "ifO"
    GRIDS[build.__name__] = lambda values, mask: build(list_with_none(values, mask), values), "ifO"
    return build


@builder(RAGGED_LISTS)
@list_builder
def arrow_lists(lists, like):
    pa = arrow()
    return chunked(pa.array([[None], None, *lists], pa.list_(arrow_type(like)))[2:])


@builder(RAGGED_LISTS)
@list_builder
def arrow_large_lists(lists, like):
    pa = arrow()
    return pa.array(lists, pa.large_list(arrow_type(like)))


@builder(RAGGED_LISTS)
@list_builder
def pandas_arrow_lists(lists, like):
    pd = pandas()
    return pd.Series(pd.arrays.ArrowExtensionArray(arrow_lists(lists, like)))


@builder(RAGGED_LISTS)
@list_builder
def pandas_lists(lists, like):
    return pandas().Series(lists, dtype=object)


@builder(RAGGED_LISTS)
@list_builder
def polars_lists(lists, like):
    pl = polars()
    return pl.Series([[None], None, *lists], dtype=pl.List(polars_type(like)))[2:]


@list_builder
def arrow_fixed_size_lists(lists, like):
    pa, width = arrow(), like.shape[1]
    return pa.array([[None] * width, *lists], pa.list_(arrow_type(like), width))[1:]


@list_builder
def polars_arrays(lists, like):
    pl, width = polars(), like.shape[1]
    return pl.Series([[None] * width, *lists], dtype=pl.Array(polars_type(like), width))[1:]
