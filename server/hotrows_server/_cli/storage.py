"""This module implements `hotrows load`, `export`, `snapshot` and `rollback`."""

import contextlib
import functools
import json
import re
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import hotrows
from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows._common.settings import INITS, OPTIMIZERS
from hotrows._files.load_options import LoadOptions, given, read_options, summary, table_spec
from hotrows_server._cli import common
from hotrows_server._cli.status import table_json

_option = functools.partial(common.option, show_default=False)
_OPTIMIZERS = {name.replace("_", "-"): kind for name, kind in OPTIMIZERS.items()}
_OPTION = re.compile(rf"\b({'|'.join(LoadOptions.__annotations__)}|replace|state)=('[^']*'|\w*)")
_LAST_CLAUSE = re.compile(r"; (?!.*; ).*", re.DOTALL)


def _parse_setting(option: str, text: str | None, kinds: dict[str, Any]) -> Any:
    """Return the initializer or optimizer that KIND or KIND:NAME=VALUE,... describes."""
    if text is None:
        return None
    kind, _, rest = text.partition(":")
    try:
        pairs = [pair.split("=") for pair in rest.split(",") if pair]
        values = {name.strip(): json.loads(f"[{value.replace('/', ',')}]") for name, value in pairs}
        return kinds[kind.lower()](**{k: v[0] if len(v) == 1 else v for k, v in values.items()})
    except hotrows.Error:
        raise
    except (KeyError, TypeError, ValueError):
        raise hotrows.InvalidRequest(
            f"{option} must be one of {', '.join(kinds)}, then any of its arguments as in "
            f"adam:lr=0.01,betas=0.9/0.99 or normal:std=0.1; not {brief(text)}"
        ) from None


def _column(text: str) -> str | int:
    """Parse a column's name or position. A position needs a `#`, since names are often numbers."""
    return int(text[1:]) if text[:1] == "#" and text[1:].isdecimal() else text


def _as_flag(match: re.Match[str]) -> str:
    name, value = match[1], match[2]
    flag = "--" + name.replace("_", "-")
    if value in ("True", "False"):
        return flag if value == "True" else "--no-header" if name == "header" else "--no-keys"
    if value.isdecimal() and name.endswith("column"):
        value = f"'#{value}'"
    return f"{flag} {value}".rstrip()


@contextlib.contextmanager
def _advising_flags() -> Iterator[None]:
    """Rewrite the SDK's advice in an error so that it names flags instead of keyword arguments.

    Only the last clause is rewritten, because the earlier ones may quote the user's own text.
    """
    try:
        yield
    except hotrows.Error as error:
        if error.reason == Reason.COLUMN_NOT_FOUND:
            raise error._with(advice="give a column's name, or its place as '#0'") from None
        message = _LAST_CLAUSE.sub(lambda clause: _OPTION.sub(_as_flag, clause[0]), str(error))
        raise error._with(message, advice="") from None


