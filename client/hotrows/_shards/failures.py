"""Says which shard an error came from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from hotrows._common.errors import (
    Conflict,
    Denied,
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    Reason,
)
from hotrows._common.shard_rules import format_shards
from hotrows._shards.shard_client import Regrouped, ShardClient

_T = TypeVar("_T")

_MOST_NAMED = 3


def is_stale(outcome: object) -> bool:
    """Whether a shard no longer has the table that a request was made for."""
    return isinstance(outcome, NotFound) or (
        isinstance(outcome, Conflict) and outcome.reason == Reason.TABLE_REPLACED
    )


def failures_in(
    members: Sequence[ShardClient], outcomes: Sequence[object]
) -> dict[ShardClient, Error]:
    pairs = zip(members, outcomes, strict=True)
    return {member: outcome for member, outcome in pairs if isinstance(outcome, Error)}


def _described(failures: Mapping[ShardClient, Error]) -> str:
    causes = [
        str(error) if error.server else f"{member}: {error}" for member, error in failures.items()
    ]
    more = [member.index for member in failures][_MOST_NAMED:]
    return "; ".join(causes[:_MOST_NAMED] + ([f"{format_shards(more)} failed too"] if more else []))


def named(failures: Mapping[ShardClient, Error], asked: int, note: str = "") -> Error:
    """Return one error for all. A request that is wrong for every shard is no one shard's fault."""
    first = next(iter(failures.values()))
    for error in failures.values():
        if isinstance(error, Regrouped):
            return error
    causes = {(type(e), e.reason, e.table, e.op, e.position) for e in failures.values()}
    alike = len(failures) == asked and len(causes) == 1
    if alike and isinstance(first, InvalidRequest | NotFound | Conflict | Denied):
        return first
    # A position in an op would be in one shard's part of it, and a version would be one shard's.
    position = first.position if first.op is None else None
    return first._with(_described(failures) + note, advice="", position=position, version=None)


def results_of(members: Sequence[ShardClient], outcomes: Sequence[_T | Error]) -> list[_T]:
    if failures := failures_in(members, outcomes):
        raise named(failures, len(members))
    return [outcome for outcome in outcomes if not isinstance(outcome, Error)]


def partly_made(
    change: str, applied: Iterable[int], failures: Mapping[ShardClient, Error], advice: str
) -> OutcomeUnknown:
    applied = tuple(sorted(applied))
    unsure = [m.index for m, error in failures.items() if isinstance(error, OutcomeUnknown)]
    refused = [member.index for member in failures if member.index not in unsure]
    states = [
        f"{format_shards(applied)} applied {change}" if applied else f"{change} is not settled"
    ]
    states += [f"{format_shards(refused)} did not"] * bool(refused and applied)
    states += [f"{format_shards(unsure)} may have applied it"] * bool(unsure)
    problem = f"{', and '.join(states)} ({_described(failures)})"
    error = OutcomeUnknown(
        problem, advice=advice, reason=Reason.PARTLY_APPLIED if applied else None
    )
    error.applied_shards = applied
    return error
