"""This module runs a write on the shards, and tracks it until every shard has applied it.

Every shard gets a part, even an empty part, so that all shards count the same optimizer steps.
"""

import asyncio
import contextlib
import copy
import hashlib
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hotrows._common.errors import Conflict, Error, NotFound, OutcomeUnknown, Overloaded, Reason
from hotrows._common.planning.plan import LOOKUP, POOL, UPDATE, Plan
from hotrows._shards import reads
from hotrows._shards.failures import (
    Failures,
    combined_error,
    failures_in,
    is_stale,
    partly_applied,
    try_each,
)
from hotrows._shards.features import by_table, renumbered, tables_of
from hotrows._shards.layouts import (
    Layout,
    LayoutCache,
    Layouts,
    StaleLayout,
    agreeing_parts,
    is_gone,
)
from hotrows._shards.prevalidation import surely_valid
from hotrows._shards.shard_client import ShardClient, write_predates_reshard
from hotrows._shards.split import SplitBags, split
from hotrows._transport.waiting import ShieldedTasks
from hotrows._wire.protocol import is_named, new_write_id
from hotrows._wire.requests import WRITE, encode_ops
from hotrows.v1 import hotrows_pb2 as pb

_MAX_INCOMPLETE = 4096
_OVERLOADED_PAUSE = 0.02
_NONE_APPLIED = "; no shard applied the write"


@dataclass
class _WriteProgress:
    """A `_WriteProgress` records which shards have applied one write.

    It also keeps what is needed to split the write again, because a shard that may have applied its
    part must be sent an identical part.
    """

    name: str
    clients: list[ShardClient]
    versions: dict[int, int] = field(default_factory=dict)  # By the shards that applied it.
    unknown: Failures = field(default_factory=dict)  # The shards that may have applied it.
    layouts: dict[str, Layout] = field(default_factory=dict)
    found: list[NDArray[np.bool_] | None] = field(default_factory=list)  # For each op.
    left_out: dict[int, set[str]] = field(default_factory=dict)  # Omitted tables, by shard.
    fingerprint: bytes = b""
    digest: int = 0  # The digest of the whole write, if the caller named it.

    @property
    def begun(self) -> bool:
        return bool(self.versions or self.unknown)

    @property
    def pending(self) -> list[ShardClient]:
        return [client for client in self.clients if client.index not in self.versions]


# Incomplete writes are kept by write id, so that a caller's retry, however late, skips the shards
# that have applied the write.
IncompleteWrites = dict[str, _WriteProgress]


def _fingerprint(plans: list[Plan], write_id: str) -> bytes:
    """Return a hash of the fields by which a server recognises a repeated write.

    Under a generated write id, the server does not compare values.
    """
    compared = plans if is_named(write_id) else [plan._replace(values=None) for plan in plans]
    digest = hashlib.sha256(repr([getattr(plan.values, "shape", ()) for plan in plans]).encode())
    for part in encode_ops(compared)[0]:
        digest.update(part)
    return digest.digest()


def _needs_found(plan: Plan, layouts: Layouts) -> bool:
    """Return whether an absent key on one shard affects the part of another shard."""
    averages = plan.missing == pb.MISSING_SKIP and plan.mode == pb.MODE_MEAN
    if plan.kind != UPDATE or not (averages or plan.missing == pb.MISSING_ERROR):
        return False
    return any(layouts[table].settings.num_rows is None for table in tables_of([plan])[0])


def _forward(plan: Plan, layouts: Layouts) -> Plan:
    """Return a read of the op's keys if `_needs_found` holds, and an empty read otherwise."""
    if not _needs_found(plan, layouts):
        return Plan(LOOKUP, plan.table, np.empty(0, np.int64))
    kind = LOOKUP if plan.mode is None else POOL
    return plan._replace(kind=kind, values=None, lr=None, dtype=pb.DTYPE_FLOAT32)


def _parts(plans: list[Plan], progress: _WriteProgress) -> list[list[Plan]]:
    """Return each shard's ops. They are copies, so the caller's arrays are then free."""
    splits = []
    for plan, op, ids in by_table(plans):
        layout, found = progress.layouts[plan.table], progress.found[op]
        found = None if found is None else found.reshape(-1)[ids]
        splits.append(each := split(plan, layout, len(progress.clients)))
        if isinstance(each, SplitBags) and plan.mode == pb.MODE_MEAN:
            if layout.settings.num_rows is not None and isinstance(plan.ids, np.ndarray):
                found = plan.ids.view(np.uint64) < layout.settings.num_rows
            each.weigh_for_mean(None if found is None else found.reshape(-1))
    return [[each.part(client.index) for each in splits] for client in progress.clients]


def _renumbered(failures: Failures, plans: list[Plan]) -> Failures:
    ops = tables_of(plans)[1]
    return {client: renumbered(error, ops) for client, error in failures.items()}


