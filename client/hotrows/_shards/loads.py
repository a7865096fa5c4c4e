"""A draft over shards: one Load call to each, staged on all before any switches."""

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
from hotrows._shards.failures import failures_in, named, partly_made, results_of
from hotrows._shards.shard_client import ShardClient
from hotrows._shards.split import Dealt
from hotrows._transport import LoadCall, checked
from hotrows._wire.error_codec import error_to_proto
from hotrows.v1 import hotrows_pb2 as pb

_POLL_SECONDS = 0.05
# The shards that a step went to, each with the positions of the rows that it got, if any.
_Sent = dict[ShardClient, NDArray[np.intp] | None]


class ShardedLoad(LoadCall):
    def __init__(self, members: list[ShardClient], patience: float) -> None:
        self._members, self._patience = members, patience
        self._calls: dict[ShardClient, LoadCall] = {}
        self.max_message_bytes = min(member.max_message_bytes for member in members)
        self._ticket = new_ticket()
        self._unanswered: deque[_Sent] = deque()
        self._begin = pb.LoadRequest.Begin()
        self._counts = [0] * len(members)  # Of the rows of the table being loaded.

    @classmethod
    async def open(cls, members: list[ShardClient], reach_by: float) -> Self:
        draft = cls(members, reach_by - time.monotonic())
        step = pb.LoadRequest(switch_id=switch_id(draft._ticket))

        async def join(member: ShardClient) -> None:
            call = draft._calls[member] = await member.load(reach_by)
            await call.send(step, reach_by)
            checked(await call.receive(reach_by))

        try:
            # All have joined before any can stage, so shard 0 knows of whatever the others hold.
            results_of(members, await members[0].at_once(map(join, members)))
            await switching.settle(members, reach_by, reach_by)
        except BaseException:
            draft.close()
            raise
        return draft

    def _reach_by(self, deadline: float) -> float:
        return min(deadline, time.monotonic() + self._patience)

    def _split(self, step: LoadRows) -> dict[ShardClient, tuple[LoadRows, NDArray[np.intp]]]:
        keys, rows, state = step
        shards, dealt, parts = len(self._members), None, {}
        if keys is not None:
            keys = keys if isinstance(keys, Strings) else integers("keys", keys, np.asarray)
            dealt = Dealt(keys, shards, self._begin.settings.HasField("num_rows"))
        before = sum(self._counts)
        for shard, member in enumerate(self._members):
            if dealt is None:
                own, at = None, np.arange((shard - before) % shards, len(rows), shards)
            else:
                own, at = dealt.keys(shard), dealt.positions(shard)
            if len(at):
                parts[member] = LoadRows(own, rows[at], None if state is None else state[at]), at
                self._counts[shard] += len(at)
        return parts

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None:
        steps: dict[ShardClient, Any] = dict.fromkeys(self._members, (step, None))
        if isinstance(step, LoadRows):
            steps = await self._members[0].offload(self._split, step)
        elif step.HasField("begin_model"):
            raise InvalidRequest(WHY_NO_MODELS)
        elif step.HasField("begin"):
            self._begin, self._counts = step.begin, [0] * len(self._members)
        elif step.HasField("end"):
            if (count := sum(self._counts)) != self._begin.size:
                raise InvalidRequest(f"{count:,} rows came, of {self._begin.size:,} announced")
            steps = {m: (pb.LoadRequest(end={"rows": self._counts[m.index]}), None) for m in steps}
        with self._ending_on_error():
            for member, (part, _) in steps.items():
                await self._calls[member].send(part, deadline)
        self._unanswered.append({member: at for member, (_, at) in steps.items()})

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """The calls would be out of step."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    async def receive(self, deadline: float) -> pb.LoadReply:
        sent, repeats, refusals = self._unanswered.popleft(), 0, {}
        with self._ending_on_error():
            replies = [await self._calls[member].receive(deadline) for member in sent]
        for member, reply in zip(sent, replies, strict=True):
            try:
                repeats += checked(reply).repeats
            except Error as error:
                refusals[member] = error
        if not refusals:
            return pb.LoadReply(repeats=repeats)
        refusal = _first_bad_row(refusals, sent) or named(refusals, len(sent))
        return pb.LoadReply(error=error_to_proto(refusal))

    async def commit(self, deadline: float) -> tuple[int, ...]:
        leader, *others = self._members
        try:
            await self._stage(others, deadline)
            first = await self._decide(leader, deadline)
        except Error as error:
            self.close()
            if not isinstance(error, OutcomeUnknown):
                await self._free_staged(deadline)
            raise
        reach_by = self._reach_by(deadline)
        states = await leader.at_once(
            switching.follow(m, first, reach_by, deadline) for m in others
        )
        versions = {}
        for member, state in zip(self._members, (first, *states), strict=True):
            if not isinstance(state, Error) and (version := self._version_in(state)) is not None:
                versions[member.index] = version
                member.saw(version)
        if len(versions) == len(self._members):
            return tuple(versions.values())
        failures = failures_in(others, states)
        lost = Unavailable("it no longer has what it staged, so load the tables again")
        failures = {m: failures.get(m, lost) for m in others if m.index not in versions}
        advice = "the next client to reach a shard that has it staged finishes it there"
        raise partly_made("the switch", versions, failures, advice)

    def _version_in(self, state: pb.Shard) -> int | None:
        return next((e.version for e in state.switched if e.ticket == self._ticket), None)

    async def _stage(self, others: list[ShardClient], deadline: float) -> None:
        outcomes = await others[0].at_once(self._calls[m].commit(deadline) for m in others)
        if failures := failures_in(others, outcomes):
            for member, error in failures.items():
                if isinstance(error, OutcomeUnknown):  # To stage is not to switch.
                    failures[member] = Unavailable(
                        "it did not answer when asked to stage the switch"
                    )
            raise named(failures, len(others), "; no shard has switched")

    async def _decide(self, leader: ShardClient, deadline: float) -> pb.Shard:
        """Return what shard 0 says once it has switched."""
        call, unknown = self._calls[leader], None
        try:
            await call.send(pb.LoadRequest(commit={"ticket": self._ticket}), deadline)
            checked(await call.receive(deadline))
        except OutcomeUnknown as error:
            unknown = error
        except Error as error:
            raise named({leader: error}, 1, "; no shard has switched") from None
        reach_by = self._reach_by(deadline)
        while True:
            try:
                state = await switching.state_of(leader, reach_by)
            except Error as error:
                advice = "the next client to reach all the shards finishes it on the others"
                raise unknown or partly_made("the switch", [0], {leader: error}, advice) from None
            if self._version_in(state) is not None:
                return state
            if switch_id(self._ticket) not in state.staged:
                raise Unavailable(f"{leader} failed before it had switched, and no shard has")
            await leader.sleep(_POLL_SECONDS)

    async def _free_staged(self, deadline: float) -> None:
        """If this fails, the next client to connect or to load does it."""
        leader = self._members[0]
        until = min(self._reach_by(deadline), time.monotonic() + 1.0)
        with contextlib.suppress(Error):
            while switch_id(self._ticket) in (await switching.state_of(leader, until)).staged:
                await leader.sleep(_POLL_SECONDS)
            await switching.settle(self._members, until, until)

    def close(self) -> None:
        for call in self._calls.copy().values():
            call.close()


def _first_bad_row(refusals: dict[ShardClient, Error], sent: _Sent) -> Error | None:
    """Return the refusal that one server would have made, if any is of a row."""
    bad_rows = [
        error._at(int(rows[error.position]))
        for member, error in refusals.items()
        if error.position is not None and (rows := sent[member]) is not None
    ]
    return min(bad_rows, key=lambda error: error.position or 0, default=None)
