"""These tests put a real nginx in front of a server, with its defaults or the manual's settings."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import time

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer, reserved_address
from support import ROOT, T, connect, make, need_tool, on_lane, until

IDS = np.arange(4000)
ROWS = np.ones((len(IDS), 128), np.float32)  # These take 2 MB.
by_grpc = pytest.mark.parametrize("kind", ["grpc", "aio"])


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


@pytest.fixture
def nginx(tmp_path):
    """A function that starts nginx with the text of a `server` block, and returns its address."""
    program = need_tool("nginx")

    def start(block):
        address = stack.enter_context(reserved_address())
        folder = tmp_path / address.rpartition(":")[2]
        folder.mkdir()
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = " ".join(f"{each}_temp_path {folder};" for each in kinds)
        (folder / "nginx.conf").write_text(
            f"{'user root;' if os.geteuid() == 0 else ''} daemon off; master_process off;"
            f"pid {folder}/pid; error_log {tmp_path}/errors.log; events {{}}"
            f"http {{ access_log off; {paths} {block.replace('8443', address, 1)} }}"
        )
        command = [program, "-e", "stderr", "-c", folder / "nginx.conf"]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        until(lambda: is_listening(address))
        return address

    with contextlib.ExitStack() as stack:
        yield start


def block(location, listen=""):
    return f"server {{ listen 8443 {listen}; http2 on; location / {{ {location} }} }}"


def passing_to(server, settings=""):
    return block(f"grpc_pass grpc://{server.address}; {settings}")


def client(kind, address, **options):
    # This is shorter than the time between gRPC's pings, which make nginx send a delayed reset.
    return contextlib.closing(connect(kind, address, timeout=20, **options))


@by_grpc
@pytest.mark.parametrize("call", ["put", "barely", "search", "lookup"])
def test_a_request_over_the_body_limit_names_the_setting(server, nginx, kind, call):
    with client(kind, nginx(passing_to(server))) as db:
        table = db.create_table("T", dim=128, num_rows=len(IDS))
        version = table.put([0], ROWS[:1])
        calls = {
            "put": lambda: table.put(IDS, ROWS),
            "barely": lambda: table.put(IDS[:2018], ROWS[:2018]),  # This is under 1 KiB too large.
            "search": lambda: table.search(ROWS),
            "lookup": lambda: table.lookup(np.zeros(300_000, int)),
        }
        with pytest.raises(hotrows.InvalidRequest, match="nginx.*client_max_body_size") as raised:
            calls[call]()
        assert raised.value.reason == "PROXY_REJECTED"
        assert table.lookup([0]).version == version


def test_the_body_limit_is_named_when_tls_ends_at_nginx(server, tls_server, nginx):
    at = os.path.dirname(tls_server.tls.ca)
    listen = f"ssl; ssl_certificate {at}/server.crt; ssl_certificate_key {at}/server.key"
    address = nginx(block(f"grpc_pass grpc://{server.address};", listen))
    with client("lane", address, tls=tls_server.tls) as db:
        table = db.create_table("T", dim=128, num_rows=len(IDS))
        with pytest.raises(hotrows.InvalidRequest, match="client_max_body_size"):
            table.put(IDS, ROWS)
        assert "not encrypted" in db.transport


def test_the_body_limit_is_named_with_shards(shards, nginx):
    with client("grpc", [nginx(passing_to(each)) for each in shards.servers]) as db:
        table = db.create_table("T", dim=128, num_rows=3 * len(IDS))
        with pytest.raises(hotrows.InvalidRequest, match="client_max_body_size"):
            table.put(np.arange(3 * len(IDS)), np.tile(ROWS, (3, 1)))


def test_a_load_over_the_body_limit_names_the_setting(server, nginx):
    with client("grpc", nginx(passing_to(server))) as db:
        with pytest.raises(hotrows.Unavailable, match="nothing changed.*client_max_body_size"):
            db.load("T", ROWS, timeout=20)
        assert db.tables() == []


@by_grpc
@pytest.mark.parametrize("limit", ["1m", "200k"])
def test_small_writes_that_add_up_to_the_body_limit_apply_once(
    server, nginx, kind, limit, tmp_path
):
    with client(kind, nginx(passing_to(server, f"client_max_body_size {limit};"))) as db:
        table = make(db, np.zeros((100, 128)), optimizer=hotrows.SGD(lr=1))
        for _ in range(60):
            table.update(IDS[:100], -ROWS[:100])
        assert (table[IDS[:100]] == 60).all()
    # With the default limit, no write is even sent twice.
    assert ("too large" in (tmp_path / "errors.log").read_text()) == (limit != "1m")


def test_more_calls_than_nginx_allows_on_a_connection_all_finish(server, remote, nginx):
    async def run(address):
        async with hotrows.aio.connect(address, lanes=False, timeout=30) as db:
            table = await db.table("T")
            for call in (lambda: table.put([0], [T[0]]), db.tables):
                results = await asyncio.gather(*(call() for _ in range(300)))
            return results

    make(remote)
    assert asyncio.run(run(nginx(passing_to(server)))) == [["T"]] * 300


@pytest.mark.sleeps
@by_grpc
def test_the_read_timeout_is_harmless_to_idle_streams_and_is_named_for_calls(holdable, nginx, kind):
    with client(kind, nginx(passing_to(holdable, "grpc_read_timeout 1100ms;"))) as db:
        table = make(db)
        time.sleep(1.3)
        assert table[0].tolist() == T[0]
        holdable.hold()
        with pytest.raises(hotrows.OutcomeUnknown, match="nginx.*grpc_read_timeout"):
            table.put([0], [[9, 9]])
        holdable.release()


@by_grpc
@pytest.mark.parametrize("status", [301, 400, 403, 404])
def test_an_http_error_is_reported_at_once(nginx, kind, status):
    with (
        client(kind, nginx(block(f"return {status} /;"))) as db,
        pytest.raises(hotrows.Unavailable, match=f"proxy.*HTTP status {status}") as raised,
    ):
        db.write([hotrows.Put("T", [0], [[1]])])
    assert raised.value.reason == "PROXY_REJECTED"


@by_grpc
def test_a_call_waits_for_a_server_that_is_down_behind_nginx(
    holdable, device, nginx, kind, threads
):
    with client(kind, nginx(passing_to(holdable))) as db:
        assert db.tables() == []
        holdable.process.kill()
        holdable.process.wait()
        with pytest.raises(hotrows.Unavailable, match="502.*a proxy gave that answer"):
            db.tables(timeout=1)
        tables = threads.submit(db.tables)
        with LocalServer("--device", device, "--listen", holdable.address):
            assert tables.result() == []


def test_the_manuals_settings_carry_large_calls(server, nginx, kind):
    (settings,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/proxies.md").read_text(), re.S)
    with client(kind, nginx(settings.replace("127.0.0.1:50051", server.address))) as db:
        if kind.endswith("lane"):
            on_lane(db)
        table = db.load("T", ROWS)
        table.put(IDS, 2 * ROWS)
        assert (table.to_numpy()[1] == 2).all()
