"""These tests check that clients which hold streams or stall do not harm other clients."""

import asyncio
import contextlib
import itertools
import queue
import socket
import struct
import threading
import time
import types
from collections import Counter

import grpc
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import SGD
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.calls import ClientConnection
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.overload import slow_clients
from hotrows_server._grpc.sockets import Traffic
from support import connect, make, metric, until

MIB = 1 << 20
STREAM = "/hotrows.v1.Hotrows/Stream"


@contextlib.contextmanager
def streams(server, connections, each, request=None, **options):
    """Open streams that send one request, if any, and never read. Yield those that were let in."""
    own = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.max_receive_message_length": -1,
        # Otherwise gRPC may widen its flow-control window until it buffers whole unread replies.
        "grpc.http2.bdp_probe": 0,
    }
    done, opened = threading.Event(), []

    def requests():
        yield from [request] if request else []
        done.wait()

    with contextlib.ExitStack() as stack:
        stack.callback(done.set)
        for _ in range(connections):
            channel = stack.enter_context(
                grpc.insecure_channel(server.address, list((own | options).items()))
            )
            for _ in range(each):
                call = channel.stream_stream(STREAM)(requests())
                if "hotrows-epoch" in dict(call.initial_metadata()):
                    opened.append(call)
                else:
                    assert ("hotrows-error", "Overloaded") in call.trailing_metadata()
        yield opened


def test_a_client_with_many_idle_streams_shuts_nobody_out(device):
    with LocalServer("--device", device, "--max-streams", "16") as server:
        with streams(server, 1, 20) as first:
            assert len(first) == 12
            with streams(server, 8, 4):
                until(lambda: metric(server, "hotrows_streams") <= 16)
                assert make(hotrows.connect(server.address))[1].tolist() == [3, 4]
                until(first[0].done)
                assert first[0].code() == grpc.StatusCode.UNAVAILABLE
        assert "Traceback" not in server.log()


def test_the_sdk_does_not_notice_losing_an_idle_stream(kind):
    with LocalServer("--device", "cpu", "--max-streams", "4") as server:
        make(hotrows.connect(server.address), optimizer=SGD(lr=1))
        clients = [connect(kind, server.address, timeout=60) for _ in range(8)]
        for db in clients * 10:
            db.write([hotrows.Update("T", [0], [[1, 1]])])
        assert clients[0].read([hotrows.Lookup("T", [0])])[0].rows.tolist() == [[-79, -78]]


def wide_lookup(mib):
    ids = {"dtype": "DTYPE_INT64", "data": bytes(8 * 16 * mib)}
    return pb.StreamRequest(
        read={"ops": [{"lookup": {"table": "wide", "ids": ids}}]}
    ).SerializeToString()


def wide_table(server):
    return hotrows.connect(server.address, timeout=60).create_table(
        "wide", dim=16_384, num_rows=1, init=hotrows.Uniform(1, 2)
    )


def test_an_unread_reply_keeps_its_queue_slot_until_send_seconds(device):
    with LocalServer("--device", device, "--send-seconds", "3") as server:
        table = wide_table(server)
        with streams(server, 1, 1, wide_lookup(32)) as (stalled,):
            until(lambda: metric(server, "hotrows_request_duration_seconds_count", op="lookup"))
            assert metric(server, "hotrows_queue_bytes") >= 32 * MIB
            assert table[0].all()
            server.wait_for("disconnected 127.0.0.1:.*--send-seconds 3")
            until(lambda: metric(server, "hotrows_queue_bytes") == 0)
            assert stalled.code() == grpc.StatusCode.UNAVAILABLE
        assert metric(server, "hotrows_disconnects_total", reason="slow") == 1
        assert "Traceback" not in server.log()


