"""These tests check that clients which send too much do not harm a well-behaved client."""

import asyncio
import types
from collections import Counter

import pytest

import hotrows
from hotrows import SGD
from hotrows._transport.backoff import Backoff
from hotrows._wire.lane_frames import Method
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.calls import Call, ClientConnection
from hotrows_server._grpc.overload.reply_limiter import ReplyLimiter
from hotrows_server._native import Exchange, Scheduler
from support import connect, engine_of, make, metric, until


def test_a_client_gets_its_share_of_the_queue_and_no_more(holdable, kind, threads):
    greedy, second, third, fourth = (connect(kind, holdable.address, timeout=60) for _ in range(4))
    table, step = make(greedy, optimizer=SGD(lr=1)), [hotrows.Update("T", [0], [[1, 1]])]
    holdable.hold()
    queued = [threads.submit(greedy.write, step) for _ in range(6)]
    holdable.wait_for_queue(6)
    for call in (lambda: greedy.write(step), lambda: table[0]):
        with pytest.raises(hotrows.Overloaded, match="share of the queue is full, with 6 requests"):
            call()
    assert second.table("T")[0].tolist() == [1, 2]
    holdable.wait_for_queue(6)  # That read's queue slot is released only after its reply.

    queued += [threads.submit(db.write, step) for db in (second, third)]
    holdable.wait_for_queue(8)
    with pytest.raises(hotrows.Overloaded, match="the queue is full, with 8 requests"):
        fourth.write(step)
    holdable.release()
    assert len({future.result() for future in queued}) == 8
    # A queue slot is released once the server has seen its reply leave. A client on a lane can send
    # its next request before then.
    until(lambda: metric(holdable, "hotrows_queue_bytes") == 0)
    assert table[0].tolist() == [-7, -6]
    assert metric(holdable, "hotrows_errors_total", error="Overloaded") == 3
    assert metric(holdable, "hotrows_errors_total", status="RESOURCE_EXHAUSTED") == 3
    assert metric(holdable, "hotrows_queue_requests") == 0
    until(lambda: metric(holdable, "hotrows_queue_bytes") == 0)


def test_many_greedy_clients_leave_room_for_one_that_holds_nothing(local):
    make(local)
    engine, held = engine_of(local), []
    scheduler = Scheduler(engine)
    message = pb.ReadRequest(
        ops=[{"lookup": {"table": "T", "ids": {"ints": [0]}}}]
    ).SerializeToString()

    def hold_slot(client):
        (exchange := Exchange(scheduler, Method.READ, message, 60, client)).validate()
        held.append(exchange)

    for client in range(1, 101):
        hold_slot(client)
        with pytest.raises(hotrows.Overloaded, match="share of the queue"):
            for _ in range(1024):
                hold_slot(client)
    assert engine.queue_load[0] == len(held) < 1024


def test_each_request_of_a_flood_is_answered_correctly_or_rejected(holdable):
    table = make(hotrows.connect(holdable.address), optimizer=SGD(lr=1))
    outcomes = Counter()

    async def request(db, number):
        try:
            if number % 2:
                await db.write([hotrows.Update("T", [0], [[1, 1]])])
            else:
                (result,) = await db.read([hotrows.Lookup("T", [1, 2] * 5000)])
                assert (result.rows.reshape(-1, 4) == [3, 4, 5, 6]).all()
            outcomes[number % 2] += 1
        except hotrows.Overloaded:
            outcomes["refused"] += 1

    async def flood():
        async with hotrows.aio.connect(holdable.address, timeout=120) as db:
            holdable.hold()
            requests = asyncio.gather(*(request(db, number) for number in range(2000)))
            await asyncio.to_thread(until, lambda: outcomes["refused"] > 100)
            holdable.release()
            await requests

    asyncio.run(flood())
    assert outcomes[1] > 0 and table[0].tolist() == [1 - outcomes[1], 2 - outcomes[1]]


def test_a_rejected_client_backs_off(monkeypatch):
    backoff, now = Backoff(), 100.0
    monkeypatch.setattr(
        "hotrows._transport.backoff.time", types.SimpleNamespace(monotonic=lambda: now)
    )
    backoff.in_flight.update(range(100))
    assert backoff.rejection() is None
    backoff.rejected(hotrows.Overloaded("the queue is full"))
    backoff.in_flight -= {98, 99}
    assert backoff.rejection() is None
    backoff.in_flight.add(98)
    assert str(backoff.rejection()) == "the queue is full"
    now += 0.3
    assert backoff.rejection() is None


def test_calls_that_wait_for_a_stream_count_against_a_refused_client(server, monkeypatch):
    backoff = Backoff()
    monkeypatch.setattr("hotrows._transport.grpc.channel.Backoff", lambda: backoff)
    monkeypatch.setattr("hotrows._transport.backoff._BACKOFF_SECONDS", 600)
    monkeypatch.setattr(
        "hotrows._transport.grpc.asyncio_channel._MAX_OPENING_STREAMS", 0
    )  # No stream can ever be opened.
    lookup = [hotrows.Lookup("T", [0])]

    async def pile_up():
        async with hotrows.aio.connect(server.address, timeout=30, lanes=False) as db:
            with pytest.raises(hotrows.Timeout):
                await db.read(lookup, timeout=0.05)
            assert not backoff.waiting
            calls = [asyncio.create_task(db.read(lookup)) for _ in range(8)]
            await asyncio.to_thread(until, lambda: len(backoff.waiting) == 8)
            backoff.rejected(hotrows.Overloaded("the queue is full"))
            with pytest.raises(hotrows.Overloaded, match="the queue is full"):
                await db.read(lookup)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            assert backoff.rejection() is None and not backoff.waiting

    asyncio.run(pile_up())


def test_clients_take_turns_at_sending():
    async def pile_up():
        limiter, order = ReplyLimiter(), []
        clients = {name: ClientConnection(name) for name in "abc"}

        async def reply(name):
            call = Call(None, clients[name], None)
            if not limiter.try_acquire(call):
                await limiter.acquire(call)
            order.append(name)  # The permit is never released, as if the client did not read.

        replies = [asyncio.create_task(reply(name)) for name in "a" * 200 + "bbbc"]
        await asyncio.sleep(0)
        assert "".join(order) == "a" * 96 + "bc"
        for cancelled in replies[150:190]:
            cancelled.cancel()
        await asyncio.wait(replies, timeout=60)
        assert "".join(order[98:]) == "abab" + "a" * 62

    asyncio.run(pile_up())