def _unknown(progress: _WriteProgress, failures: Failures) -> OutcomeUnknown:
    advice = (
        "to have each shard apply it just once, pass its ops to this same client's write() "
        f"with write_id={progress.name!r}"
    )
    # An OutcomeUnknown with any other reason came from the shard, which cannot resolve it.
    unanswered = [each for each in failures.values() if isinstance(each, OutcomeUnknown)]
    if any(each.reason != Reason.WRITE_UNANSWERED for each in unanswered):
        advice = "sending it again may not settle it, since a shard cannot tell whether it has it"
    error = partly_applied("the write", progress.versions, failures | progress.unknown, advice)
    error.write_id = progress.name
    return error


def _reused(failures: Failures, clients: list[ShardClient]) -> Error:
    """Return one Conflict for all. Its version is 0 for each shard that lacks the earlier write."""
    versions = tuple(failures[each].version if each in failures else 0 for each in clients)
    return next(iter(failures.values()))._with(version=versions)


async def _replaced_tables(progress: _WriteProgress, deadline: float) -> set[str]:
    """Return the tables that have been replaced since an incomplete write was first sent."""
    replaced, client = set(), progress.pending[0]
    for table, layout in progress.layouts.items():
        with contextlib.suppress(NotFound):
            part = await client.remote.call("GetTable", pb.GetTableRequest(name=table), deadline)
            if part.stamp != layout.stamp:
                replaced.add(table)
    return replaced


def _replaced_since(
    write_id: str, versions: tuple[int, ...], replaced: set[str], plans: list[Plan]
) -> Error:
    """Return the error for a named write that completed without its replaced tables.

    An acknowledgement would wrongly tell the caller that the current tables have the write.
    """
    tables, ops = tables_of(plans)
    table, op = next(each for each in zip(tables, ops, strict=True) if each[0] in replaced)
    error = OutcomeUnknown(
        f"the write with this write_id is settled at version {versions}, but table "
        f"'{table}' has been replaced or made again since it was first sent, and was not "
        "given its ops",
        advice="send that table's ops under a new id only if today's table lacks them",
        reason=Reason.WRITE_ID_REUSED,
        table=table,
        op=op,
        version=versions,
    )
    error.write_id = write_id
    # A Conflict says that the call changed nothing.
    return error._as(Conflict) if replaced.issuperset(tables) else error


