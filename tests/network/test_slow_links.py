"""These tests check that a message which is crossing a slow link is left to finish."""

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from support import make, metric, until

pytestmark = pytest.mark.sleeps

IDS = np.arange(1500)
ROWS = np.ones((len(IDS), 128), np.float32)  # These take 0.77 MB.


def zeros(db):
    return db.create_table("T", dim=128, num_rows=len(IDS), optimizer=hotrows.SGD(lr=1))


@pytest.mark.parametrize(
    ("kind", "servers"),
    [("grpc", "server"), ("aio_lane", "server"), ("aio", "tls_server"), ("lane", "shards")],
)
def test_a_write_that_needs_most_of_its_timeout_is_sent_once(
    request, device, network, across, servers
):
    table = zeros(across(request.getfixturevalue(servers)))
    before = table[IDS]
    network.bytes_per_second, network.sent_bytes = 250_000, 0
    table.update(IDS, ROWS, timeout=5)
    network.bytes_per_second = np.inf
    assert network.sent_bytes < 1.1 * ROWS.nbytes
    assert (table[IDS] == before - 1).all()


def test_a_small_write_waits_for_a_reply_that_needs_most_of_its_timeout(server, network, across):
    table = make(across(server))
    repeats = metric(server, "hotrows_repeated_writes_total")
    network.delay = 0.4
    table.put([0], [[9, 9]], timeout=1.5)
    assert metric(server, "hotrows_repeated_writes_total") == repeats


@pytest.mark.parametrize("direction", ["sent_bytes", "received_bytes"])
def test_another_calls_timeout_does_not_end_a_slow_transfer(
    server, network, across, threads, direction
):
    table = zeros(db := across(server))
    network.bytes_per_second = 700_000
    setattr(network, direction, 0)
    call = (table.put, IDS, ROWS) if direction == "sent_bytes" else (table.lookup, IDS)
    transfer = threads.submit(*call)
    until(lambda: getattr(network, direction) > 50_000)
    network.delay = 0.5  # Without this, the call could be answered between two pieces of data.
    with pytest.raises(hotrows.Timeout):
        db.tables(timeout=0.002)
    network.delay = 0
    assert db.tables() == ["T"]
    transfer.result()
    assert getattr(network, direction) < 1.1 * ROWS.nbytes


@pytest.mark.parametrize("kind", ["lane"])
def test_a_lane_waits_while_a_relay_works_through_its_buffer(server, network, across, threads):
    table = across(server).create_table("T", dim=1024, num_rows=400)
    rows = np.ones((400, 1024), np.float32)
    # The relay takes in so little that the client's kernel sees no progress for over 3 seconds.
    network.bytes_per_second, network.sent_bytes = 10_000, 0
    put = threads.submit(table.put, np.arange(400), rows)
    until(lambda: network.sent_bytes > 50_000)
    network.bytes_per_second = np.inf
    put.result()
    assert network.sent_bytes < 1.01 * rows.nbytes
    assert network.open_connections == 2 and not network.closed_connections


@pytest.mark.parametrize(
    ("kind", "call"), [("lane", "put"), ("lane", "lookup"), ("grpc", "lookup")]
)
def test_a_message_that_makes_progress_may_take_longer_than_send_seconds(network, across, call):
    # The message is far more than the sockets' buffers can hide from the server.
    ids, rows = np.arange(1024), np.ones((1024, 8192), np.float32)
    with LocalServer("--device", "cpu", "--send-seconds", "1") as server:
        table = across(server).create_table(
            "T", dim=8192, num_rows=1024, init=hotrows.Uniform(1, 2)
        )
        network.bytes_per_second = rows.nbytes / 4
        if call == "put":
            table.put(ids, rows)
            assert (table[1023] == 1).all()
        else:
            assert table[ids].all()
        assert network.sent_bytes + network.received_bytes < 1.1 * rows.nbytes
        assert metric(server, "hotrows_disconnects_total") == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["grpc"])
def test_a_ping_that_waits_behind_a_request_for_a_minute_ends_nothing(server, network, across):
    table = across(server).create_table("T", dim=128, num_rows=1800)
    network.bytes_per_second = 10_000
    table.put(np.arange(1800), np.ones((1800, 128), np.float32), timeout=200)
    assert network.closed_connections == 0
