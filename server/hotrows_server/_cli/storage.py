"""hotrows snapshot and hotrows rollback"""

import json
from typing import Annotated

import typer

from hotrows_server._cli import common


@common.asks_server
def snapshot(target: common.Target, as_json: common.Json = False) -> None:
    """Save every table that has changed, and remove the logs."""
    with target.connect() as db:
        version = db.snapshot()
    print(
        json.dumps({"version": version})
        if as_json
        else f"saved version {common.version_text(version)}"
    )


@common.asks_server
def rollback(
    target: common.Target,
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
    if as_json:
        print(json.dumps({"release": release, "version": version}))
    else:
        print(f"{release} is rolled back, as of version {common.version_text(version)}")