class ShardedWriter:
    """A `ShardedWriter` validates, splits and sends writes for one set of shards."""

    def __init__(
        self, layouts: LayoutCache, incomplete: IncompleteWrites, tasks: ShieldedTasks
    ) -> None:
        self._clients, self._layouts = layouts.clients, layouts
        self._incomplete, self._tasks = incomplete, tasks

    async def write(
        self, plans: list[Plan], write_id: str | None, deadline: float
    ) -> tuple[int, ...]:
        name = write_id or new_write_id()
        progress = self._incomplete.get(name) or _WriteProgress(name, self._clients)
        if progress.clients is not self._clients:
            raise write_predates_reshard(name)
        if progress.begun and progress.fingerprint != _fingerprint(plans, name):
            raise Conflict(
                "this write_id belongs to an earlier write, with other ops or values, which is not "
                "settled yet",
                advice="send those, or give this one an id of its own",
                reason=Reason.WRITE_ID_REUSED,
            )
        if not progress.begun:
            await self._prepare(plans, progress, deadline)
        parts = _parts(plans, progress)
        try:
            return await self._tasks.run(self._finish(plans, parts, progress, deadline))
        except asyncio.CancelledError:
            # The write goes on and may be split again, but the caller may now reuse its arrays.
            plans[:] = copy.deepcopy(plans)
            raise

    async def _finish(
        self, plans: list[Plan], parts: list[list[Plan]], progress: _WriteProgress, deadline: float
    ) -> tuple[int, ...]:
        layouts, replaced = progress.layouts, set[str]()
        try:
            if progress.begun and is_named(progress.name):
                replaced = await _replaced_tables(progress, deadline)
            failures = await self._send_until_done(plans, parts, progress, deadline)
        except Error as error:
            if not progress.begun:
                raise
            failures = dict.fromkeys(progress.pending, error)
        finally:
            self._record(progress, plans)
        if not failures:
            versions = tuple(progress.versions[client.index] for client in self._clients)
            # If the layouts were refreshed, no shard had the write, and all applied it to the
            # current tables.
            if replaced and progress.layouts is layouts:
                raise _replaced_since(progress.name, versions, replaced, plans)
            return versions
        if not progress.begun:
            raise combined_error(failures, len(self._clients), _NONE_APPLIED)
        raise _unknown(progress, failures)

    def _record(self, progress: _WriteProgress, plans: list[Plan]) -> None:
        """Remember the write if only some shards may have it, and forget it otherwise."""
        self._incomplete.pop(progress.name, None)
        if progress.begun and progress.pending:
            progress.fingerprint = progress.fingerprint or _fingerprint(plans, progress.name)
            self._incomplete[progress.name] = progress
            if len(self._incomplete) > _MAX_INCOMPLETE:
                self._incomplete.pop(next(iter(self._incomplete.copy())), None)

    async def _send_until_done(
        self, plans: list[Plan], parts: list[list[Plan]], progress: _WriteProgress, deadline: float
    ) -> Failures:
        """Send until every shard has the write, or return the failures that prevent it."""
        is_retry = progress.begun
        while True:
            if not (failures := await self._send(parts, progress, deadline)):
                return {}
            failures = _renumbered(failures, plans)
            if not is_retry and all(e.reason == Reason.WRITE_ID_REUSED for e in failures.values()):
                if not is_named(progress.name):
                    # Under a generated id each shard compares only its own part, so the shards that
                    # succeeded mistook their parts for the earlier write's.
                    progress.versions.clear()
                if not progress.versions:
                    raise _reused(failures, self._clients)
            if stale := [client for client, error in failures.items() if is_stale(error)]:
                self._layouts.forget(progress.layouts)
                if not progress.begun:
                    await self._prepare(plans, progress, deadline)
                    parts = _parts(plans, progress)
                elif not await self._leave_out(stale, progress, deadline):
                    return failures
            elif progress.versions and all(type(each) is Overloaded for each in failures.values()):
                if time.monotonic() + _OVERLOADED_PAUSE >= deadline:
                    return failures
                await self._clients[0].waiter.sleep(_OVERLOADED_PAUSE)
            else:
                return failures

    async def _leave_out(
        self, stale: list[ShardClient], progress: _WriteProgress, deadline: float
    ) -> bool:
        """Omit replaced tables from the parts of the stale shards. Return whether a part changed.

        If a write reached one shard before a switch, it counts as preceding the switch on all
        shards. The shards that have switched therefore get it without the replaced tables.
        """
        if not progress.versions:
            return False
        replaced = set()
        for table, layout in progress.layouts.items():
            parts = await self._layouts.parts(table, deadline, deadline)
            if is_gone(parts) or agreeing_parts(table, parts)[0].stamp != layout.stamp:
                replaced.add(table)
        before = dict(progress.left_out)
        for client in stale:
            progress.left_out[client.index] = before.get(client.index, set()) | replaced
        return progress.left_out != before

    async def _prepare(self, plans: list[Plan], progress: _WriteProgress, deadline: float) -> None:
        """Raise every error that can be detected before any shard has changed."""
        clients, first = self._clients, self._clients[0]
        tables, table_ops = tables_of(plans)
        while True:
            layouts = progress.layouts = await self._layouts.of(tables, table_ops, deadline)
            progress.found = [None] * len(plans)
            try:
                if is_named(progress.name):
                    progress.digest = await reads.validate(first, plans, layouts, WRITE, deadline)
                    if await self._check_write_id(plans, progress, deadline):
                        # The shards recognise a repeat by its id, whatever keys they have now.
                        break
                elif not surely_valid(plans, layouts, first.max_message_bytes):
                    await reads.validate(first, plans, layouts, WRITE, deadline)
                if ops := [i for i, p in enumerate(plans) if _needs_found(p, layouts)]:
                    forwards = [_forward(plan, layouts) for plan in plans]
                    looked = await reads.read(clients, forwards, layouts, deadline)
                    for op in ops:
                        progress.found[op] = looked[op].found
                break
            except StaleLayout:
                self._layouts.forget(tables)
        disconnected = [client for client in clients if not client.is_connected()]
        if failures := await try_each(disconnected, lambda client: client.connect(deadline)):
            raise combined_error(failures, len(clients), _NONE_APPLIED)

    async def _check_write_id(
        self, plans: list[Plan], progress: _WriteProgress, deadline: float
    ) -> bool:
        """Return whether every shard has the write.

        An earlier write under this id may have reached only some shards, so all are asked.
        """
        clients, tables = self._clients, tables_of(plans)[0]
        outcomes = await clients[0].waiter.gather(
            client.check_write_id(tables, progress.name, progress.digest, deadline)
            for client in clients
        )
        if failures := _renumbered(failures_in(clients, outcomes), plans):
            if any(map(is_stale, failures.values())):
                raise StaleLayout
            if all(error.reason == Reason.WRITE_ID_REUSED for error in failures.values()):
                raise _reused(failures, clients)
            raise combined_error(failures, len(clients), _NONE_APPLIED)
        return all(outcomes)

    async def _send(
        self, parts: list[list[Plan]], progress: _WriteProgress, deadline: float
    ) -> Failures:
        async def send(client: ShardClient) -> None:
            left_out = progress.left_out.get(client.index, ())
            ops = [op for op in parts[client.index] if op.table not in left_out]
            try:
                version = await client.remote.write(ops, progress.name, deadline, progress.digest)
            except OutcomeUnknown as error:
                # The error's advice suits only an unsharded server.
                progress.unknown[client] = error._with(advice="")
                raise
            except Error as error:
                # A shard checks the write id before the stamp, so it has not applied this write.
                if is_stale(error):
                    client.remote.unacknowledged.set(progress.name, None)
                    progress.unknown.pop(client, None)
                raise
            progress.unknown.pop(client, None)
            progress.versions[client.index] = version
            client.note_version(version)

        pending = progress.pending
        outcomes = await pending[0].waiter.gather(map(send, pending), inline=False)
        return failures_in(pending, outcomes)
