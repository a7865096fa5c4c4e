"""This module holds the options and the output formatting that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import Console

import hotrows
from hotrows._common.results import Version
from hotrows._shards.connecting import listed_in
from hotrows._transport.endpoint import checked_endpoint
from hotrows._transport.remote import Remote

DEFAULT_ADDRESS = "127.0.0.1:50051"


def option(
    flag: str, help: str, metavar: str | None = None, prefix: str = "HOTROWS_", **settings: Any
) -> Any:
    """Declare an option with its environment variable: --max-queue gets HOTROWS_MAX_QUEUE."""
    variable = prefix + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, metavar=metavar, help=help, **settings)


Json = Annotated[bool, option("--json", "Print JSON.")]
TableName = Annotated[str, typer.Argument(help="The table's name.")]


@dataclass(frozen=True)
class ServerTarget:
    """A `ServerTarget` is the server or cluster that a command connects to.

    The token comes from the environment.
    """

    address: str
    timeout: float
    tls: hotrows.TLS | None
    lanes: bool = True

    @property
    def addresses(self) -> list[str]:
        return listed_in(self.address)

    def connect(self) -> hotrows.Client:
        return hotrows.connect(self.addresses, tls=self.tls, timeout=self.timeout, lanes=self.lanes)

    def connect_single(self) -> hotrows.Client:
        """Connect to one server, even if it is a shard. Use this only to ask for its status."""
        endpoint = checked_endpoint(self.address, None, self.tls, self.lanes)
        return hotrows.Client(Remote(endpoint, blocking=True), self.timeout)

    def connect_aio(self) -> hotrows.aio.Client:
        return hotrows.aio.connect(
            self.addresses, tls=self.tls, timeout=self.timeout, lanes=self.lanes
        )


def _target(
    server: Annotated[
        str,
        option(
            "--server",
            "The server to ask; for shards, all of them, with commas, or their name.",
            "HOST:PORT",
        ),
    ] = DEFAULT_ADDRESS,
    timeout: Annotated[float, option("--timeout", "Seconds to wait for the server.")] = 3.0,
    tls: Annotated[bool, option("--tls", "Use TLS. The options below imply it.")] = False,
    tls_ca: Annotated[
        str | None, option("--tls-ca", "Who signed the server's certificate.", "FILE")
    ] = None,
    tls_client_cert: Annotated[
        str | None, option("--tls-client-cert", "A certificate, for mutual TLS.", "FILE")
    ] = None,
    tls_client_key: Annotated[
        str | None, option("--tls-client-key", "That certificate's key.", "FILE")
    ] = None,
) -> ServerTarget:
    settings = hotrows.TLS(ca=tls_ca, cert=tls_client_cert, key=tls_client_key)
    return ServerTarget(server, timeout, settings if tls or settings != hotrows.TLS() else None)


def with_server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `ServerTarget`, with the options that describe one."""
    shared = inspect.signature(_target).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        command(_target(**{name: options.pop(name) for name in shared}), **options)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def version_text(version: Version) -> str:
    return f"{version:,}" if isinstance(version, int) else str(version)


def console() -> Console:
    """Return a console that prints text without markup, and does not truncate it in a pipe."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 400
    return plain


def count_text(count: float | None) -> str:
    """Format a count or a rate for a narrow column. An unknown figure is shown as a dash."""
    if count is None:
        return "-"
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}T"


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.0f} s"


def share_text(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
