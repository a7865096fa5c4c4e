"""This module has a raw lane client, and proxies that let tests interfere with lanes."""

import contextlib
import socket
import threading

import grpc
import numpy as np

import hotrows
from hotrows._common.arrays import to_host
from hotrows._common.planning.plan import plan_reads
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.lanes.connecting import Dialler
from hotrows._wire import lane_frames
from hotrows._wire.lane_frames import Method
from hotrows._wire.protocol import LANE_HEADER
from hotrows._wire.requests import encode_ops
from proxy import LossyProxy
from support import metric

MIB = 1 << 20


def lane_header(server, **options):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream("/hotrows.v1.Hotrows/Stream")(iter(()), **options)
        return dict(call.initial_metadata()).get(LANE_HEADER)


def offer_of(server):
    return lane_frames.LaneOffer.parse(lane_header(server))[0]


def raw_lane(offer, tls=None):
    lane = Dialler(Endpoint("127.0.0.1:1", "", tls, True)).dial(offer)
    lane.settimeout(60)
    return lane


def head(size, method=Method.READ, part=0, parts=1, client=7, timeout=60, transfer=0):
    return lane_frames.request_head(size, method, part, parts, client, timeout, transfer)


def frame(ids, table="T", client=7, **fields):
    body = b"".join(encode_ops(plan_reads([hotrows.Lookup(table, ids)], to_host))[0])
    return head(len(body), client=client, **fields) + body


def reply_on(lane):
    """Return the status and the body of the next reply."""
    with lane.makefile("rb") as file:
        size, answer, *_ = lane_frames.REPLY_HEAD.unpack(file.read(lane_frames.REPLY_HEAD.size))
        return answer, file.read(size)


def rows_on(lane):
    answer, body = reply_on(lane)
    assert answer == lane_frames.DONE, body
    return np.frombuffer(body[4:], np.float32).tolist()


def ends(lane):
    """Return whether the server closes the lane, ignoring anything that it sends first."""
    with contextlib.suppress(ConnectionError):
        while lane.recv(MIB):
            pass
    return True


def lane_reads(server):
    return metric(server, "hotrows_lane_reads_total", result="answered")


def lane_requests(server, **labels):
    return metric(server, "hotrows_lane_requests_total", **labels)


class OfferingProxy(LossyProxy):
    """An `OfferingProxy` forwards a stream, and replaces or removes its lane header."""

    def __init__(self, target, header):
        self.header = header
        super().__init__(target)

    def headers(self, given):
        others = [pair for pair in given if pair[0] != LANE_HEADER]
        return others + ([] if self.header is None else [(LANE_HEADER, self.header)])


class Tunnel(contextlib.AbstractContextManager):
    """A `Tunnel` relays connections to a port.

    It holds replies back while `flowing` is clear, and forwards them at most `piece` bytes at a
    time.
    """

    def __init__(self, port, piece=MIB):
        self._target, self._piece = ("127.0.0.1", port), piece
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.flowing, self.received, self._sockets = threading.Event(), bytearray(), []
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            for _ in range(10_000):
                near, _ = self._listener.accept()
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far := socket.create_connection(self._target)]
                for way in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._relay, args=way, daemon=True).start()

    def _relay(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(self._piece if replies else MIB):
                if replies:
                    self.flowing.wait(60)
                else:
                    self.received += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for each in self._sockets.copy():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for each in (self._listener, *self._sockets):
            each.close()
