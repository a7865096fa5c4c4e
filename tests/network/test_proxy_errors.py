"""These tests use a fake proxy that, like Envoy, reports its failures as gRPC statuses."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import hotrows
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.protocol import LANE_HEADER
from support import T, connect, make

SERVER_HEADER = ("server", "envoy")


class FakeProxy(grpc.GenericRpcHandler):
    """A `FakeProxy` forwards calls, and ends those that `cuts` picks by their method and bytes."""

    def __init__(self, channel):
        self._channel = channel
        self.cuts, self.cut_count, self.has_upstream = lambda method, size: False, 0, True
        self.http_status = None

    def answer_as_http(self, method, context):
        """End a call with the words that gRPC has for an HTTP error page, at its least helpful."""
        if method.endswith("/GetShard"):
            details = f"Received http2 header with status: {self.http_status}"
            context.abort(grpc.StatusCode.UNAVAILABLE, details)
        context.abort(grpc.StatusCode.INTERNAL, "Stream removed (Data frame with END_STREAM flag)")

    def service(self, details):
        def forward(requests, context):
            if self.http_status:
                self.answer_as_http(details.method, context)
            if not self.has_upstream:
                context.set_trailing_metadata([SERVER_HEADER])
                context.abort(grpc.StatusCode.UNAVAILABLE, "no healthy upstream")
            upstream = self._channel.stream_stream(details.method)
            if (method := details.method.rpartition("/")[2]) == "Stream":
                headers = upstream(iter(())).initial_metadata()
                kept = [pair for pair in headers if pair[0] != LANE_HEADER]
                context.send_initial_metadata([SERVER_HEADER, *kept])
            size = 0
            for request in requests:
                if self.cuts(method, size := size + len(request)):
                    self.cut_count += 1
                    context.abort(grpc.StatusCode.UNAVAILABLE, "upstream request timeout")
                yield from upstream(iter([request]))

        return grpc.stream_stream_rpc_method_handler(forward)


@pytest.fixture(params=["grpc", "aio"])
def proxied(request, server, remote):
    """A fake proxy, a client that goes through it, and the client's handle of a table."""
    make(remote, optimizer=hotrows.SGD(lr=1))
    with grpc.insecure_channel(server.address) as channel:
        listener = grpc.server(ThreadPoolExecutor(16), [proxy := FakeProxy(channel)])
        address = f"127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
        listener.start()
        with contextlib.closing(connect(request.param, address, timeout=60)) as db:
            yield proxy, db, db.table("T")
        listener.stop(0).wait()


def test_a_stream_is_replaced_before_its_requests_reach_one_mib(proxied):
    proxy, _, table = proxied
    proxy.cuts = lambda method, size: size > 1 << 20
    ids = np.zeros(40_000, np.int64)
    for _ in range(10):
        assert (table[ids] == T[0]).all()
    assert proxy.cut_count == 0


def test_a_call_that_is_cut_off_once_is_retried(proxied):
    proxy, _, table = proxied
    proxy.cuts = lambda method, size: proxy.cut_count == 0
    table.update([0], [[1, 1]])
    assert (table[0].tolist(), proxy.cut_count) == ([0, 1], 1)


def test_an_export_that_is_always_cut_off_names_the_route_timeout(proxied):
    proxy, _, table = proxied
    proxy.cuts = lambda method, size: method == "Scan"
    with pytest.raises(hotrows.Unavailable, match=r"proxy \(envoy\).*route's `timeout`") as raised:
        table.to_numpy()
    assert (raised.value.reason, proxy.cut_count) == ("PROXY_REJECTED", 3)


def test_a_write_that_is_always_cut_off_can_be_sent_again_later(proxied):
    proxy, db, table = proxied
    proxy.cuts, step = lambda method, size: True, [hotrows.Update("T", [0], [[1, 1]])]
    with pytest.raises(hotrows.OutcomeUnknown, match=r"proxy \(envoy\)") as raised:
        db.write(step)
    assert proxy.cut_count == 3
    proxy.cuts = lambda method, size: False
    db.write(step, write_id=raised.value.write_id)
    assert table[0].tolist() == [0, 1]


def test_a_change_that_is_cut_off_points_to_the_proxy_and_is_not_retried(proxied):
    proxy, db, _ = proxied
    proxy.cuts = lambda method, size: method == "DropTable"
    with pytest.raises(hotrows.OutcomeUnknown, match=r"proxy \(envoy\)"):
        db.drop_table("T")
    assert proxy.cut_count == 1


def test_a_proxy_with_no_server_behind_it_is_named(proxied):
    proxy, db, _ = proxied
    proxy.has_upstream = False
    with pytest.raises(hotrows.Unavailable, match=r"no healthy upstream.*proxy \(envoy\) gave"):
        db.tables(timeout=1)


@pytest.mark.parametrize(
    ("status", "message"), [(502, "502.*a proxy gave that answer"), (403, "HTTP status 403")]
)
def test_an_http_status_is_named_even_if_grpc_loses_it_on_a_stream(proxied, status, message):
    proxy, db, _ = proxied
    proxy.http_status = status
    with pytest.raises(hotrows.Unavailable, match=message):
        db.tables(timeout=1)


def test_an_http_status_is_read_from_grpcs_message():
    assert CallFailed("UNKNOWN", "Received http2 header with status: 413").http_status == 413
    assert CallFailed("UNAVAILABLE", "Socket closed").http_status is None
