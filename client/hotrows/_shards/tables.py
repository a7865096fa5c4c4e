"""This module creates, drops and describes tables on all shards."""

import secrets
from collections.abc import Iterable, Sequence

from hotrows._common.errors import Conflict, Error, OutcomeUnknown
from hotrows._shards.failures import combined_error, failures_in, is_stale, partly_applied, try_each
from hotrows._shards.layouts import LayoutCache, agreeing_parts, disagreement, is_unwritten
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb

_SUMMED = "size", "row_bytes", "state_bytes", "index_bytes", "device_bytes", "host_bytes"

_Parts = dict[ShardClient, pb.TableInfo]  # These are the parts of one table, by shard.


def total(parts: Sequence[pb.TableInfo]) -> pb.TableInfo:
    """Return the description of a whole table, given those of its parts."""
    info = pb.TableInfo(name=parts[0].name, settings=parts[0].settings)
    info.steps = max(part.steps for part in parts)
    for field in _SUMMED:
        setattr(info, field, sum(getattr(part, field) for part in parts))
    return info


def total_status(statuses: Iterable[pb.Status]) -> pb.Status:
    """Return shard 0's status, with the memory, logs and tables summed over all shards."""
    first, *others = statuses
    parts: dict[str, list[pb.TableInfo]] = {}
    for status in (first, *others):
        for table in status.tables:
            parts.setdefault(table.name, []).append(table)
    joined = pb.Status()
    joined.CopyFrom(first)
    for field in ("memory_free_bytes", "memory_total_bytes", "log_bytes"):
        setattr(joined, field, sum(getattr(status, field) for status in (first, *others)))
    del joined.tables[:]
    joined.tables.extend(total(parts[name]) for name in sorted(parts))
    return joined


def _existing_parts(clients: list[ShardClient], parts: Sequence[pb.TableInfo | Error]) -> _Parts:
    return {c: p for c, p in zip(clients, parts, strict=True) if isinstance(p, pb.TableInfo)}


async def create(
    layouts: LayoutCache, request: pb.CreateTableRequest, deadline: float
) -> pb.TableInfo:
    made = await _create_parts(layouts, request, deadline)
    # If a drop was under way, some shards may have answered with their parts of the older table.
    while len({part.stamp for part in made}) > 1:
        request.exist_ok = True
        try:
            made = await _create_parts(layouts, request, deadline)
        except Error as error:
            raise OutcomeUnknown(
                f"table '{request.name}' was dropped or replaced while it was being created, and "
                f"may be on only some shards ({error})",
                table=request.name,
            ) from None
    return total(made)


async def _create_parts(
    layouts: LayoutCache, request: pb.CreateTableRequest, deadline: float
) -> list[pb.TableInfo]:
    clients, name = layouts.clients, request.name
    parts = await layouts.parts(name, deadline, deadline)
    present = _existing_parts(clients, parts)
    leader = next(iter(present), clients[0])
    lacking = [client for client in clients if client not in present]
    stamps = {part.stamp for part in present.values()}
    # Creating empty parts in place of lost parts would hide the loss.
    can_complete = request.exist_ok and is_unwritten(parts)
    if len(stamps) > 1 or (present and lacking and not can_complete):
        raise Conflict(str(disagreement(name, parts)), table=name)
    # The leader decides between clients that race, and compares the settings with any existing
    # table.
    request.stamp = secrets.randbits(64)
    try:
        made = {leader: await leader.remote.call("CreateTable", request, deadline)}
    except Error as error:
        raise combined_error({leader: error}, 1) from None
    if not lacking and made[leader].stamp in stamps:
        # If the other shards were asked too, they could bring back parts that a drop has removed.
        return list(present.values())
    again = pb.CreateTableRequest(
        name=name, settings=request.settings, exist_ok=True, stamp=made[leader].stamp
    )
    others = [client for client in clients if client is not leader]
    outcomes = await leader.waiter.gather(
        c.remote.call("CreateTable", again, deadline) for c in others
    )
    made |= _existing_parts(others, outcomes)
    if not (failures := failures_in(others, outcomes)):
        return list(made.values())
    if not any(isinstance(error, OutcomeUnknown) for error in failures.values()):
        new = [client for client in made if client in lacking]
        if not (left := await _drop_parts({c: made[c] for c in new}, deadline)):
            raise combined_error(failures, len(clients))
        made = dict.fromkeys(left)
    advice = "create it again with exist_ok=True, or drop it"
    raise partly_applied(f"the creation of '{name}'", (c.index for c in made), failures, advice)


async def _drop_parts(parts: _Parts, deadline: float) -> dict[ShardClient, Error]:
    """Drop these parts and return the failures. Skip a part that a load has since replaced."""

    async def drop_part(client: ShardClient) -> None:
        request = pb.DropTableRequest(name=parts[client].name, stamp=parts[client].stamp)
        await client.remote.call("DropTable", request, deadline)

    failures = await try_each(list(parts), drop_part)
    return {client: error for client, error in failures.items() if not is_stale(error)}


async def drop(
    layouts: LayoutCache, request: pb.DropTableRequest, deadline: float
) -> pb.DropTableReply:
    while True:
        found = await layouts.parts(request.name, deadline, deadline)
        parts = _existing_parts(layouts.clients, found)
        if not parts:
            agreeing_parts(request.name, found)  # This raises the shards' NotFound.
        # Drop on the lowest shard first, normally shard 0, which orders the drop among the
        # switches.
        first = next(iter(parts))
        request.stamp = parts.pop(first).stamp
        try:
            await first.remote.call("DropTable", request, deadline)
            break
        except Error as error:
            if not is_stale(error):
                raise combined_error({first: error}, 1) from None
    layouts.forget([request.name])
    if failures := await _drop_parts(parts, deadline):
        applied = (client.index for client in layouts.clients if client not in failures)
        raise partly_applied(f"the drop of '{request.name}'", applied, failures, "drop it again")
    return pb.DropTableReply()
