"""This module caches what a client must know about a table in order to route its keys.

Every op of a request goes, with its table's stamp, to every shard that the request touches, and a
shard rejects an outdated stamp. The tables in a reply were therefore all live together on each of
those shards, and never come from two releases.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hotrows._common.errors import Conflict, Error, NotFound
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import format_shards
from hotrows._shards import switching
from hotrows._shards.failures import combined_error, failures_in
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb

# These are the seconds between polls of a table that the shards disagree about. Another client may
# still be creating it.
_PAUSES = 0.0, 0.0, 0.02, 0.1, 0.4
_MAX_CACHED = 8192

TableParts = list[pb.TableInfo | NotFound]


class StaleLayout(Exception):
    """A `StaleLayout` signals that a table has changed since a request was split for it."""


class Layout(NamedTuple):
    """A `Layout` is a table's settings and its stamp."""

    settings: Settings
    stamp: int

    @classmethod
    def of(cls, info: pb.TableInfo) -> "Layout":
        return cls(Settings.from_proto(info.settings), info.stamp)


Layouts = Mapping[str, Layout]  # The keys are table names.


def _stamps(parts: TableParts) -> list[int | None]:
    return [None if isinstance(part, NotFound) else part.stamp for part in parts]


def is_gone(parts: TableParts) -> bool:
    return set(_stamps(parts)) == {None}


def is_unwritten(parts: TableParts) -> bool:
    return all(isinstance(part, NotFound) or part.unwritten for part in parts)


def disagreement(name: str, parts: TableParts) -> Error:
    """Return the error for a table that is missing or different on some shards."""
    stamps = _stamps(parts)
    if missing := [index for index, stamp in enumerate(stamps) if stamp is None]:
        if is_unwritten(parts):
            advice = "create it again with exist_ok=True, or drop it"
        else:
            advice = (
                "restore the data there from a backup, load the table with replace=True, or drop it"
            )
        return NotFound(
            f"table '{name}' is missing on {format_shards(missing)}", advice=advice, table=name
        )
    odd = [index for index, stamp in enumerate(stamps) if stamp != stamps[0]]
    return Conflict(
        f"table '{name}' on {format_shards(odd)} is not the one on shard 0, as when one is "
        "restored from an older backup",
        advice="load it again with replace=True, or drop it",
        table=name,
    )


class LayoutCache:
    """A `LayoutCache` fetches the layouts of tables from the shards, and caches them."""

    def __init__(self, clients: list[ShardClient]) -> None:
        self.clients = clients
        self._known: dict[str, Layout] = {}

    async def parts(self, name: str, reach_by: float, deadline: float) -> TableParts:
        """Return each shard's part of a table, after waiting briefly for the shards to agree."""
        clients, request = self.clients, pb.GetTableRequest(name=name)

        last, pauses = None, iter(_PAUSES)
        while True:
            calls = (c.remote.call("GetTable", request, deadline, reach_by) for c in clients)
            parts: list[Any] = await clients[0].waiter.gather(calls)
            errors = failures_in(clients, parts).items()
            if failures := {c: error for c, error in errors if not isinstance(error, NotFound)}:
                raise combined_error(failures, len(clients))
            if len(set(stamps := _stamps(parts))) == 1:
                break
            self._known.pop(name, None)
            # If the stamps are changing, switches are in progress. Poll again at once, to catch a
            # moment between two switches.
            pause = next(pauses, None) if stamps == last else 0.0
            if pause is None or (pause and time.monotonic() + 2 * pause > deadline):
                return parts
            last = stamps
            await clients[0].waiter.sleep(pause)
            await switching.resolve_staged(clients, reach_by, deadline)
        if isinstance(first := parts[0], NotFound):
            self._known.pop(name, None)
        else:
            if len(self._known) >= _MAX_CACHED:
                self._known.clear()
            self._known[name] = Layout.of(first)
        return parts

    async def infos(self, name: str, reach_by: float, deadline: float) -> list[pb.TableInfo]:
        return agreeing_parts(name, await self.parts(name, reach_by, deadline))

    async def of(
        self, names: Sequence[str], ops: Sequence[int], deadline: float
    ) -> dict[str, Layout]:
        """Return the layouts of these tables.

        `ops` has the index of the op that each name belongs to, which an error about that name
        gives. A name beyond those is the table that a search scans.
        """
        layouts = {}
        for index, name in enumerate(names):
            if (layout := self._known.get(name)) is None:
                try:
                    layout = Layout.of((await self.infos(name, deadline, deadline))[0])
                except NotFound as error:
                    raise error._with(op=ops[index] if index < len(ops) else None) from None
            layouts[name] = layout
        return layouts

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._known.pop(name, None)


def agreeing_parts(name: str, parts: TableParts) -> list[pb.TableInfo]:
    """Return the parts of a table, or raise unless every shard has it with the same stamp."""
    if len(set(_stamps(parts))) > 1:
        raise disagreement(name, parts)
    if isinstance(parts[0], NotFound):
        raise parts[0]
    return [part for part in parts if not isinstance(part, NotFound)]