def test_a_stream_that_is_read_slowly_is_disconnected_when_its_replies_crowd_the_queue():
    with (
        LocalServer("--device", "cpu", "--send-seconds", "2", "--max-queue", "128") as server,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        wide_table(server)
        request = pb.StreamRequest(id=1).SerializeToString() + wide_lookup(2)
        with pytest.raises(grpc.RpcError):
            for _ in channel.stream_stream(STREAM)(iter([request] * 100)):
                time.sleep(0.3)
        assert metric(server, "hotrows_disconnects_total", reason="slow") == 1


def test_clients_that_stop_reading_are_disconnected_when_the_server_is_crowded(device):
    with LocalServer("--device", device, "--send-seconds", "3600") as server:
        table = wide_table(server)
        with streams(server, 6, 6, wide_lookup(48)):  # They ask for 1.7 GiB.
            until(lambda: metric(server, "hotrows_errors_total", error="Overloaded"))
            assert metric(server, "hotrows_queue_bytes") <= metric(
                server, "hotrows_queue_limit_bytes"
            )
            assert table[0].all()
            server.wait_for("disconnected .*stopped reading", 60)
            until(lambda: metric(server, "hotrows_queue_bytes") <= 512 * MIB)
            assert table[[0] * 1024].all()
        assert "Traceback" not in server.log()


def test_an_abandoned_scan_leaves_a_clean_log(server, remote):
    remote.create_table("t", dim=64, num_rows=100_000)
    scans = metric(server, "hotrows_request_duration_seconds_count", op="scan")
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        scan = channel.unary_stream("/hotrows.v1.Hotrows/Scan")
        calls = [scan(pb.ScanRequest(table="t").SerializeToString()) for _ in range(8)]
        for call in calls:
            call.initial_metadata()
    until(lambda: metric(server, "hotrows_request_duration_seconds_count", op="scan") == scans + 8)
    assert remote.tables() == ["t"] and "Traceback" not in server.log()


@pytest.mark.parametrize(("heap", "texts", "ended"), [(100, 0, 0), (1500, 1400, 0), (1500, 0, 16)])
def test_a_backlog_that_the_heap_does_not_hold_is_cleared(monkeypatch, heap, texts, ended):
    """Rejected and cancelled uploads look like a backlog, and add up on a long-lived connection."""
    engine_queue = slow_clients.QueueInfo((1024, 1024 * MIB), lambda: (0, 0), lambda: texts * MIB)
    growing = itertools.count(0, 64 * MIB)
    monkeypatch.setattr(slow_clients.heap, "resident_bytes", lambda: next(growing))
    monkeypatch.setattr(slow_clients.heap, "allocated_bytes", lambda: heap * MIB)
    monkeypatch.setattr(
        slow_clients.sockets, "traffic", lambda _: {"127.0.0.1:1": Traffic(0, 2000 * MIB)}
    )
    connections, client, refusals = Connections(16), ClientConnection("ipv4:127.0.0.1:1"), []
    connections.by_peer["peer"] = client
    # The client acts as if it opened another stream for each that is ended.
    client.calls = [types.SimpleNamespace(waiting=True, end=refusals.append)] * 2

    async def watch():
        monitor = slow_clients.SlowClientMonitor(connections, engine_queue, None, 0, 30)
        for _ in range(50):
            await monitor._limit_incoming_requests()
        await monitor._reconcile()

    asyncio.run(watch())
    assert (len(refusals), client.delivered_bytes) == (ended, 2000 * MIB)


class HalfSender:
    """A `HalfSender` speaks raw HTTP/2 to start requests and never finish them, unlike gRPC."""

    def __init__(self, address):
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), timeout=60)
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(4, 0, 0)
        self._frames = queue.SimpleQueue()
        self._windows, self._initial = Counter({0: 65_535}), 65_535
        self.ended, self.sent = set(), 0
        threading.Thread(target=self._read, daemon=True).start()

    def _send(self, kind, flags, stream, payload=b""):
        self._socket.sendall(
            len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
        )

    def _read(self):
        with contextlib.suppress(OSError), self._socket.makefile("rb") as file:
            while len(header := file.read(9)) == 9:
                self._frames.put(
                    (*struct.unpack(">BBI", header[3:]), file.read(int.from_bytes(header[:3])))
                )

    def _take(self, kind, flags, stream, payload):
        if kind == 3 or (kind == 1 and flags & 1):  # A reset, or trailers.
            self.ended.add(stream)
        elif kind == 4 and not flags:
            self._initial = dict(struct.iter_unpack(">HI", payload)).get(4, self._initial)
            self._send(4, 1, 0)
        elif kind == 6 and not flags:
            self._send(6, 1, 0, payload)
        elif kind == 8:
            self._windows[stream] += int.from_bytes(payload)

    def send_most_of(self, stream, size):
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": STREAM,
            ":authority": "a",
            "content-type": "application/grpc",
            "te": "trailers",
        }
        block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
        self._send(1, 4, stream, block.encode())
        chunk = struct.pack(">BI", 0, size + MIB).ljust(16_384, b"\0")
        for _ in range(size // len(chunk)):
            while stream not in self.ended and (
                not self._frames.empty()
                or min(self._windows[0], self._initial + self._windows[stream]) < len(chunk)
            ):
                self._take(*self._frames.get(timeout=60))
            if stream in self.ended:
                return
            self._send(0, 0, stream, chunk)
            self._windows.subtract({0: len(chunk), stream: len(chunk)})
            self.sent += len(chunk)

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def test_requests_that_never_finish_arriving_are_refused():
    with LocalServer("--device", "cpu") as server:
        table = make(hotrows.connect(server.address, timeout=60))
        with contextlib.closing(HalfSender(server.address)) as sender:
            for stream in range(1, 49, 2):
                sender.send_most_of(stream, 128 * MIB)
                assert table[1].tolist() == [3, 4]
            assert sender.sent > 1024 * MIB
            until(lambda: metric(server, "hotrows_errors_total", error="Overloaded") >= 12)
            assert metric(server, "hotrows_streams") <= 1 + 12
        assert metric(server, "hotrows_disconnects_total") == 0
        assert "Traceback" not in server.log()
