"""This module implements the Load RPC over gRPC."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from hotrows._common.chunks import LoadRows
from hotrows._common.errors import Error, OutcomeUnknown, Timeout, Unavailable
from hotrows._transport import LoadCall, proxies
from hotrows._transport.grpc.channel import Stream
from hotrows._transport.grpc.silence import SilenceMonitor
from hotrows._wire import requests
from hotrows._wire.grpc_calls import CallFailed
from hotrows.v1 import hotrows_pb2 as pb


class RemoteLoad(LoadCall):
    """A `RemoteLoad` is a Load call to one server.

    It is never retried, because the server discards the draft when the call ends.
    """

    def __init__(self, stream: Stream, address: str, monitor: SilenceMonitor) -> None:
        self._stream, self._address, self._monitor = stream, address, monitor
        self.max_message_bytes = stream.max_message_bytes
        self._committing = False

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None:
        if isinstance(step, LoadRows):
            message = requests.encode_rows(step.keys, step.rows, step.state)
        else:
            message = step.SerializeToString()
            self._committing = step.HasField("commit") and not self._stream.ended
        with self._waiting(deadline):
            await self._stream.send(message, deadline)

    async def receive(self, deadline: float) -> pb.LoadReply:
        with self._waiting(deadline):
            return pb.LoadReply.FromString(await self._stream.receive(deadline))

    @contextlib.contextmanager
    def _waiting(self, deadline: float) -> Iterator[None]:
        """Turn a failure into the load's error, and tell the monitor if no answer comes."""
        began = time.monotonic()
        if self._stream.proxy:
            self._monitor.watch_proxied(self._stream)
        try:
            yield
        except asyncio.CancelledError:
            self._monitor.unanswered(began)
            raise
        except CallFailed as failure:
            if failure.has_expired(deadline):
                self._monitor.unanswered(began)
            raise self._error(failure, deadline) from None
        self._stream.used_at = time.monotonic()

    def _error(self, failure: CallFailed, deadline: float) -> Error:
        self.close()
        if failure.rejection is not None:
            return failure.rejection
        expired = time.monotonic() >= deadline
        why = "time ran out" if expired else f"the connection broke ({failure})"
        proxy = self._stream.proxy
        advice = proxies.limits_advice(proxy) if proxy and not expired else ""
        if self._committing:
            return OutcomeUnknown(
                f"the switch was sent to {self._address}, but {why} before its answer came, so it "
                "may have applied",
                advice=advice,
                server=self._address,
            )
        return (Timeout if expired else Unavailable)(
            f"{why} during a load into {self._address}; nothing changed, so start it again",
            advice=advice,
            server=self._address,
        )

    def close(self) -> None:
        self._stream.cancel()
