"""This module implements a blocking stream directly on gRPC's core, with no helper thread."""

import contextlib
import threading
import time
from typing import Any

import grpc

from hotrows._transport.grpc import forks
from hotrows._transport.grpc.batches import core, round_trip
from hotrows._transport.grpc.channel import Stream
from hotrows._transport.grpc.watchdog import Watchdog
from hotrows._wire import rpcs
from hotrows._wire.grpc_calls import CallFailed, Metadata

_STATUSES = {status.value[0]: status.name for status in grpc.StatusCode}
_FRESH_SECONDS = 0.005  # For this long after a reply, the stream is assumed to be open.


class _Batch:
    """A `_Batch` is a group of gRPC operations that completes with one event.

    The event of an empty batch is queued at once, behind the events that are already waiting.
    """

    __slots__ = ("operations",)

    def __init__(self, *operations: Any) -> None:
        self.operations = operations


class DirectStream(Stream):
    """A `DirectStream` is a stream whose caller takes gRPC's events on its own thread.

    Nothing takes events while the stream is idle, so only `poll` notices that it has ended.
    """

    def __init__(self, channel: Any, metadata: Metadata, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._headers = _Batch(
            core.SendInitialMetadataOperation(metadata, 0), core.ReceiveInitialMetadataOperation(0)
        )
        self._status = _Batch(core.ReceiveStatusOnClientOperation(0))
        # gRPC frees the call after its last event, so this set must hold only batches whose events
        # will still arrive.
        self._pending = {self._headers, self._status}
        self._starting = threading.Lock()
        self._cancelled = self._released = False
        self._fresh_until = 0.0
        flags = core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        path, opening = rpcs.STREAM.path.encode(), (self._headers, self._status)
        with forks.lock:
            try:
                self._call = channel._channel.segregated_call(
                    flags, path, None, None, metadata, None, [(b.operations, b) for b in opening]
                )
            except ValueError as error:  # Another thread closed the channel.
                raise CallFailed("CANCELLED", str(error)) from None
            forks.streams.add(self)

    def _start(self, batch: _Batch) -> _Batch:
        with self._starting:
            if self._pending and self._call.operate(batch.operations, batch):
                self._pending.add(batch)
        return batch

    def _take_event(self) -> None:
        try:
            batch = self._call.next_event().tag
            with self._starting:
                self._pending.discard(batch)  # An interrupt may have kept it from being added.
        except BaseException:  # A signal handler raised. gRPC may or may not have freed the call.
            self._interrupt()
            with self._starting:
                self._pending.clear()
            raise
        if batch is self._status:
            self._ended(None)

    def _wait(self, batch: _Batch, deadline: float) -> bool:
        """Wait for a batch, and return whether it completed."""
        self._watchdog.watch(interrupt := self._interrupt, deadline)
        try:
            while batch in self._pending and not self._cancelled:
                self._take_event()
        finally:
            self._watchdog.forget(interrupt)
        return batch not in self._pending

    def _interrupt(self) -> None:
        """Cancel the call from any thread, and wake the waiting caller with an empty batch.

        The empty batch is needed because a batch that sends does not end while the connection is
        stuck.
        """
        self.usable, self._cancelled = False, True
        self._call.cancel(grpc.StatusCode.CANCELLED.value[0], "Locally cancelled")
        self._start(_Batch())

    def poll(self) -> None:
        if self.usable and time.monotonic() > self._fresh_until:
            mark = self._start(_Batch())
            while mark in self._pending:
                self._take_event()

    async def headers(self, deadline: float) -> Metadata:
        if not self._wait(self._headers, deadline):
            raise CallFailed("CANCELLED")
        headers: Metadata = self._headers.operations[1].initial_metadata()
        return headers

    async def exchange(self, request: bytes, deadline: float) -> bytes:
        batch = self._start(_Batch(*round_trip(request)))
        reply: bytes | None = batch.operations[1].message() if self._wait(batch, deadline) else None
        if reply is None:
            raise await self.failure(deadline)
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return reply

    async def failure(self, deadline: float) -> CallFailed:
        # After the SDK cancels the call, the status is local, although the trailers may be the
        # server's.
        if not self._wait(self._status, deadline) or self._cancelled:
            return CallFailed("CANCELLED")
        (status,) = self._status.operations
        name = _STATUSES.get(status.code(), "UNKNOWN")
        return CallFailed(name, status.details(), status.trailing_metadata())

    def cancel(self) -> None:
        if self._released:
            return
        self._released = True
        self._interrupt()
        self._ended(None)
        # A batch of two operations includes a send, which never ends while the connection is stuck.
        # If one is pending, another thread waits for it.
        if all(len(batch.operations) < 2 for batch in self._pending.copy()):
            return self._release()
        with contextlib.suppress(RuntimeError):  # Python is exiting.
            threading.Thread(target=self._release, name="hotrows-cancel", daemon=True).start()

    def _release(self) -> None:
        try:
            while self._pending:
                self._take_event()
        finally:
            forks.streams.discard(self)
