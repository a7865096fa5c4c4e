"""Options and output that commands share."""

from typing import Annotated

import typer
from rich.console import Console

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 3.0

Server = Annotated[
    str, typer.Option(envvar="HOTROWS_SERVER", metavar="HOST:PORT", help="The server to ask.")
]
Timeout = Annotated[
    float, typer.Option(envvar="HOTROWS_TIMEOUT", help="Seconds to wait for the server.")
]
Json = Annotated[bool, typer.Option("--json", envvar="HOTROWS_JSON", help="Print JSON.")]


def console() -> Console:
    """Return a console that prints text as it is, and cuts none short in a pipe."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 400
    return plain


def bytes_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
