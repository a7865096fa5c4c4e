"""These tests check that bad input on a lane affects only that lane."""

import contextlib
import os
import socket
import struct
import time

import numpy as np
import psutil
import pytest
from lane_support import MIB, ends, frame, head, offer_of, raw_lane, reply_on, rows_on

import hotrows
from examples.local_server import LocalServer
from hotrows._wire import lane_frames
from hotrows._wire.error_codec import parse_error
from hotrows._wire.lane_frames import Method
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.tuning import allow_many_files
from support import HoldableServer, T, make, metric, on_lane, rows_of, until

PUT = pb.WriteRequest(
    ops=[{"put": {"table": "T", "ids": {"ints": [0]}, "rows": {"floats": [9, 9]}}}]
)


@pytest.fixture
def table(remote):
    """Read by a lane that must come through unharmed."""
    table = make(on_lane(remote))
    yield table
    assert table[1].tolist() == [3, 4] and remote.transport == "lane" and rows_of(table) == T


def cut(server, reason="malformed"):
    return metric(server, "hotrows_disconnects_total", reason=reason)


def whole(ask, body):
    return head(len(body), ask) + body


def wide_table(server):
    db = on_lane(hotrows.connect(server.address, timeout=60))
    return db.create_table("wide", dim=16_384, num_rows=1, init=hotrows.Uniform(1, 2))


@pytest.mark.parametrize(
    "sent",
    [
        head(2**32 - 1),
        head(258 * MIB + 1),
        frame([0], method=99),
        frame([0], client=0),
        head(0, Method.RELEASE),
        whole(Method.STREAM, pb.StreamRequest(write=PUT).SerializeToString()),
        frame([0], parts=0),
        frame([0], parts=9),
        frame([0], part=2, parts=2),
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ],
    ids=[
        "huge",
        "too-long",
        "unknown",
        "client-0",
        "release",
        "stream",
        "no-parts",
        "many-parts",
        "no-such-part",
        "http",
    ],
)
def test_a_bad_frame_ends_its_lane(server, table, sent):
    before = cut(server)
    with raw_lane(offer_of(server)) as lane:
        lane.sendall(sent)
        assert ends(lane) and cut(server) == before + 1


@pytest.mark.parametrize("key", [b"", b"0" * 31, b"0" * 32])
def test_without_the_key_nothing_is_read(server, table, key):
    offer, denied = offer_of(server), metric(server, "hotrows_errors_total", error="Denied")
    with socket.create_connection(("127.0.0.1", offer.port), 60) as lane:
        lane.sendall(key + frame([0]))
        heard = b""
        with contextlib.suppress(ConnectionError):
            while more := lane.recv(4096):
                heard += more
    assert lane_frames.greeting(offer.server).startswith(heard)
    if key == b"0" * 32:
        assert metric(server, "hotrows_errors_total", error="Denied") == denied + 1
        server.wait_for("disconnected the lane of ")


def test_a_bad_request_in_a_good_frame_is_rejected_and_its_lane_stays_open(server, table):
    body = frame([0])[32:]
    with raw_lane(offer_of(server)) as lane:
        for sent, error in {
            whole(Method.READ, body[:-3]): "InvalidRequest('malformed message",
            whole(Method.READ, b"\xff" * 100): "InvalidRequest('malformed message",
            frame([0], timeout=-1): "Timeout(",
            frame([0], "a\n\udc80".encode(errors="replace").decode()): 'InvalidRequest("bad table',
        }.items():
            lane.sendall(sent)
            answer, text = reply_on(lane)
            assert answer == lane_frames.ERROR and repr(parse_error(text)).startswith(error)
        lane.sendall(frame([2], timeout=float("nan")))
        assert rows_on(lane) == [5, 6]


def test_a_frame_may_come_a_byte_at_a_time(server, table):
    with raw_lane(offer_of(server)) as lane:
        for byte in frame([3, 0]):
            lane.sendall(bytes([byte]))
            assert table[0].tolist() == [1, 2]
        assert rows_on(lane) == [7, 8, 1, 2]


def test_clients_that_die_at_any_point_leave_nothing(server, remote, table):
    remote.create_table("wide", dim=16_384, num_rows=1)
    offer, lanes = offer_of(server), metric(server, "hotrows_lanes")
    sent = frame([0] * 128, "wide")
    for size in [*range(0, len(sent), 97), *[len(sent)] * 30]:
        with raw_lane(offer) as lane:
            lane.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", size % 2, 0))
            lane.sendall(sent[:size])
            if size == len(sent) and os.urandom(1)[0] % 2:
                lane.recv(100)
    until(lambda: metric(server, "hotrows_lanes") <= lanes)
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def test_a_partial_frame_and_an_unread_reply_time_out(device):
    with LocalServer("--device", device, "--send-seconds", "2") as server:
        wide, offer = wide_table(server), offer_of(server)
        with raw_lane(offer) as idle, raw_lane(offer) as half, raw_lane(offer) as deaf:
            half.sendall(frame([0], "wide")[:-1])
            deaf.sendall(frame([0] * 512, "wide"))
            until(lambda: metric(server, "hotrows_queue_bytes") >= 32 * MIB)
            assert wide[0].all()
            until(lambda: cut(server, "slow") == 2)
            assert ends(half) and metric(server, "hotrows_queue_bytes") == 0
            server.wait_for("the lane of 127.0.0.1:.* after --send-seconds 2")
            idle.sendall(frame([0], "wide"))
            assert rows_on(idle) == wide[0].tolist()


