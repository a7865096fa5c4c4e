"""Creates, drops and describes tables on all shards."""

import secrets
from collections.abc import Iterable, Mapping, Sequence

from hotrows._common.errors import Conflict, Error, OutcomeUnknown
from hotrows._shards.failures import failures_in, is_stale, named, partly_made
from hotrows._shards.layouts import Layouts, Parts, disagreement, is_unwritten, whole
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb

_SUMMED = "size", "row_bytes", "state_bytes", "index_bytes", "device_bytes", "host_bytes"


def total(parts: Sequence[pb.TableInfo]) -> pb.TableInfo:
    info = pb.TableInfo(name=parts[0].name, settings=parts[0].settings)
    info.steps = max(part.steps for part in parts)
    for field in _SUMMED:
        setattr(info, field, sum(getattr(part, field) for part in parts))
    return info


def total_status(statuses: Iterable[pb.Status]) -> pb.Status:
    """Return shard 0's, with the memory, the logs and the tables of all."""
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


def _existing_parts(members: list[ShardClient], parts: Parts) -> dict[ShardClient, pb.TableInfo]:
    return {m: p for m, p in zip(members, parts, strict=True) if isinstance(p, pb.TableInfo)}


async def create(
    members: list[ShardClient], layouts: Layouts, request: pb.CreateTableRequest, deadline: float
) -> pb.TableInfo:
    made = await _create_parts(members, layouts, request, deadline)
    # If a drop was under way, some shards may have answered with their parts of the older table.
    while len({part.stamp for part in made}) > 1:
        request.exist_ok = True
        try:
            made = await _create_parts(members, layouts, request, deadline)
        except Error as error:
            raise OutcomeUnknown(
                f"table '{request.name}' was dropped or replaced while it was being created, and "
                f"may be on only some shards ({error})",
                table=request.name,
            ) from None
    return total(made)


async def _create_parts(
    members: list[ShardClient], layouts: Layouts, request: pb.CreateTableRequest, deadline: float
) -> list[pb.TableInfo]:
    name = request.name
    parts = await layouts.parts(name, deadline, deadline)
    present = _existing_parts(members, parts)
    leader = next(iter(present), members[0])
    lacking = [member for member in members if member not in present]
    stamps = {part.stamp for part in present.values()}
    # To make empty rows in the place of lost ones would hide the loss.
    can_complete = request.exist_ok and is_unwritten(parts)
    if len(stamps) > 1 or (present and lacking and not can_complete):
        raise Conflict(str(disagreement(name, parts)), table=name)
    # One shard decides between clients that race, and checks the settings against what is there.
    request.stamp = secrets.randbits(64)
    try:
        made = {leader: await leader.call("CreateTable", request, deadline)}
    except Error as error:
        raise named({leader: error}, 1) from None
    if not lacking and made[leader].stamp in stamps:
        # If the other shards were asked too, they could bring back parts that a drop has removed.
        return list(present.values())
    again = pb.CreateTableRequest(
        name=name, settings=request.settings, exist_ok=True, stamp=made[leader].stamp
    )
    others = [member for member in members if member is not leader]
    outcomes = await leader.at_once(m.call("CreateTable", again, deadline) for m in others)
    made |= {
        m: each for m, each in zip(others, outcomes, strict=True) if not isinstance(each, Error)
    }
    if not (failures := failures_in(others, outcomes)):
        return list(made.values())
    if not any(isinstance(error, OutcomeUnknown) for error in failures.values()):
        new = [member for member in made if member in lacking]
        if not (left := await _drop_parts({m: made[m] for m in new}, deadline)):
            raise named(failures, len(members))
        made = dict.fromkeys(left)
    advice = "create it again with exist_ok=True, or drop it"
    raise partly_made(f"the creation of '{name}'", (m.index for m in made), failures, advice)


async def _drop_parts(
    parts: Mapping[ShardClient, pb.TableInfo], deadline: float
) -> dict[ShardClient, Error]:
    """Return the failures. A part that a load has replaced meanwhile is left as it is."""
    if not (members := list(parts)):
        return {}
    requests = (pb.DropTableRequest(name=part.name, stamp=part.stamp) for part in parts.values())
    calls = (m.call("DropTable", r, deadline) for m, r in zip(members, requests, strict=True))
    failures = failures_in(members, await members[0].at_once(calls))
    return {member: error for member, error in failures.items() if not is_stale(error)}


async def drop(
    members: list[ShardClient], layouts: Layouts, request: pb.DropTableRequest, deadline: float
) -> pb.DropTableReply:
    while True:
        found = await layouts.parts(request.name, deadline, deadline)
        parts = _existing_parts(members, found)
        if not parts:
            whole(request.name, found)
        # Shard 0 first, where it takes its turn among the switches.
        first = next(iter(parts))
        request.stamp = parts.pop(first).stamp
        try:
            await first.call("DropTable", request, deadline)
            break
        except Error as error:
            if not is_stale(error):
                raise named({first: error}, 1) from None
    layouts.forget([request.name])
    if failures := await _drop_parts(parts, deadline):
        applied = (member.index for member in members if member not in failures)
        raise partly_made(f"the drop of '{request.name}'", applied, failures, "drop it again")
    return pb.DropTableReply()
