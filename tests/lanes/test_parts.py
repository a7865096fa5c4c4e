"""These tests check large messages, which are spread over several lanes."""

import asyncio
import contextlib
import types

import numpy as np
import pytest
from lane_support import MIB, both_clients, change_offers, head, lane_requests, start, tunnel_to

import hotrows
from examples.local_server import LocalServer
from hotrows import Lookup, Pool, Put, Update
from hotrows._transport.lanes import caller, exchange
from support import connect, make, metric, on_lane, same_bits, until

DIM, ROWS = 257, 1000  # With this dim, the parts begin in the middle of rows.
VALUES = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)


class Spreader:
    """A `Spreader` is a client that has enough lanes to spread a message over `parts` of them."""

    def __init__(self, server, way, parts, monkeypatch):
        self.server, self.parts, self._used = server, parts, []
        self.bytes = parts * caller._PART_BYTES  # A message of this size has all the parts.
        exchange_in_parts = caller.exchange_in_parts

        def counting(lanes, *rest):
            self._used.append(len(lanes))
            return exchange_in_parts(lanes, *rest)

        monkeypatch.setattr(caller, "exchange_in_parts", counting)
        # With TLS, the SDK spreads a read only if its request is large. Hiding TLS from that rule
        # lets the same small requests test replies in parts.
        monkeypatch.setattr(caller, "ssl", types.SimpleNamespace(SSLSocket=None))
        change_offers(monkeypatch, max_parts=parts)
        self.db = on_lane(
            connect(way, server.address, timeout=60, tls=getattr(server, "tls", None))
        )
        self.table = make(self.db, VALUES, optimizer=hotrows.SGD(lr=1))
        # A client learns the table's dim from a large reply, and opens lanes when it lacks them.
        until(lambda: self.table[self.ids()].size and self._used[-1:] == [parts])

    def ids(self, more=0):
        """Return ids whose rows need all the parts."""
        return np.random.default_rng(more).integers(ROWS, size=self.bytes // (4 * DIM) + 1 + more)

    @contextlib.contextmanager
    def in_parts(self):
        """Check that the block's one call uses all the lanes."""
        self._used.clear()
        yield
        assert self._used == [self.parts]

    def close(self):
        self.db.close()


@pytest.fixture(
    params=[
        ("lane", "server", 2),
        ("lane", "server", 8),
        ("aio_lane", "server", 3),
        ("aio_lane", "server", 7),
        ("lane", "tls_server", 5),
        ("aio_lane", "tls_server", 4),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def spreader(request, device, monkeypatch):
    way, fixture, parts = request.param
    server = request.getfixturevalue(fixture)
    with contextlib.closing(Spreader(server, way, parts, monkeypatch)) as spreader:
        yield spreader
        until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def test_reads_give_the_same_bits_as_in_process(spreader, local):
    make(local, VALUES)
    for more in (0, 61):
        ids = spreader.ids(more)
        out = np.full((len(ids), DIM), np.nan, np.float32)
        ops = [
            Lookup("T", ids[:3], dtype="float16"),
            Lookup("T", ids, out=out),
            Lookup("T", ids[:0]),
            Pool("T", ids[:99].reshape(33, 3)),
            Lookup("T", ids[:333] * 2, missing="skip"),
        ]
        with spreader.in_parts():
            results = spreader.db.read(ops)
        assert np.shares_memory(results[1].rows, out) and not results[4].found.all()
        ops[1] = Lookup("T", ids)
        for result, expected in zip(results, local.read(ops), strict=True):
            assert same_bits(result.rows, expected.rows) and same_bits(result.found, expected.found)


def test_a_read_may_be_larger_than_its_reply(spreader, local):
    bags = (np.arange(spreader.bytes // 8 + 3) % ROWS).reshape(1, -1)
    narrow, expected = (make(db, VALUES[:, :1], "narrow") for db in (spreader.db, local))
    with spreader.in_parts():
        assert same_bits(narrow.pool(bags).rows, expected.pool(bags).rows)


def test_writes_give_the_same_bits_as_in_process(spreader, local):
    expected = make(local, VALUES, optimizer=hotrows.SGD(lr=1))
    for op, more in ((Put, 0), (Update, 61)):
        ids = spreader.ids(more)
        ops = [op("T", ids[:1], VALUES[:1]), op("T", ids, VALUES[ids[::-1]])]
        with spreader.in_parts():
            version = spreader.db.write(ops)
        local.write(ops)
        result = spreader.table.lookup(np.arange(ROWS))
        assert result.version == version and same_bits(result.rows, expected[np.arange(ROWS)])


def test_dense_ops_and_searches_give_the_same_bits_as_in_process(spreader, local):
    values = VALUES[spreader.ids(1)]
    for op, attributes in (("Neg", {}), ("ReduceMax", {"keepdims": 0})):
        with spreader.in_parts():
            result = spreader.db.compute(op, values, **attributes)
        assert same_bits(result, local.compute(op, values, **attributes))
    few, expected = (make(db, VALUES[:5], "few") for db in (spreader.db, local))
    with spreader.in_parts():
        found = few.search(values, k=3)
    assert same_bits(found.keys, expected.search(values, k=3).keys)


def test_errors_are_the_same_as_in_process_and_write_nothing(spreader, local):
    make(local, VALUES)
    ids, version = spreader.ids(), spreader.table.lookup([0]).version
    values, bad_ids = VALUES[ids], np.append(ids, ROWS)
    values[-2, 200] = np.nan
    for call, message in (
        (lambda db: db.write([Put("T", ids, values)]), f"position {len(ids) - 2}, column 200 .NaN"),
        (lambda db: db.write([Update("T", ids, values)]), f"position {len(ids) - 2}, column 200"),
        (lambda db: db.read([Lookup("T", bad_ids)]), f"id {ROWS} at position {len(ids)}"),
        (lambda db: db.compute("Add", values, values[:2, :2]), "Add"),
    ):
        with pytest.raises(hotrows.InvalidRequest) as expected:
            call(local)
        with spreader.in_parts(), pytest.raises(hotrows.InvalidRequest, match=message) as raised:
            call(spreader.db)
        assert str(raised.value) == str(expected.value)
    result = spreader.table.lookup(np.arange(ROWS))
    assert result.version == version and same_bits(result.rows, VALUES)


def test_messages_may_be_as_large_as_the_limit(device, monkeypatch):
    limit = 4 * caller._PART_BYTES
    with LocalServer("--device", device, "--max-message-mib", str(limit // MIB)) as server:
        for way in ("lane", "aio_lane"):
            with (
                monkeypatch.context() as patch,
                contextlib.closing(Spreader(server, way, 3, patch)) as spreader,
            ):
                table = spreader.table
                most = np.arange(limit // (4 * DIM) + 1) % ROWS
                with spreader.in_parts():
                    assert same_bits(table[most[:-1]], VALUES[most[:-1]])
                with pytest.raises(hotrows.InvalidRequest, match="limit"):
                    table[most]
                most = most[: limit // (4 * DIM + 8) + 1]
                with spreader.in_parts():
                    table.put(most[:-1], -VALUES[most[:-1]])
                with pytest.raises(hotrows.InvalidRequest, match="limit"):
                    table.put(most, VALUES[most])
                assert same_bits(table[np.arange(ROWS)], -VALUES)
                spreader.db.drop_table("T")


@pytest.fixture(params=["server", "tls_server"])
def tunnelled(request, device, way, monkeypatch):
    """Yield a client with three parts, and a tunnel that can stop each of them midway."""
    server = request.getfixturevalue(request.param)
    with (
        tunnel_to(server, monkeypatch) as tunnel,
        contextlib.closing(Spreader(server, way, 3, monkeypatch)) as spreader,
    ):
        tunnel.let_through = 100_000
        yield spreader, tunnel
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


def cut_one_lane(tunnel, which):
    until(lambda: len(tunnel.holding) > which)
    tunnel.cut(*tunnel.holding[which])
    tunnel.release()


@both_clients
@pytest.mark.parametrize("which", [0, 2])
def test_a_read_survives_the_loss_of_one_lane(tunnelled, which, threads):
    spreader, tunnel = tunnelled
    ids = spreader.ids()
    tunnel.flowing.clear()
    with spreader.in_parts():
        read = threads.submit(spreader.table.lookup, ids, out=np.empty_like(VALUES[ids]))
        cut_one_lane(tunnel, which)
        assert same_bits(read.result().rows, VALUES[ids])


@both_clients
@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_write_applies_once_despite_the_loss_of_one_lane(tunnelled, lost, threads, local):
    spreader, tunnel = tunnelled
    ids, before = spreader.ids(), lane_requests(spreader.server, op="update")
    if lost == "reply":
        tunnel.let_through = 0
    (tunnel.requests_flowing if lost == "request" else tunnel.flowing).clear()
    with spreader.in_parts():
        write = threads.submit(spreader.table.update, ids, VALUES[ids])
        cut_one_lane(tunnel, 1 if lost == "reply" else 0)
        version = write.result()
    (expected := make(local, VALUES, optimizer=hotrows.SGD(lr=1))).update(ids, VALUES[ids])
    assert lane_requests(spreader.server, op="update") == before + (lost == "reply")
    result = spreader.table.lookup(np.arange(ROWS))
    assert result.version == version and same_bits(result.rows, expected[np.arange(ROWS)])


@pytest.mark.parametrize(
    ("way", "ending"), [("lane", "timeout"), ("aio_lane", "timeout"), ("aio_lane", "cancel")]
)
def test_nothing_writes_to_out_after_its_call_has_ended(tunnelled, ending):
    spreader, tunnel = tunnelled
    ids = spreader.ids()
    out = np.zeros((len(ids), DIM), np.float32)

    async def cancel():
        read = asyncio.ensure_future(spreader.table._inner.lookup(ids, out=out))
        await asyncio.to_thread(until, lambda: out[len(out) * 2 // 3 :].any())
        read.cancel()
        await asyncio.wait([read])
        assert read.cancelled()

    tunnel.flowing.clear()
    with spreader.in_parts():
        if ending == "cancel":
            start(cancel()).result()
        else:
            with pytest.raises(hotrows.Timeout):
                spreader.table.lookup(ids, out=out, timeout=0.3)
    out[:] = 7
    tunnel.release()
    assert same_bits(on_lane(spreader.db).table("T")[ids], VALUES[ids])
    spreader.close()
    until(lambda: not tunnel.relaying())
    assert (out == 7).all()


@pytest.mark.sleeps
def test_a_call_survives_a_lane_that_silently_loses_its_part(server, monkeypatch):
    with contextlib.closing(Spreader(server, "lane", 2, monkeypatch)) as spreader:
        ids, before = spreader.ids(), metric(server, "hotrows_disconnects_total")
        send = exchange.send

        def lose_the_second_part(lane, buffers, size):
            return iter(()) if size == len(head(0)) else send(lane, buffers, size)

        monkeypatch.setattr(exchange, "send", lose_the_second_part)
        with spreader.in_parts():
            assert same_bits(spreader.table[ids], VALUES[ids])
        # The server did not have to wait for --send-seconds, and blamed no client.
        assert metric(server, "hotrows_disconnects_total") == before
