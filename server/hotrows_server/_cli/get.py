"""hotrows get"""

import json
from typing import Annotated

import typer

import hotrows
from hotrows_server._cli import common


def get(
    table: Annotated[str, typer.Argument(help="The table's name.")],
    keys: Annotated[list[int], typer.Argument(metavar="KEY...", help="The ids to read.")],
    server: common.Server = common.DEFAULT_ADDRESS,
    timeout: common.Timeout = common.DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Print rows: a line for each key, with a tab and then its values."""
    with hotrows.connect(server, timeout=timeout) as db:
        (result,) = db.read([hotrows.Lookup(table, keys, missing="error")])
    # The shortest digits that give the same float32 back.
    rows = [[str(value) for value in row] for row in result.rows]
    if as_json:
        values = [[float(value) for value in row] for row in rows]
        print(json.dumps({"table": table, "version": result.version, "keys": keys, "rows": values}))
    else:
        for key, row in zip(keys, rows, strict=True):
            print(key, " ".join(row), sep="\t")
