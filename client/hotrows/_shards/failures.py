"""This module combines the errors of several shards into one error that names the shards."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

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
from hotrows._shards.shard_client import MembershipChanged, ShardClient

_T = TypeVar("_T")

_MAX_DESCRIBED = 3

Failures = dict[ShardClient, Error]


def is_stale(outcome: object) -> bool:
    """Return whether a shard reported that the request's table was dropped or replaced."""
    return isinstance(outcome, NotFound) or (
        isinstance(outcome, Conflict) and outcome.reason == Reason.TABLE_REPLACED
    )


def failures_in(clients: Sequence[ShardClient], outcomes: Sequence[object]) -> Failures:
    pairs = zip(clients, outcomes, strict=True)
    return {client: outcome for client, outcome in pairs if isinstance(outcome, Error)}


def _described(failures: Failures) -> str:
    causes = [
        str(error) if error.server else f"{client}: {error}" for client, error in failures.items()
    ]
    more = [client.index for client in failures][_MAX_DESCRIBED:]
    summary = [f"{format_shards(more)} failed too"] if more else []
    return "; ".join(causes[:_MAX_DESCRIBED] + summary)


def combined_error(failures: Failures, asked: int, note: str = "") -> Error:
    """Return one error for the failures among the `asked` shards.

    If every shard rejected the request for the same reason, the error names no shard.
    """
    first = next(iter(failures.values()))
    for error in failures.values():
        if isinstance(error, MembershipChanged):
            return error
    causes = {(type(e), e.reason, e.table, e.op, e.position) for e in failures.values()}
    alike = len(failures) == asked and len(causes) == 1
    if alike and isinstance(first, InvalidRequest | NotFound | Conflict | Denied):
        return first
    # Drop the version and a position within an op, because they hold for only one shard.
    position = first.position if first.op is None else None
    return first._with(_described(failures) + note, advice="", position=position, version=None)


def results_of(clients: Sequence[ShardClient], outcomes: Sequence[_T | Error]) -> list[_T]:
    """Return the shards' results, or raise a combined error if any shard failed."""
    if failures := failures_in(clients, outcomes):
        raise combined_error(failures, len(clients))
    return [outcome for outcome in outcomes if not isinstance(outcome, Error)]


async def on_each(clients: Sequence[ShardClient], work: Callable[[ShardClient], Any]) -> list[Any]:
    """Run `work` on each shard concurrently. Return the results, or raise a combined error."""
    return results_of(clients, await clients[0].waiter.gather(map(work, clients)))


async def try_each(clients: Sequence[ShardClient], work: Callable[[ShardClient], Any]) -> Failures:
    """Run `work` on each of any number of shards concurrently, and return the failures."""
    outcomes = await clients[0].waiter.gather(map(work, clients)) if clients else []
    return failures_in(clients, outcomes)


def partly_applied(
    change: str, applied: Iterable[int], failures: Failures, advice: str
) -> OutcomeUnknown:
    """Return the error for a change that may have applied on only some shards."""
    applied = tuple(sorted(applied))
    unknown = [c.index for c, error in failures.items() if isinstance(error, OutcomeUnknown)]
    rejected = [client.index for client in failures if client.index not in unknown]
    states = f"{format_shards(applied)} applied {change}" if applied else f"{change} is not settled"
    if rejected and applied:
        states += f", and {format_shards(rejected)} did not"
    if unknown:
        states += f", and {format_shards(unknown)} may have applied it"
    reason = Reason.PARTLY_APPLIED if applied else None
    error = OutcomeUnknown(f"{states} ({_described(failures)})", advice=advice, reason=reason)
    error.applied_shards = applied
    return error
