"""These tests break a write's lane, and check that the write applies once or is known not to."""

import contextlib

import pytest
from lane_support import both_clients, lane_requests, tunnel_to

import hotrows
from examples.local_server import LocalServer
from support import connect, make, metric, on_lane, until

PART_OF_A_REQUEST = 40  # Bytes. This is the header and the start of the body.


@contextlib.contextmanager
def counter(server, way, monkeypatch):
    """Yield a client whose lanes pass through a tunnel, a table of one zero, and the tunnel."""
    with (
        tunnel_to(server, monkeypatch) as tunnel,
        contextlib.closing(connect(way, server.address, timeout=60)) as db,
    ):
        yield db, make(on_lane(db), [[0]], optimizer=hotrows.SGD(lr=1)), tunnel


def add_one(table, **options):
    return table.update([0], [[-1]], **options)


def assert_applied_once(table, version):
    result = table.lookup([0])
    assert (result.rows.item(), result.version) == (1, version)


@both_clients
def test_a_write_applies_once_if_its_lane_was_cut_while_idle(server, way, monkeypatch):
    with counter(server, way, monkeypatch) as (_, table, tunnel):
        tunnel.cut()
        assert_applied_once(table, add_one(table))


@both_clients
@pytest.mark.parametrize("lost", ["request", "reply"])
@pytest.mark.parametrize("arrived", [0, 10, PART_OF_A_REQUEST])
def test_a_write_applies_once_if_its_lane_is_cut(server, way, lost, arrived, monkeypatch, threads):
    with counter(server, way, monkeypatch) as (db, table, tunnel):
        before = lane_requests(server, op="update")
        # A write's reply has only 16 bytes.
        tunnel.let_through = arrived if lost == "request" else min(arrived, 15)
        (tunnel.requests_flowing if lost == "request" else tunnel.flowing).clear()
        write = threads.submit(add_one, table)
        until(lambda: tunnel.holding)
        tunnel.cut()
        tunnel.release()
        assert_applied_once(table, write.result())
        assert lane_requests(server, op="update") == before + (lost == "reply")
        on_lane(db)


def test_a_write_applies_once_if_its_lane_is_cut_while_it_waits(holdable, monkeypatch, threads):
    for done, way in enumerate(["lane", "aio_lane"]):
        with monkeypatch.context() as patch, counter(holdable, way, patch) as (db, table, tunnel):
            holdable.hold()
            write = threads.submit(add_one, table)
            holdable.wait_for_queue(1)
            tunnel.cut()
            until(lambda n=done: metric(holdable, "hotrows_errors_total", error="Cancelled") > n)
            holdable.release()
            assert_applied_once(table, write.result())
            db.drop_table("T")


@pytest.mark.sleeps
@pytest.mark.parametrize(("way", "late"), [("lane", "request"), ("aio_lane", "reply")])
def test_a_write_on_a_silent_lane_is_sent_again_and_applies_once(server, way, late, monkeypatch):
    with counter(server, way, monkeypatch) as (db, table, tunnel):
        (tunnel.requests_flowing if late == "request" else tunnel.flowing).clear()
        write = [hotrows.Update("T", [0], [[-1]])]
        # On a busy machine the time may run out, and the caller then sends the write again.
        with contextlib.suppress(hotrows.OutcomeUnknown):
            db.write(write, write_id=f"late {late}", timeout=4)
        assert tunnel.holding
        tunnel.release()
        assert_applied_once(table, db.write(write, write_id=f"late {late}"))


@both_clients
def test_a_write_that_a_stopping_server_did_not_run_is_unavailable(way, monkeypatch, threads):
    with (
        LocalServer("--device", "cpu") as server,
        counter(server, way, monkeypatch) as (db, table, tunnel),
    ):
        tunnel.let_through = PART_OF_A_REQUEST
        tunnel.requests_flowing.clear()
        write = threads.submit(add_one, table)
        until(lambda: metric(server, "hotrows_queue_bytes"))
        # The server's last word is held back, or the write could still get through by gRPC.
        tunnel.let_through = 0
        tunnel.flowing.clear()
        server.stop()
        until(lambda: db.transport != "lane")
        tunnel.flowing.set()
        until(lambda: db.transport == "grpc: a lane is being opened" or "reached" in db.transport)
        db.close()  # Otherwise the write would wait for the server until its deadline.
        assert type(write.exception()) is hotrows.Unavailable


def test_a_write_to_a_dead_server_is_unavailable_unless_it_had_been_sent(holdable, threads):
    with contextlib.ExitStack() as stack:
        clients = [connect(way, holdable.address, timeout=60) for way in ["lane", "aio_lane"] * 2]
        for db in clients:
            on_lane(stack.enter_context(contextlib.closing(db)))
        make(clients[0], [[0]])
        tables = [db.table("T") for db in clients]
        holdable.hold()
        sent = [threads.submit(add_one, table) for table in tables[:2]]
        holdable.wait_for_queue(2)
        holdable.process.kill()
        holdable.process.wait()
        for table in tables[2:]:
            with pytest.raises(hotrows.Error) as raised:
                add_one(table, timeout=0.3)
            assert raised.type is hotrows.Unavailable
    assert [type(write.exception()) for write in sent] == [hotrows.OutcomeUnknown] * 2
