"""This module runs a read on the shards, and joins their results."""

from collections.abc import Mapping
from typing import Any

from hotrows._common.errors import Error, InvalidRequest, KeyNotFound
from hotrows._common.planning.plan import Plan, check_out_shape
from hotrows._common.results import ReadResult
from hotrows._shards.failures import combined_error, failures_in, is_stale
from hotrows._shards.features import TableOp, by_table, join, renumbered
from hotrows._shards.layouts import Layouts, StaleLayout
from hotrows._shards.prevalidation import surely_valid
from hotrows._shards.shard_client import ShardClient
from hotrows._shards.split import Split, split
from hotrows._wire.requests import READ, encode_ops


def _stamped(plan: Plan, layouts: Layouts) -> Plan:
    if plan.tables is None:
        return plan._replace(stamp=layouts[plan.table].stamp)
    return plan._replace(stamp=tuple(layouts[table].stamp for table in plan.tables))


async def validate(
    client: ShardClient, plans: list[Plan], layouts: Layouts, field: int, deadline: float
) -> int:
    """Have a shard validate a whole request, which `field` marks as a READ or a WRITE.

    Raise the error that an unsharded server would, except for KeyNotFound. Return a write's digest.
    """
    stamped = [_stamped(plan, layouts) for plan in plans]
    try:
        return (await client.check(field, *encode_ops(stamped), deadline)).digest
    except Error as error:
        raise StaleLayout if is_stale(error) else combined_error({client: error}, 1) from None


async def _exchange(
    clients: list[ShardClient], parts: list[list[Plan]], deadline: float
) -> list[Any]:
    """Send each shard its part, and return each shard's results or Error.

    Lanes need no threads, because all the requests are sent before any reply is awaited. The parts
    that are large, or that find no idle lane, are then read concurrently.
    """
    outcomes: list[Any] = [None] * len(clients)
    started = []
    try:
        for at, client in enumerate(clients):
            lanes = client.connection.lanes()
            if sent := lanes.start_read(*encode_ops(parts[at]), parts[at], deadline):
                started.append((at, lanes, *sent))
        started.reverse()
        while started:
            at, lanes, lane, steps = started.pop()
            try:
                outcomes[at] = await lanes.finish_read(lane, steps, parts[at], deadline)
            except Error as error:
                outcomes[at] = error
    finally:
        for _, lanes, lane, _ in started:
            lanes.pool.discard(lane)
    if None in outcomes:
        left = [at for at, outcome in enumerate(outcomes) if outcome is None]
        later = await clients[0].waiter.gather(
            clients[at].connection.read(parts[at], deadline) for at in left
        )
        for at, outcome in zip(left, later, strict=True):
            outcomes[at] = outcome
    return outcomes


def _as_from_one_server(
    failures: Mapping[ShardClient, Error], ops: list[TableOp], splits: list[Split]
) -> Error | None:
    """Return the error of an unsharded server, or None unless every failure is about an id."""
    errors = []
    for client, error in failures.items():
        if error.op is None or error.position is None:
            return None
        position = int(splits[error.op].by_shard.positions(client.index)[error.position])
        error = error._at(ops[error.op].ids.start + position)
        errors.append(renumbered(error, [each.op for each in ops]))
    first = min(errors, key=lambda e: (not isinstance(e, KeyNotFound), e.op, e.position))
    if not isinstance(first, KeyNotFound):
        return first
    count = sum(each.count or 0 for each in errors if each.op == first.op)
    key = first._problem.rpartition(" at position ")[0]
    others = f" (as are {count - 1} more)" if count > 1 else ""
    return first._with(f"{key} at position {first.position} is absent{others}", count=count)


async def read(
    clients: list[ShardClient], plans: list[Plan], layouts: Layouts, deadline: float
) -> list[ReadResult]:
    if not surely_valid(plans, layouts, clients[0].max_message_bytes):
        await validate(clients[0], plans, layouts, READ, deadline)
    ops = by_table(plans)
    splits = [split(plan, layouts[plan.table], len(clients)) for plan, _, _ in ops]
    touched = {
        i for each in splits for i, at in enumerate(each.by_shard.spans) if at.stop > at.start
    }
    asked = clients
    if 0 < len(touched) < len(clients):
        asked = [client for client in clients if client.index in touched or client.version is None]
    parts = [[each.part(client.index) for each in splits] for client in asked]
    outcomes = await _exchange(asked, parts, deadline)

    if failures := failures_in(asked, outcomes):
        if any(map(is_stale, failures.values())):
            raise StaleLayout
        for client, error in failures.items():
            if isinstance(error, InvalidRequest):
                await validate(client, plans, layouts, READ, deadline)
        combined = renumbered(combined_error(failures, len(asked)), [each.op for each in ops])
        raise _as_from_one_server(failures, ops, splits) or combined
    if not plans:
        return []

    versions = [client.version or 0 for client in clients]
    for client, results in zip(asked, outcomes, strict=True):
        client.note_version(results[0].version)
        versions[client.index] = results[0].version
    for each in splits:
        if each.plan.out is not None:  # Check every `out` before writing to any.
            check_out_shape(each.plan.out, each.shape)
    version, joined = tuple(versions), []
    for op, each in enumerate(splits):
        answers = [(c.index, results[op]) for c, results in zip(asked, outcomes, strict=True)]
        found = each.found(answers)
        joined.append(ReadResult(each.rows(answers, found), found, version, each.plan.ids.shape))
    return join(plans, joined)
