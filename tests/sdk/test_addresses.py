"""These tests check that a client never uses a proxy or a second server without noticing."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from support import connect, contents


def calls_a_proxy(server, variable):
    """Return whether a client uses the proxy that a variable names, and whether its call works."""
    program = f"import hotrows; hotrows.connect({server.address!r}, timeout=2).tables()"
    others = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        done = subprocess.run(
            [sys.executable, "-c", program], env=others | {variable: url}, capture_output=True
        )
        proxy.setblocking(False)
        with contextlib.suppress(BlockingIOError), proxy.accept()[0]:
            return True, not done.returncode
    return False, not done.returncode


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy"])
def test_a_proxy_for_the_web_is_not_used(server, variable):
    assert calls_a_proxy(server, variable) == (False, True)


def test_a_proxy_for_grpc_is_used(server):
    assert calls_a_proxy(server, "grpc_proxy") == (True, False)


class Balancer(grpc.GenericRpcHandler, contextlib.AbstractContextManager):
    """A `Balancer` is a gRPC proxy that sends each new call to the next of its servers."""

    def __init__(self, *servers):
        self._channels = {each: grpc.insecure_channel(each.address) for each in servers}
        self.share_among(*servers)
        self._server = grpc.server(ThreadPoolExecutor(32), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def share_among(self, *servers):
        self._turns = itertools.cycle(servers)

    def next_server(self):
        return next(self._turns)

    def __exit__(self, *_):
        self._server.stop(0).wait()
        for channel in self._channels.values():
            channel.close()

    def service(self, details):
        def forward(requests, context):
            method = self._channels[self.next_server()].stream_stream(details.method)
            headers = [each for each in details.invocation_metadata if "hotrows" in each.key]
            call = method(requests, metadata=headers)
            context.add_callback(call.cancel)
            context.send_initial_metadata(call.initial_metadata() or ())
            try:
                yield from call
            except grpc.RpcError:
                context.set_trailing_metadata(call.trailing_metadata() or ())
                context.abort(call.code(), call.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@pytest.fixture(scope="module")
def two_servers():
    with LocalServer("--device", "cpu") as first, LocalServer("--device", "cpu") as second:
        yield first, second


@pytest.fixture
def unrelated(two_servers):
    with contextlib.ExitStack() as stack:
        for server in two_servers:
            db = stack.enter_context(hotrows.connect(server.address))
            db.create_table("T", dim=1)
            stack.callback(db.drop_table, "T")
        yield two_servers


def keys_at(server):
    with hotrows.connect(server.address) as db:
        return set(contents(db.table("T")))


def test_writes_to_two_servers_at_one_address_are_rejected(unrelated, kind, threads):
    def put(key):
        try:
            db.write([hotrows.Put("T", [key], [[1]])])
        except hotrows.Unavailable as error:
            assert error.reason == "SERVERS_ALTERNATE" and "more than one server" in str(error)
            return None
        return key

    with Balancer(*unrelated) as balancer:
        db = connect(kind, balancer.address)
        acknowledged = set(threads.map(put, range(100))) - {None}
        assert len(acknowledged) < 50
        assert keys_at(unrelated[0]) | keys_at(unrelated[1]) == acknowledged
        with pytest.raises(hotrows.Unavailable, match="more than one server"):
            db.read([hotrows.Lookup("T", [1])])
        # The client needs no restart once the address has been fixed.
        balancer.share_among(unrelated[0])
        assert put(1000) and 1000 in keys_at(unrelated[0])
        db.close()


class LockstepBalancer(Balancer):
    """This balancer delays each call until the next arrives, so that two callers take turns."""

    def __init__(self, *servers):
        self._arrived = threading.Event()
        super().__init__(*servers)

    def next_server(self):
        server, previous = super().next_server(), self._arrived
        self._arrived = following = threading.Event()
        previous.set()
        following.wait(0.3)
        return server


def test_callers_that_take_turns_do_not_mistake_two_servers_for_one(unrelated):
    # Each of the two callers reaches the same server on every new connection.
    async def main(address):
        async with hotrows.aio.connect(address, lanes=False, timeout=60) as db:
            with pytest.raises(hotrows.Unavailable, match="more than one server"):
                await db.drop_table("T")
            writes = (db.write([hotrows.Put("T", [key], [[1]])]) for key in range(2))
            return await asyncio.gather(*writes, return_exceptions=True)

    with LockstepBalancer(*unrelated) as balancer:
        outcomes = asyncio.run(main(balancer.address))
    assert keys_at(unrelated[0]) == keys_at(unrelated[1]) == set()
    assert [error.reason for error in outcomes] == ["SERVERS_ALTERNATE"] * 2


def test_a_call_beside_a_stream_does_not_go_to_another_server(unrelated, kind):
    with Balancer(*unrelated) as balancer:
        db = connect(kind, balancer.address)
        with pytest.raises(hotrows.Unavailable) as caught:
            db.drop_table("T")
        assert caught.value.reason == "SERVERS_ALTERNATE"
        db.close()
    assert keys_at(unrelated[0]) == keys_at(unrelated[1]) == set()


def test_calls_are_rejected_while_connections_are_balanced(unrelated):
    async def relay(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def connected(reader, writer):
        writers.append(writer)
        from_server, to_server = await asyncio.open_connection(*next(turns).address.split(":"))
        await asyncio.gather(relay(reader, to_server), relay(from_server, writer))

    async def put_on_new_connections():
        balancer, outcomes = await asyncio.start_server(connected, "127.0.0.1", 0), []
        port = balancer.sockets[0].getsockname()[1]
        async with balancer, hotrows.aio.connect(f"127.0.0.1:{port}", lanes=False) as db:
            for key in range(6):
                try:
                    await db.read([])  # A write on the broken connection would be OutcomeUnknown.
                    outcomes.append(bool(await db.write([hotrows.Put("T", [key], [[1]])])))
                except hotrows.Unavailable as error:
                    outcomes.append(error.reason)
                if key < 2:
                    for writer in writers:
                        writer.close()
        return outcomes

    turns, writers = itertools.cycle(unrelated), []
    assert asyncio.run(put_on_new_connections()) == [True] * 2 + ["SERVERS_ALTERNATE"] * 4


def test_read_only_copies_of_one_directory_may_share_an_address(tmp_path):
    options = "--device", "cpu", "--read-only", "--data"
    with hotrows_server.open(tmp_path / "first", device="cpu") as db:
        db.create_table("T", dim=1).put([1], [[5]])
    subprocess.run(["cp", "-r", tmp_path / "first", tmp_path / "second"], check=True)
    with (
        LocalServer(*options, str(tmp_path / "first")) as first,
        LocalServer(*options, str(tmp_path / "second")) as second,
        Balancer(first, second) as balancer,
        hotrows.connect(balancer.address) as db,
    ):
        assert [db.table("T")[1].tolist() for _ in range(4)] == [[5]] * 4