@common.with_server_options
@_advising_flags()
def load(
    target: common.ServerTarget,
    table: common.TableName,
    file: Annotated[str, typer.Argument(help="A file, or a folder of Parquet or HugeCTR.")],
    dry_run: Annotated[bool, _option("--dry-run", "Say what the file holds, and stop.")] = False,
    replace: Annotated[bool, _option("--replace", "Replace a table of this name.")] = False,
    format: Annotated[str | None, _option("--format", "If it is not the one found.")] = None,
    tensor: Annotated[str | None, _option("--tensor", "Which one, of several.")] = None,
    keys: Annotated[str | None, _option("--keys", "A .npy of the keys.", "FILE")] = None,
    key_column: Annotated[
        str | None, _option("--key-column", "By name, or by place from #0.")
    ] = None,
    no_keys: Annotated[bool, _option("--no-keys", "No column holds keys.")] = False,
    vector_column: Annotated[
        list[str] | None, _option("--vector-column", "As --key-column. Repeat it for several.")
    ] = None,
    encoding: Annotated[str | None, _option("--encoding", "Of text that is not UTF-8.")] = None,
    delimiter: Annotated[str | None, _option("--delimiter", "Between columns.")] = None,
    decimal: Annotated[str | None, _option("--decimal", "The decimal mark.", ".|,")] = None,
    header: Annotated[
        bool | None, _option("--header/--no-header", "Whether a line comes before the rows.")
    ] = None,
    duplicates: Annotated[
        str | None, _option("--duplicates", "For a key that comes twice.", "error|last")
    ] = None,
    progress: Annotated[
        bool | None, _option("--progress/--no-progress", "By default, in a terminal.")
    ] = None,
    dim: Annotated[int | None, _option("--dim", "The values in a row.")] = None,
    num_rows: Annotated[int | None, _option("--num-rows", "Make the table dense.")] = None,
    key_type: Annotated[
        str | None, _option("--key-type", "Of keys.", "int64|uint64|string")
    ] = None,
    dtype: Annotated[
        str | None, _option("--dtype", "Of the table.", "float32|float16|bfloat16|int8")
    ] = None,
    placement: Annotated[str | None, _option("--placement", "Of the rows.", "device|host")] = None,
    cache_bytes: Annotated[int | None, _option("--cache-bytes", "For a host table.")] = None,
    init: Annotated[str | None, _option("--init", "Such as normal:std=0.01.")] = None,
    optimizer: Annotated[str | None, _option("--optimizer", "Such as adagrad:lr=0.05.")] = None,
    as_json: common.Json = False,
) -> None:
    """Load a table from a file. It appears, or is replaced, only once it is whole."""
    from hotrows._files.detect import open_source

    if no_keys and key_column is not None:
        raise hotrows.InvalidRequest("--no-keys cannot go with --key-column")
    columns = [_column(each) for each in vector_column or ()]
    options: Any = {
        "format": format,
        "tensor": tensor,
        "keys": keys,
        "duplicates": duplicates,
        "key_column": False if no_keys else key_column and _column(key_column),
        "vector_column": columns[0] if len(columns) == 1 else columns or None,
        "delimiter": "\t" if delimiter == "\\t" else delimiter,
        "encoding": encoding,
        "decimal": decimal,
        "header": header,
        "progress": progress,
        "dim": dim,
        "num_rows": num_rows,
        "key_type": key_type,
        "dtype": dtype,
        "placement": placement,
        "cache_bytes": cache_bytes,
        "init": _parse_setting("--init", init, INITS),
        "optimizer": _parse_setting("--optimizer", optimizer, _OPTIMIZERS),
    }
    if dry_run:
        source = open_source(file, read_options(given(options), None))
        table_spec(table, source, given(options), None)
        _report(source, None, as_json, False)
        return
    with target.connect() as db:
        source = db._load(table, file, replace, None, options)
        # With a progress bar, the summary has been printed above the bar already.
        summarised = sys.stderr.isatty() if progress is None else progress
        _report(source, db.table(table).info(), as_json, summarised)


def _report(source: Any, info: hotrows.TableInfo | None, as_json: bool, summarised: bool) -> None:
    if as_json:
        found = {name: value for name, value in vars(source.found).items() if name != "about"}
        print(json.dumps({"found": found, "table": info and table_json(info)}, indent=2))
        return
    if not summarised:
        print(summary(source))
    if info is not None:
        keys = f"{info.key_type} keys" if info.num_rows is None else "dense"
        print(f"loaded {info.name}: {info.size:,} rows of dim {info.dim}, {info.dtype}, {keys}")


@common.with_server_options
@_advising_flags()
def export(
    target: common.ServerTarget,
    table: common.TableName,
    file: Annotated[str, typer.Argument(help="Its extension gives the format.")],
    state: Annotated[bool, _option("--state", "With optimizer state, in safetensors.")] = False,
    format: Annotated[str | None, _option("--format", "If not the extension's.")] = None,
    as_json: common.Json = False,
) -> None:
    """Write one version of a table to a file, which appears only once it is whole."""
    # Exit by an exception on these signals, so that the unfinished file is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with target.connect() as db:
        version = db.table(table).export(file, state=state, format=format)
    text = f"exported {table} as of version {common.version_text(version)}"
    print(json.dumps({"table": table, "file": file, "version": version}) if as_json else text)


@common.with_server_options
def snapshot(target: common.ServerTarget, as_json: common.Json = False) -> None:
    """Save every table that has changed, and remove the logs."""
    with target.connect() as db:
        version = db.snapshot()
    text = f"saved version {common.version_text(version)}"
    print(json.dumps({"version": version}) if as_json else text)


@common.with_server_options
def rollback(
    target: common.ServerTarget,
    release: Annotated[str, typer.Argument(help="The newest release's name.")],
    force: Annotated[
        bool,
        typer.Option("--force", help="Destroy tables and models that have replaced the release's."),
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Undo a release. Writes made to its tables since then are discarded."""
    with target.connect() as db:
        version = db.rollback(release, force=force)
    text = f"{release} is rolled back, as of version {common.version_text(version)}"
    print(json.dumps({"release": release, "version": version}) if as_json else text)
