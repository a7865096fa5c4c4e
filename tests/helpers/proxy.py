"""This module has a gRPC proxy that drops some of a stream's messages."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from hotrows._wire.protocol import LANE_HEADER
from hotrows.v1 import hotrows_pb2 as pb

SERVICE = "hotrows.v1.Hotrows"


class LossyProxy(contextlib.AbstractContextManager):
    """A `LossyProxy` forwards calls to a server, and loses the writes or replies that a test picks.

    Each write consumes the next entry of `fates`, and is forwarded normally if there is none.
    With "reply", the write is forwarded and the call then ends with no reply. With "request", the
    call ends at once. With "silence", the write is forwarded and its reply never comes. `then`
    runs after each of these.
    """

    def __init__(self, target):
        self.fates, self.writes, self.then = [], [], lambda: None
        self._channels = []
        self.aim(target)
        handlers = {"Stream": grpc.stream_stream_rpc_method_handler(self._stream)}
        self._server = grpc.server(
            ThreadPoolExecutor(16), [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def aim(self, target):
        self._channels.append(grpc.insecure_channel(target))

    def headers(self, given):
        """Return a stream's headers. They offer no lane, by which writes would bypass the proxy."""
        return [pair for pair in given if pair[0] != LANE_HEADER]

    def __exit__(self, *_):
        self._server.stop(0).wait()
        for channel in self._channels:
            channel.close()

    def _stream(self, requests, context):
        def open_call(*messages):
            return self._channels[-1].stream_stream(f"/{SERVICE}/Stream")(iter(messages))

        context.send_initial_metadata(self.headers(open_call().initial_metadata()))
        for message in requests:
            request, fate = pb.StreamRequest.FromString(message), None
            if request.HasField("write"):
                self.writes.append(request.write)
                fate = self.fates.pop(0) if self.fates else None
            reply = None if fate == "request" else next(open_call(message))
            if fate is None:
                yield reply
                continue
            self.then()
            if fate != "silence":
                context.abort(grpc.StatusCode.UNAVAILABLE, "the proxy lost it")
