"""This module defines the asyncio draft, which is the client's side of the Load RPC."""

import contextlib
import logging
import time
import warnings
import weakref
from collections import deque
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Self, Unpack

from numpy.typing import DTypeLike

from hotrows._common import scalars
from hotrows._common.chunks import LoadRows
from hotrows._common.dtypes import float_code
from hotrows._common.errors import Error, InvalidRequest, OutcomeUnknown, Timeout
from hotrows._common.results import Version
from hotrows._files import load_messages
from hotrows._files.load_options import (
    LoadOptions,
    TableSpec,
    given,
    read_options,
    summary,
    table_spec,
)
from hotrows._files.progress import Progress
from hotrows._files.source import Source
from hotrows._transport import raise_if_error
from hotrows.v1 import hotrows_pb2 as pb

if TYPE_CHECKING:
    from hotrows._client import Client

_log = logging.getLogger("hotrows")

# This many messages may await replies, so that reading the source, sending and filling the table
# overlap.
_MAX_UNANSWERED = 4


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + scalars.seconds(timeout)


class Draft:
    """A `Draft` collects tables and models, and switches them in together.

    The switch happens when the `with` block ends, unless the block raises.
    """

    def __init__(self, client: "Client", release: str | None, timeout: float | None) -> None:
        self._client, self._transport = client, client._transport
        self._release, self._timeout = release, timeout
        self._deadline = _deadline(timeout)
        self._entered = self._open = False
        self._lock = self._transport.waiter.lock()
        # Loads that have not succeeded, such as "table 'users'".
        self._unfinished: set[str] = set()
        self._look_at = ""  # What the user should check if a load outside a release gets no reply.
        # The range of rows in each request that awaits a reply.
        self._unanswered: deque[range] = deque()
        self._version: Version | None = None

    @property
    def version(self) -> Version | None:
        """The version at which the draft was switched in, or None before that."""
        return self._version

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InvalidRequest("a draft is for one `with` block; call publish() again")
        self._entered, self._deadline = True, _deadline(self._timeout)
        self._call = await self._transport.load(self._client._deadline(self._timeout))
        self._end = weakref.finalize(self, self._call.close)
        try:
            if self._release is not None:
                await self._request(pb.LoadRequest(release=self._release), self._deadline)
        except BaseException:
            self._end()
            raise
        self._open = True
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                # Offload a call that does nothing, so that the event loop can start the loads that
                # were scheduled as tasks.
                await self._transport.waiter.offload(lambda: None)
                async with self._lock:
                    await self._commit()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._open = False
        self._end()

    async def _commit(self) -> None:
        self._open = False
        if self._unfinished:
            raise InvalidRequest(
                f"nothing was published, since {min(self._unfinished)} was not loaded whole"
            )
        if time.monotonic() >= self._deadline:
            raise Timeout("time ran out before the switch, and nothing changed")
        try:
            self._version = await self._call.commit(self._deadline)
        except OutcomeUnknown as error:
            if error.applied_shards:
                raise
            look = self._look_at if self._release is None else "releases()"
            raise OutcomeUnknown(f"{error}; look at {look} to learn whether it has") from None

    async def load(
        self,
        name: str,
        source: Any,
        *,
        timeout: float | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        """Load the table that will have this name. The options are those of `Client.load`.

        A draft runs one load at a time. If a load raises, the draft cannot be published until that
        name has been loaded successfully.
        """
        await self._load(name, source, True, timeout, options)

    async def load_model(
        self,
        name: str,
        source: Any,
        *,
        dtype: DTypeLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Load the model that will have this name. The sources are those of `Client.load_model`.

        As with `load`, a failure blocks publishing until that name has been loaded successfully.
        """
        await self._load_model(name, source, dtype, True, timeout)

    async def _load(
        self, name: str, source: Any, replace: bool, timeout: float | None, options: LoadOptions
    ) -> Source:
        name = scalars.table_name(name)
        async with self._loading("table", name, timeout) as deadline:
            try:
                return await self._fill(name, source, replace, given(options), deadline)
            except InvalidRequest as error:
                error.table = name  # File readers do not know the table's name.
                raise

    async def _load_model(
        self, name: str, source: Any, dtype: DTypeLike | None, replace: bool, timeout: float | None
    ) -> None:
        # A late import keeps `import hotrows` fast.
        from hotrows._files.onnx_file import read_model

        name = scalars.table_name(name, "model")
        async with self._loading("model", name, timeout) as deadline:
            code: Any = None if dtype is None else float_code(dtype)
            data = await self._transport.waiter.offload(read_model, source)
            begin = pb.LoadRequest.BeginModel(
                model=name, size=len(data), dtype=code, replace=replace
            )
            await self._request(pb.LoadRequest(begin_model=begin), deadline)
            await self._send_model(data, deadline)
            await self._request(pb.LoadRequest(end={}), deadline)

    @contextlib.asynccontextmanager
    async def _loading(self, kind: str, name: str, timeout: float | None) -> AsyncIterator[float]:
        """Wait for other loads, and yield the deadline. The load fails if the block raises."""
        self._unfinished.add(what := f"{kind} {name!r}")
        self._look_at = f"the {kind}"
        deadline = min(self._deadline, _deadline(timeout))
        async with self._lock:
            if not self._open:
                raise InvalidRequest(
                    "this draft is not open: use it inside `with db.publish(...) as draft`, and "
                    "start again once a connection has broken or time has run out"
                )
            self._unfinished.add(what)  # A load of the same name may have ended meanwhile.
            try:
                yield deadline
            except Exception:
                await self._discard_load(deadline)
                raise
            except BaseException:
                self._abandon()
                raise
            self._unfinished.remove(what)

    async def _discard_load(self, deadline: float) -> None:
        """Discard the failed load on the server, and keep the draft if the call still works."""
        try:
            await self._send(pb.LoadRequest(discard={}), range(0), deadline)
            while self._unanswered:
                await self._receive(deadline)
        except BaseException as error:
            self._abandon()
            if not isinstance(error, Error):
                raise

    async def _fill(
        self, name: str, data: Any, replace: bool, chosen: dict[str, Any], deadline: float
    ) -> Source:
        from hotrows._files.detect import open_source  # A late import keeps `import hotrows` fast.

        transport, reach_by = self._transport, min(deadline, self._client._deadline(None))
        live = await transport.settings_of(name, deadline, reach_by) if replace else None
        source = await transport.waiter.offload(open_source, data, read_options(chosen, live))
        table, total = table_spec(name, source, chosen, live), source.found.num_rows
        described = summary(source)
        _log.info("loading table %r from %s", name, described)
        begin = pb.LoadRequest.Begin(
            table=name,
            settings=table.settings.to_proto(),
            size=total,
            replace=replace,
            steps=table.steps,
            state=table.state,
        )
        await self._request(pb.LoadRequest(begin=begin), deadline)
        keep_last = chosen.get("duplicates") == "last"
        with Progress(described, total, chosen.get("progress")) as progress:
            await self._send_rows(source, table, keep_last, progress, deadline)
            await self._request(pb.LoadRequest(end={}), deadline)
        return source

    async def _send_rows(
        self, source: Source, table: TableSpec, keep_last: bool, progress: Progress, deadline: float
    ) -> None:
        """Send all the rows. A duplicate key is an error, or only a warning with `keep_last`."""
        offload = self._transport.waiter.offload
        messages = load_messages.messages(source, table, self._call.max_message_bytes)
        sent, more, repeats, first = 0, True, 0, ""
        while more or self._unanswered:
            if more and len(self._unanswered) < _MAX_UNANSWERED:
                if message := await offload(next, messages, None):
                    span = range(sent, sent + len(message.rows))
                    await self._send(message, span, deadline)
                    sent = span.stop
                more = message is not None
                continue
            span = self._unanswered[0]
            try:
                reply = raise_if_error(await self._receive(deadline))
            except InvalidRequest as error:
                raise await offload(load_messages.located, error, source, span.start) from None
            if reply.repeats and not repeats:
                first, row = await offload(load_messages.duplicate, source, span.start, span.stop)
                if not keep_last:
                    raise InvalidRequest(
                        first,
                        advice="pass duplicates='last' to keep the last of each",
                        position=row,
                        source=source.name,
                    )
            repeats += reply.repeats
            progress.advance(len(span))
        if repeats:
            warnings.warn(f"{first}; {repeats:,} rows gave way to later ones", stacklevel=2)

    async def _send_model(self, data: bytes, deadline: float) -> None:
        size = min(self._call.max_message_bytes, load_messages.MESSAGE_BYTES)
        for at in range(0, len(data), size):
            if len(self._unanswered) == _MAX_UNANSWERED:
                raise_if_error(await self._receive(deadline))
            await self._send(pb.LoadRequest(model_data=data[at : at + size]), range(0), deadline)
        while self._unanswered:
            raise_if_error(await self._receive(deadline))

    async def _send(self, step: pb.LoadRequest | LoadRows, span: range, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise Timeout("the load's time ran out, and nothing changed; allow a longer timeout")
        await self._call.send(step, deadline)
        # Append after sending, because a step that raises gets no reply.
        self._unanswered.append(span)

    async def _receive(self, deadline: float) -> pb.LoadReply:
        self._unanswered.popleft()
        return await self._call.receive(deadline)

    async def _request(self, step: pb.LoadRequest, deadline: float) -> None:
        await self._send(step, range(0), deadline)
        raise_if_error(await self._receive(deadline))

    def __repr__(self) -> str:
        return f"<hotrows draft of release {self._release!r} of {self._transport}>"
