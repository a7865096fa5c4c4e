"""This module defines the options of a load, and resolves them into the new table's settings."""

import dataclasses
import warnings
from typing import Any, Literal, NamedTuple, TypedDict

from numpy.typing import DTypeLike

from hotrows._common import scalars
from hotrows._common.errors import InvalidRequest
from hotrows._common.optimizers import Optimizer
from hotrows._common.settings import Init, KeyType, Placement, Settings, with_seed
from hotrows._files.source import ReadOptions, Source


class LoadOptions(TypedDict, total=False):
    """`LoadOptions` lists the keyword arguments of `load`.

    Passing None is the same as omitting one.
    """

    keys: Any
    format: str | None
    tensor: str | None
    key_column: str | int | bool | None
    vector_column: str | int | list[str | int] | None
    encoding: str | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    duplicates: Literal["error", "last"] | None
    progress: bool | None
    # The remaining options are the same as those of `create_table`.
    dim: int | None
    num_rows: int | None
    key_type: KeyType | None
    dtype: DTypeLike | None
    placement: Placement | None
    cache_bytes: int | None
    init: Init | None
    optimizer: Optimizer | None


def given(options: LoadOptions) -> dict[str, Any]:
    """Check the names of the options, and return those that are not None."""
    if unknown := options.keys() - LoadOptions.__optional_keys__:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    chosen = {name: value for name, value in options.items() if value is not None}
    scalars.choice("duplicates", chosen.get("duplicates", "error"), {"error": 0, "last": 1})
    return chosen


def read_options(chosen: dict[str, Any], live: Settings | None) -> ReadOptions:
    """Select the options that concern reading. `live` describes any table being replaced."""
    names = {field.name for field in dataclasses.fields(ReadOptions)} & chosen.keys()
    live_key_type = live.key_type if live and live.num_rows is None else None
    return ReadOptions(**{name: chosen[name] for name in names}, live_key_type=live_key_type)


class TableSpec(NamedTuple):
    """A `TableSpec` describes the table that a load is to create."""

    settings: Settings
    steps: int  # The optimizer's step count, from which training resumes.
    state: bool  # Whether to load the optimizer's state.


def _shape_settings(
    source: Source, chosen: dict[str, Any], live: Settings | None
) -> dict[str, Any]:
    found, num_rows = source.found, chosen.get("num_rows")
    key_type = found.key_type
    if key_type is None:
        if num_rows is None and not found.num_rows:
            raise InvalidRequest(f"{source.name} has no rows, and a dense table needs one")
        num_rows = found.num_rows if num_rows is None else num_rows
        if scalars.integer("num_rows", num_rows, 1, 2**63 - 1) < found.num_rows:
            raise InvalidRequest(
                f"{source.name} has {found.num_rows:,} rows, more than num_rows={num_rows}"
            )
    elif num_rows is not None and key_type == "string":
        raise InvalidRequest(f"{source.name} has strings for keys, so leave num_rows out")
    elif live and live.key_type == "uint64" and key_type == "int64":
        key_type = chosen.get("key_type", "uint64")
    return {"dim": found.dim, "num_rows": num_rows, "key_type": "int64" if num_rows else key_type}


def _describe_keys(settings: Settings) -> str:
    if settings.num_rows is not None:
        return "is dense"
    return "has string keys" if settings.key_type == "string" else "has integer keys"


def table_spec(
    name: str, source: Source, chosen: dict[str, Any], live: Settings | None
) -> TableSpec:
    """Decide the settings of the new table.

    In order of precedence, they come from the options, from a file that training resumes from, from
    the live table that is being replaced, and from any other metadata in the file.
    """
    found, about = source.found, source.found.about
    fields: dict[str, Any] = {"placement": "device", "cache_bytes": 0, "init": None}
    fields |= {"optimizer": None, "dtype": found.dtype}
    trained: dict[str, Any] = {}  # The settings under which the file's table was trained.
    if about is not None:
        init = about.settings.init
        init = init if about.name == name else with_seed(init, about.name)
        trained = {"init": init, "optimizer": about.settings.optimizer, "dtype": found.dtype}
        fields |= vars(about.settings) | trained
    if live is not None:
        fields |= vars(live)
    # An int8 table cannot be trained.
    if about is not None and about.steps is not None and about.settings.dtype != "int8":
        fields |= trained
    if chosen.get("placement") == "device":
        fields["cache_bytes"] = 0
    fields |= {key: value for key, value in chosen.items() if key in fields}
    settings = Settings.checked(**fields | _shape_settings(source, chosen, live))
    if chosen.keys() & {"init", "dtype"}:
        settings.check_initial_rows_fit(name)
    keys_are_chosen = chosen.keys() & {"num_rows", "key_type"}
    if live and not keys_are_chosen and _describe_keys(live) != _describe_keys(settings):
        warnings.warn(
            f"table {name!r} {_describe_keys(live)}, but what replaces it from {source.name} "
            f"{_describe_keys(settings)}; pass keys=, key_type= or num_rows= to say which is meant",
            stacklevel=2,
        )
    if about is None or about.steps is None:
        return TableSpec(settings, 0, False)
    if type(settings.optimizer) is type(trained["optimizer"]) and settings.dtype != "int8":
        if found.has_state and settings.num_rows != about.settings.num_rows:
            raise InvalidRequest(
                f"{source.name} has optimizer state for its own rows alone; leave num_rows= out, "
                "or load an export without state"
            )
        return TableSpec(settings, about.steps, found.has_state)
    if found.has_state:
        warnings.warn(
            f"{source.name}: leaving out its optimizer state, which a table of {settings.dtype} "
            f"under {type(settings.optimizer).__name__} cannot use",
            stacklevel=2,
        )
    return TableSpec(settings, 0, False)


def summary(source: Source) -> str:
    """Return one printable line that describes a source."""
    found = source.found
    keys = "no keys" if found.key_type is None else f"{found.key_type} keys"
    state = ", with optimizer state" if found.has_state else ""
    details = "".join(f"; {name}: {value}" for name, value in found.details.items())
    line = (
        f"{source.name}: {found.format}, {found.num_rows:,} rows of dim {found.dim}, "
        f"{found.dtype}, {keys}{state}{details}"
    )
    return line if line.isprintable() else ascii(line)[1:-1]
