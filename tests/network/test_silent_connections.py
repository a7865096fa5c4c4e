"""These tests make connections go silent, with no reset, while new connections work."""

import asyncio
import contextlib
import multiprocessing
import socket
import sys

import pytest

import hotrows
from hotrows._transport.grpc import forks
from support import T, _loop, make, until

pytestmark = pytest.mark.sleeps

SHORT, AMPLE = 0.1, 5
UNANSWERED = hotrows.Timeout, hotrows.OutcomeUnknown
CALLS = {
    "read": lambda db, table, **limit: table.lookup([0], **limit),
    "write": lambda db, table, **limit: table.put([0], [T[0]], **limit),
    "search": lambda db, table, **limit: table.search([[1, 0]], k=1, **limit),
    "admin": lambda db, table, **limit: db.tables(**limit),
    "load": lambda db, table, **limit: db.load("L", T, replace=True, **limit),
}


def channel_of(db):
    return next(iter(getattr(db, "_body", db)._transport._connection.channels._open.values()))


def fill_pools(db, table, threads):
    """Leave several streams and lanes idle."""
    calls = [CALLS["admin"], CALLS["read"], CALLS["read"]] * 20
    list(threads.map(lambda call: call(db, table), calls))


def assert_every_call_works(db, table, threads):
    list(threads.map(lambda call: call(db, table, timeout=AMPLE), [*CALLS.values()] * 2))
    assert table.lookup([0, 1, 2, 3], timeout=AMPLE).rows.tolist() == T


@pytest.mark.parametrize("first", ["read", "write", "admin", "load"])
def test_only_the_first_call_fails(server, network, across, threads, first):
    table = make(db := across(server))
    fill_pools(db, table, threads)
    network.silence()
    with contextlib.suppress(*UNANSWERED):
        CALLS[first](db, table, timeout=SHORT)
    assert_every_call_works(db, table, threads)


@pytest.mark.parametrize("servers", ["tls_server", "shards"])
def test_only_the_first_call_fails_with_tls_and_with_shards(
    request, device, network, across, threads, servers
):
    table = make(db := across(request.getfixturevalue(servers)))
    fill_pools(db, table, threads)
    network.silence()
    with pytest.raises(hotrows.Timeout):
        table.lookup([0], timeout=SHORT)  # This reaches only one of the shards.
    assert_every_call_works(db, table, threads)


def test_a_write_that_was_lost_in_the_silence_applies_once(server, network, across):
    table = make(db := across(server), [[0]], optimizer=hotrows.SGD(lr=1))
    step = [hotrows.Update("T", [0], [[-1]])]
    network.silence()
    with pytest.raises(hotrows.OutcomeUnknown) as raised:
        db.write(step, timeout=SHORT)
    db.write(step, write_id=raised.value.write_id)
    assert table[0].tolist() == [1]


def test_a_small_write_with_enough_time_survives_the_silence(server, network, across):
    table = make(across(server), [[0]], optimizer=hotrows.SGD(lr=1))
    network.silence()
    table.update([0], [[-1]], timeout=4)
    assert table[0].tolist() == [1]


@pytest.mark.parametrize("kind", ["lane", "aio_lane"])
def test_a_write_whose_lane_has_ended_is_not_risked_on_an_old_stream(server, network, across):
    table = make(db := across(server))
    until(lambda: table[0].any() and db.transport == "lane" and channel_of(db).lanes._idle)
    # A server has died in this way if its lanes show that before gRPC does.
    network.down = True
    network.silence()
    for lane in channel_of(db).lanes._idle:
        lane.socket.shutdown(socket.SHUT_RD)
    with pytest.raises(hotrows.Timeout, match="nothing changed"):
        table.put([0], [[9, 9]], timeout=SHORT)


@pytest.mark.parametrize("kind", ["aio", "aio_lane"])
def test_a_call_that_asyncio_cancels_counts_as_the_first(server, network, across, threads):
    table = make(db := across(server))
    fill_pools(db, table, threads)
    network.silence()
    lookup = asyncio.wait_for(table._inner.lookup([0]), SHORT)
    with pytest.raises(TimeoutError):
        asyncio.run_coroutine_threadsafe(lookup, _loop()).result()
    assert_every_call_works(db, table, threads)


def test_a_timeout_too_short_for_connecting_does_not_prevent_recovery(server, network, across):
    def works():
        with contextlib.suppress(hotrows.Timeout):
            return table.lookup([0], timeout=0.15).rows.tolist() == [T[0]]

    table = make(across(server))
    network.silence()
    network.delay = 0.05  # A call takes one round trip, and a new connection takes more.
    until(works, seconds=15)


def test_the_first_call_after_an_outage_works(server, network, across):
    table = make(across(server))
    network.down = True
    network.silence()
    for _ in range(3):
        with pytest.raises(hotrows.Timeout):
            table.lookup([0], timeout=SHORT)
    network.down = False
    assert table.lookup([0], timeout=AMPLE).rows.tolist() == [T[0]]


@pytest.mark.parametrize("kind", ["grpc", "aio"])
def test_later_calls_do_not_wait_for_the_first_to_fail(server, network, across, threads):
    table = make(db := across(server))
    channel = channel_of(db)
    network.silence()
    first = threads.submit(table.lookup, [0], timeout=60)
    until(lambda: not channel.idle._streams)
    assert table.lookup([1], timeout=AMPLE).rows.tolist() == [T[1]]
    assert not first.done()
    db.close()
    assert isinstance(first.exception(), hotrows.Unavailable)


@pytest.mark.parametrize("kind", ["grpc", "aio"])
def test_a_replaced_connection_is_closed(server, network, across):
    table = make(across(server))
    for _ in range(3):
        network.silence()
        with pytest.raises(hotrows.Timeout):
            table.lookup([0], timeout=SHORT)
        assert table[0].tolist() == T[0]
    until(lambda: network.open_connections == 1)


@pytest.mark.parametrize("kind", ["grpc"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_can_fork_while_it_looks_for_a_connection(server, network, across):
    table = make(across(server))
    network.down = True
    network.silence()
    with pytest.raises(hotrows.Timeout):
        table.lookup([0], timeout=SHORT)
    until(lambda: forks.streams)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(forks.streams)))
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_slow_call_makes_no_other_call_fail(holdable, across, threads):
    table = make(across(holdable))
    holdable.hold()
    patient = threads.submit(table.put, [1], [[9, 9]])
    holdable.wait_for_queue(1)
    for _ in range(3):
        with pytest.raises(UNANSWERED):
            table.put([0], [T[0]], timeout=SHORT)
        assert table[2].tolist() == T[2]
    holdable.release()
    assert patient.result() == table.lookup([1]).version
