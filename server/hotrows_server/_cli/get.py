"""hotrows get"""

import json
from typing import Annotated

import typer

import hotrows
from hotrows_server._cli import common
from hotrows_server._cli.keys import keys_must_exist, parse_keys, shown


@common.asks_server
def get(
    target: common.Target,
    table: Annotated[str, typer.Argument(help="The table's name.")],
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY...", help="The keys to read. Put -- before any that start with -."
        ),
    ],
    as_json: common.Json = False,
) -> None:
    """Print rows: a line for each key, with a tab and then its values."""
    with target.connect() as db, keys_must_exist():
        keys = parse_keys(db.table(table), words)
        (result,) = db.read([hotrows.Lookup(table, keys, missing="error")])
    # The shortest digits that give the same float32 back.
    rows = [[str(value) for value in row] for row in result.rows]
    if as_json:
        values = [[float(value) for value in row] for row in rows]
        print(json.dumps({"table": table, "version": result.version, "keys": keys, "rows": values}))
    else:
        for key, row in zip(keys, rows, strict=True):
            print(shown(key), " ".join(row), sep="\t")
