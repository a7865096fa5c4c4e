"""This module assembles the `hotrows` command from its subcommands."""

import sys
from typing import Annotated

import typer

import hotrows
from hotrows_server._cli.bench.command import bench
from hotrows_server._cli.diagnosis import doctor
from hotrows_server._cli.queries import get, search
from hotrows_server._cli.reshard.command import reshard
from hotrows_server._cli.serve import serve
from hotrows_server._cli.status import status
from hotrows_server._cli.storage import export, load, rollback, snapshot

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(status)
# Unknown options are accepted here, so that a negative key is not taken for an option.
for reader in (get, search):
    app.command(context_settings={"ignore_unknown_options": True})(reader)
for command in (load, export, snapshot, rollback, reshard, bench, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hotrows {hotrows.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Print the version of hotrows.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """Embedding tables on a GPU, served and trained over gRPC."""


def main() -> None:
    try:
        app(prog_name="hotrows")
    except hotrows.Error as error:
        sys.exit(f"error: {error}")
