"""This module loads tables into all shards, and switches them in with a two-phase commit."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotrows._common.arrays import integers
from hotrows._common.chunks import LoadRows
from hotrows._common.errors import Error, InvalidRequest, OutcomeUnknown, Unavailable
from hotrows._common.shard_rules import WHY_NO_MODELS, new_ticket, switch_id
from hotrows._common.strings import Strings
from hotrows._shards import switching
from hotrows._shards.failures import combined_error, failures_in, on_each, partly_applied, try_each
from hotrows._shards.shard_client import ShardClient
from hotrows._shards.split import KeysByShard
from hotrows._transport import LoadCall, raise_if_error
from hotrows._wire.error_codec import error_to_proto
from hotrows.v1 import hotrows_pb2 as pb

_POLL_SECONDS = 0.05
# This maps the shards that got a step to the positions of their rows in it, if it had rows.
_Sent = dict[ShardClient, NDArray[np.intp] | None]


class ShardedLoad(LoadCall):
    """A `ShardedLoad` is a draft that has one Load call open to each shard.

    To commit, every other shard first stages the switch. Shard 0 then switches, which decides the
    outcome, and the other shards follow.
    """

    def __init__(self, clients: list[ShardClient], reach_seconds: float) -> None:
        self._clients, self._reach_seconds = clients, reach_seconds
        self._calls: dict[ShardClient, LoadCall] = {}
        self.max_message_bytes = min(client.max_message_bytes for client in clients)
        self._ticket = new_ticket()
        self._unanswered: deque[_Sent] = deque()
        self._begin = pb.LoadRequest.Begin()
        # The rows of the current table that each shard has been sent.
        self._counts = [0] * len(clients)

    @classmethod
    async def open(cls, clients: list[ShardClient], reach_by: float) -> Self:
        draft = cls(clients, reach_by - time.monotonic())
        step = pb.LoadRequest(switch_id=switch_id(draft._ticket))

        async def join(client: ShardClient) -> None:
            call = draft._calls[client] = await client.remote.load(reach_by)
            await call.request(step, reach_by)

        with draft._closing_on_error():
            # Every shard joins before any stages, so shard 0 knows of each switch that the others
            # hold.
            await on_each(clients, join)
            await switching.resolve_staged(clients, reach_by, reach_by)
        return draft

    def _reach_by(self, deadline: float) -> float:
        return min(deadline, time.monotonic() + self._reach_seconds)

    def _split(self, step: LoadRows) -> dict[ShardClient, tuple[LoadRows, NDArray[np.intp]]]:
        keys, rows, state = step
        shards, by_shard, parts = len(self._clients), None, {}
        if keys is not None:
            keys = keys if isinstance(keys, Strings) else integers("keys", keys, np.asarray)
            by_shard = KeysByShard(keys, shards, self._begin.settings.HasField("num_rows"))
        before = sum(self._counts)
        for shard, client in enumerate(self._clients):
            if by_shard is None:
                own, at = None, np.arange((shard - before) % shards, len(rows), shards)
            else:
                own, at = by_shard.keys(shard), by_shard.positions(shard)
            if len(at):
                parts[client] = LoadRows(own, rows[at], None if state is None else state[at]), at
                self._counts[shard] += len(at)
        return parts

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None:
        steps: dict[ShardClient, Any] = dict.fromkeys(self._clients, (step, None))
        if isinstance(step, LoadRows):
            steps = await self._clients[0].waiter.offload(self._split, step)
        elif step.HasField("begin_model"):
            raise InvalidRequest(WHY_NO_MODELS)
        elif step.HasField("begin"):
            self._begin, self._counts = step.begin, [0] * len(self._clients)
        elif step.HasField("end"):
            if (count := sum(self._counts)) != self._begin.size:
                raise InvalidRequest(f"{count:,} rows came, of {self._begin.size:,} announced")
            steps = {c: (pb.LoadRequest(end={"rows": self._counts[c.index]}), None) for c in steps}
        with self._closing_on_error():
            for client, (part, _) in steps.items():
                await self._calls[client].send(part, deadline)
        self._unanswered.append({client: at for client, (_, at) in steps.items()})

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close all the calls on an exception, because they would be out of step after it."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    async def receive(self, deadline: float) -> pb.LoadReply:
        sent, repeats, errors = self._unanswered.popleft(), 0, {}
        with self._closing_on_error():
            replies = [await self._calls[client].receive(deadline) for client in sent]
        for client, reply in zip(sent, replies, strict=True):
            try:
                repeats += raise_if_error(reply).repeats
            except Error as error:
                errors[client] = error
        if not errors:
            return pb.LoadReply(repeats=repeats)
        first_error = _first_bad_row(errors, sent) or combined_error(errors, len(sent))
        return pb.LoadReply(error=error_to_proto(first_error))

    async def commit(self, deadline: float) -> tuple[int, ...]:
        leader, *others = self._clients
        try:
            await self._stage(others, deadline)
            first = await self._commit_on_leader(leader, deadline)
        except Error as error:
            self.close()
            if not isinstance(error, OutcomeUnknown):
                await self._free_staged(deadline)
            raise
        reach_by = self._reach_by(deadline)
        states = await leader.waiter.gather(
            switching.finish_switches(c, first, reach_by, deadline) for c in others
        )
        versions = {}
        for client, state in zip(self._clients, (first, *states), strict=True):
            if not isinstance(state, Error) and (version := self._version_in(state)) is not None:
                versions[client.index] = version
                client.note_version(version)
        if len(versions) == len(self._clients):
            return tuple(versions.values())
        failures = failures_in(others, states)
        lost = Unavailable("it no longer has what it staged, so load the tables again")
        failures = {c: failures.get(c, lost) for c in others if c.index not in versions}
        advice = "the next client to reach a shard that has it staged finishes it there"
        raise partly_applied("the switch", versions, failures, advice)

    def _version_in(self, state: pb.Shard) -> int | None:
        return next((e.version for e in state.switched if e.ticket == self._ticket), None)

    async def _stage(self, others: list[ShardClient], deadline: float) -> None:
        if failures := await try_each(others, lambda client: self._calls[client].commit(deadline)):
            unanswered = Unavailable("it did not answer when asked to stage the switch")
            for client, error in failures.items():
                if isinstance(error, OutcomeUnknown):  # Staging changes no live table.
                    failures[client] = unanswered
            raise combined_error(failures, len(others), "; no shard has switched")

    async def _commit_on_leader(self, leader: ShardClient, deadline: float) -> pb.Shard:
        """Commit on shard 0, and return its state once it has switched."""
        call, unknown = self._calls[leader], None
        try:
            await call.request(pb.LoadRequest(commit={"ticket": self._ticket}), deadline)
        except OutcomeUnknown as error:
            unknown = error
        except Error as error:
            raise combined_error({leader: error}, 1, "; no shard has switched") from None
        reach_by = self._reach_by(deadline)
        while True:
            try:
                state = await switching.state_of(leader, reach_by)
            except Error as error:
                advice = "the next client to reach all the shards finishes it on the others"
                unfinished = partly_applied("the switch", [0], {leader: error}, advice)
                raise unknown or unfinished from None
            if self._version_in(state) is not None:
                return state
            if switch_id(self._ticket) not in state.staged:
                raise Unavailable(f"{leader} failed before it had switched, and no shard has")
            await leader.waiter.sleep(_POLL_SECONDS)

    async def _free_staged(self, deadline: float) -> None:
        """Drop the staged switch. If this fails, the next client to connect or load drops it."""
        leader = self._clients[0]
        until = min(self._reach_by(deadline), time.monotonic() + 1.0)
        with contextlib.suppress(Error):
            while switch_id(self._ticket) in (await switching.state_of(leader, until)).staged:
                await leader.waiter.sleep(_POLL_SECONDS)
            await switching.resolve_staged(self._clients, until, until)

    def close(self) -> None:
        for call in self._calls.copy().values():
            call.close()


def _first_bad_row(errors: dict[ShardClient, Error], sent: _Sent) -> Error | None:
    """Return the error that an unsharded server would raise, if any error is about a row."""
    bad_rows = [
        error._at(int(rows[error.position]))
        for client, error in errors.items()
        if error.position is not None and (rows := sent[client]) is not None
    ]
    return min(bad_rows, key=lambda error: error.position or 0, default=None)
