"""This module has a raw lane client, and proxies that let tests interfere with lanes."""

import asyncio
import contextlib
import socket
import threading

import grpc
import numpy as np
import pytest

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
from support import _loop, metric

MIB = 1 << 20
both_clients = pytest.mark.parametrize("way", ["lane", "aio_lane"])


def lane_header(server, **options):
    with Endpoint(server.address, "", getattr(server, "tls", None), True).open_channel(
        grpc
    ) as channel:
        call = channel.stream_stream("/hotrows.v1.Hotrows/Stream")(iter(()), **options)
        return dict(call.initial_metadata()).get(LANE_HEADER)


def offer_of(server):
    return lane_frames.LaneOffer.parse(lane_header(server))[0]


def change_offers(monkeypatch, **fields):
    """Change every offer that this process's clients get, and nothing else about them."""
    parse = lane_frames.LaneOffer.parse

    def changed(header):
        offer, client = parse(header)
        return offer._replace(**fields), client

    monkeypatch.setattr(lane_frames.LaneOffer, "parse", changed)


def start(coroutine):
    """Start a call of an `Awaited` client's own, and return a future that can cancel it."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def raw_lane(offer, tls=None, host="127.0.0.1"):
    lane = Dialler(Endpoint(f"{host}:1", "", tls, True)).dial(offer)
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

    It holds replies back while `flowing` is clear, and requests while `requests_flowing` is clear,
    once a connection has passed `let_through` more bytes. It forwards replies at most `piece` bytes
    at a time. `received` and `replied` have all the bytes that it has seen in each direction.
    """

    def __init__(self, port, piece=MIB):
        self._target, self._piece = ("127.0.0.1", port), piece
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.flowing, self.received, self._sockets = threading.Event(), bytearray(), []
        self.requests_flowing, self.replied, self.let_through = threading.Event(), bytearray(), 0
        self.holding = []  # This has both sockets of each connection that has been held.
        self._relays = []
        self.release()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            for _ in range(10_000):
                near, _ = self._listener.accept()
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far := socket.create_connection(self._target)]
                for way in ((near, far, False), (far, near, True)):
                    relay = threading.Thread(target=self._relay, args=way, daemon=True)
                    relay.start()
                    self._relays.append(relay)

    def _relay(self, source, sink, replies):
        flowing = self.flowing if replies else self.requests_flowing
        seen, passed = self.replied if replies else self.received, 0
        with contextlib.suppress(OSError):
            while data := source.recv(self._piece if replies else MIB):
                seen += data
                passed = 0 if flowing.is_set() else passed + len(data)
                if (excess := min(passed - self.let_through, len(data))) > 0:
                    sink.sendall(data[:-excess])
                    data = data[-excess:]
                    self.holding.append((source, sink))
                    flowing.wait(60)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def release(self):
        self.flowing.set()
        self.requests_flowing.set()

    def relaying(self):
        """Return whether any connection is still open."""
        return any(relay.is_alive() for relay in self._relays)

    def cut(self, *sockets):
        """Shut down the given sockets, or all sockets."""
        for each in sockets or self._sockets.copy():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.release()
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for each in (self._listener, *self._sockets):
            each.close()


@contextlib.contextmanager
def tunnel_to(server, monkeypatch, /, **fields):
    """Yield a tunnel through which all new clients' lanes to the server pass."""
    with Tunnel(offer_of(server).port) as tunnel:
        change_offers(monkeypatch, port=tunnel.port, **fields)
        yield tunnel
