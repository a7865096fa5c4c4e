"""hotrows search"""

import enum
import json
from typing import Annotated

import typer

import hotrows
from hotrows._common.planning.search import MAX_K
from hotrows_server._cli import common
from hotrows_server._cli.keys import keys_must_exist, parse_keys, shown


class Metric(enum.StrEnum):
    DOT = "dot"
    COSINE = "cosine"
    L2 = "l2"


@common.asks_server
def search(
    target: common.Target,
    table: Annotated[str, typer.Argument(help="The table's name.")],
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
        Metric, typer.Option(envvar="HOTROWS_METRIC", help="l2 is the squared distance.")
    ] = Metric.COSINE,
    as_json: common.Json = False,
) -> None:
    """Print a key's nearest neighbours, the best first: each key, a tab and its score."""
    with target.connect() as db, keys_must_exist():
        handle = db.table(table)
        keys = parse_keys(handle, [word])
        query = hotrows.Lookup(table, keys, missing="error")
        hits = handle.search(query, k=k, metric=metric.value, exclude=[keys])
    found = hits.keys[0, : hits.counts[0]].tolist()
    # The shortest digits that give the same float32 back.
    scores = [str(score) for score in hits.scores[0, : len(found)]]
    if as_json:
        asked = {"table": table, "version": hits.version, "key": keys[0], "metric": metric.value}
        print(json.dumps(asked | {"keys": found, "scores": [float(score) for score in scores]}))
    else:
        for key, score in zip(found, scores, strict=True):
            print(shown(key), score, sep="\t")
