"""This module defines the options and the output of `hotrows reshard`."""

import json
import sys
from typing import Annotated

import typer

from hotrows_server._cli import common


def reshard(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="DIR...", help="The data directories of all the stopped shards."),
    ],
    to: Annotated[
        list[str],
        typer.Option(metavar="DIR", help="A new data directory: once for each shard, from 0."),
    ],
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="The name of the new cluster.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Copy tables, with their optimizer state, from N data directories to M."""
    # Imported here, so that the other commands start sooner.
    from hotrows_server._cli.reshard.copying import reshard as copy_tables

    result = copy_tables(sources, to, cluster, lambda line: print(line, file=sys.stderr))
    if as_json:
        print(json.dumps(result._asdict() | {"directories": to}))
        return
    for index, path in enumerate(to):
        option = f"with --shard {index}/{len(to)}" if len(to) > 1 else "without --shard"
        rows = sum(counts[index] for counts in result.rows.values())
        print(f"{path!a} was given {rows:,} rows; serve it {option}")
