"""This module implements `hotrows get` and `hotrows search`."""

import contextlib
import enum
import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import hotrows
from hotrows._common.formatting import brief
from hotrows._common.planning.search import MAX_K
from hotrows_server._cli import common


def _integer(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise hotrows.InvalidRequest(f"the table's keys are integers, not {brief(word)}") from None


def _parse_keys(table: hotrows.Table, words: list[str]) -> list[Any]:
    return words if table.info().key_type == "string" else [_integer(word) for word in words]


@contextlib.contextmanager
def _keys_must_exist() -> Iterator[None]:
    """Replace the SDK's advice for an absent key, since a command has no `missing=`."""
    try:
        yield
    except hotrows.KeyNotFound as error:
        raise error._with(advice="put it first") from None


def _key_text(key: int | str) -> str:
    """Format a key, quoting it if it holds a tab, a line break or a terminal control code."""
    return str(key) if str(key).isprintable() else json.dumps(key)


@common.with_server_options
def get(
    target: common.ServerTarget,
    table: common.TableName,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY...", help="The keys to read. Put -- before any that start with -."
        ),
    ],
    as_json: common.Json = False,
) -> None:
    """Print rows: a line for each key, with a tab and then its values."""
    with target.connect() as db, _keys_must_exist():
        keys = _parse_keys(db.table(table), words)
        (result,) = db.read([hotrows.Lookup(table, keys, missing="error")])
    # `str` gives the shortest decimal that reads back as the same float32.
    rows = [[str(value) for value in row] for row in result.rows]
    if as_json:
        values = [[float(value) for value in row] for row in rows]
        print(json.dumps({"table": table, "version": result.version, "keys": keys, "rows": values}))
    else:
        for key, row in zip(keys, rows, strict=True):
            print(_key_text(key), " ".join(row), sep="\t")


class Metric(enum.StrEnum):
    """A `Metric` is a value of the `--metric` option."""

    DOT = "dot"
    COSINE = "cosine"
    L2 = "l2"


@common.with_server_options
def search(
    target: common.ServerTarget,
    table: common.TableName,
    word: Annotated[
        str,
        typer.Argument(
            metavar="KEY", help="Whose neighbours to find. Put -- before one that starts with -."
        ),
    ],
    k: Annotated[
        int, typer.Option("-k", "--k", envvar="HOTROWS_K", min=1, max=MAX_K, help="How many.")
    ] = 10,
    metric: Annotated[
        Metric, common.option("--metric", "l2 is the squared distance.")
    ] = Metric.COSINE,
    as_json: common.Json = False,
) -> None:
    """Print a key's nearest neighbours, the best first: each key, a tab and its score."""
    with target.connect() as db, _keys_must_exist():
        handle = db.table(table)
        keys = _parse_keys(handle, [word])
        query = hotrows.Lookup(table, keys, missing="error")
        hits = handle.search(query, k=k, metric=metric.value, exclude=[keys])
    found = hits.keys[0, : hits.counts[0]].tolist()
    # `str` gives the shortest decimal that reads back as the same float32.
    scores = [str(score) for score in hits.scores[0, : len(found)]]
    if as_json:
        about = {"table": table, "version": hits.version, "key": keys[0], "metric": metric.value}
        print(json.dumps(about | {"keys": found, "scores": [float(score) for score in scores]}))
    else:
        for key, score in zip(found, scores, strict=True):
            print(_key_text(key), score, sep="\t")