@pytest.mark.sleeps
@pytest.mark.parametrize(("crowded", "piece"), [(False, 1), (True, 16_384)])
def test_a_lane_is_closed_if_it_trickles_or_is_slow_while_others_need_the_room(crowded, piece):
    with (
        LocalServer("--device", "cpu", "--send-seconds", "1", "--max-queue", "8") as server,
        contextlib.ExitStack() as stack,
    ):
        lanes = [
            stack.enter_context(raw_lane(offer_of(server))) for _ in range(5 if crowded else 1)
        ]
        for client, lane in enumerate(lanes, 1):
            lane.sendall(head(32 * MIB, client=client))
        with pytest.raises(ConnectionError):
            for _ in range(400):
                time.sleep(0.05)
                for lane in lanes:
                    lane.sendall(bytes(piece))
        server.wait_for("others need the room" if crowded else "it had stopped moving")
        assert cut(server, "slow") and not cut(server, "stalled")


def test_clients_that_never_read_are_bounded_and_disconnected(device):
    with (
        LocalServer("--device", device, "--send-seconds", "3600") as server,
        contextlib.ExitStack() as stack,
    ):
        wide, offer = wide_table(server), offer_of(server)
        for client in range(36):  # They ask for 1.7 GiB.
            stack.enter_context(raw_lane(offer)).sendall(frame([0] * 768, "wide", 1 + client % 6))
        until(lambda: metric(server, "hotrows_errors_total", error="Overloaded"))
        assert metric(server, "hotrows_queue_bytes") <= metric(server, "hotrows_queue_limit_bytes")
        assert wide[0].all()
        until(lambda: cut(server, "stalled") and metric(server, "hotrows_queue_bytes") <= 512 * MIB)
        assert wide[[0] * 1024].all()


def test_requests_that_never_finish_arriving_are_bounded(server, table):
    offer, before = offer_of(server), cut(server, "stalled")
    limit = metric(server, "hotrows_queue_limit_bytes")
    with contextlib.ExitStack() as stack:
        for client in range(1, 201):  # They announce over 6 GiB, in sizes that round up worst.
            header = head(32 * MIB + 1, client=client)
            stack.enter_context(raw_lane(offer)).sendall(header + bytes(100))
            assert metric(server, "hotrows_staging_bytes") <= 2 * limit + 320 * MIB
        until(lambda: cut(server, "stalled") > before)
        assert table.pool(np.ones((1, 400_000), int), mode="mean").rows.tolist() == [[3, 4]]
    until(lambda: metric(server, "hotrows_staging_bytes") <= 320 * MIB)


def test_thousands_of_idle_lanes_need_no_threads(server, table):
    allow_many_files()
    offer, process = offer_of(server), psutil.Process(server.process.pid)
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        lanes = [stack.enter_context(raw_lane(offer)) for _ in range(2000)]
        assert metric(server, "hotrows_lanes") >= 2000 and process.num_threads() < threads + 20
        for key, lane in enumerate(lanes):
            lane.sendall(frame([key % 4], client=1 + key))
            assert rows_on(lane) == T[key % 4]


def test_reads_on_lanes_pass_switches_of_their_table(server, remote, threads):
    table, stop = make(on_lane(remote), np.zeros((4, 2))), []

    def read():
        seen = 0
        for _ in range(100_000):
            rows = table[[0, 3] * 20_000]
            assert (rows == rows[0, 0]).all() and rows[0, 0] >= seen
            seen = rows[0, 0]
            if stop:
                return

    readers = [threads.submit(read) for _ in range(6)]
    for number in range(30):
        remote.load("T", np.full((4, 2), number, np.float32), replace=True)
    stop.append(True)
    assert [reader.result() for reader in readers] == [None] * 6


def test_a_drain_finishes_the_reads_that_have_begun():
    with HoldableServer("--device", "cpu") as server:
        row, offer = wide_table(server)[0], offer_of(server)
        with raw_lane(offer) as idle, raw_lane(offer) as busy:
            busy.sendall(frame([0] * 512, "wide"))
            until(lambda: metric(server, "hotrows_queue_bytes"))
            server.process.terminate()
            assert ends(idle)
            with pytest.raises(lane_frames.NoLane, match="refused"):
                raw_lane(offer)
            assert rows_on(busy) == row.tolist() * 512 and ends(busy)
        assert server.process.wait(30) == 0
