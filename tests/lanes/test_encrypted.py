"""These tests check that lanes with TLS make the same checks as gRPC, and hide every byte."""

import contextlib
import os
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from lane_support import (
    both_clients,
    ends,
    frame,
    lane_requests,
    offer_of,
    raw_lane,
    rows_on,
    tunnel_to,
)

import hotrows
from examples.local_server import LocalServer
from hotrows import TLS
from hotrows._common import certificates
from hotrows._wire.lane_frames import LaneOffer, NoLane
from support import connect, make, metric, need_tool, on_lane, until

KEYS = {"ecdsa": "EC -pkeyopt ec_paramgen_curve:P-256", "rsa": "RSA"}
# `hotrows serve`, as if its certificate had still been valid when it started.
SERVE_UNCHECKED = """
from hotrows._common import certificates
from hotrows_server._cli.main import main

certificates._check_handshake = lambda *_: None
main()
"""


class Authority:
    """An `Authority` is a root CA, an intermediate CA, and the certificates that it signs."""

    def __init__(self, folder, kind):
        need_tool("openssl")
        self._folder = folder
        # The servers and the clients share a key, because RSA keys are slow to make.
        for name in ("root", "middle", "leaf"):
            self._openssl(f"genpkey -algorithm {KEYS[kind]} -out {name}.key")
        self._openssl("req -x509 -subj /CN=root -key root.key -out root.crt")
        self._issue("middle", "basicConstraints=CA:TRUE", key="middle", signer="root")
        for prefix, days in (("expired-", 0), ("", 1)):
            self._issue(f"{prefix}server", "subjectAltName=IP:127.0.0.1", days=days)
            self._issue(f"{prefix}client", "extendedKeyUsage=clientAuth", days=days)
        self._issue("only-a-server", "extendedKeyUsage=serverAuth")
        self._expired_at = time.time() + 1.1
        self.root = folder / "root.crt"

    def _openssl(self, arguments):
        command = ["openssl", *arguments.split()]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True, timeout=60)

    def _issue(self, name, extension, key="leaf", signer="middle", days=1):
        self._openssl(f"req -new -subj /CN={name} -addext {extension} -key {key}.key -out request")
        by = f"-CA {signer}.crt -CAkey {signer}.key -days {days}"
        self._openssl(f"x509 -req -in request -copy_extensions copy {by} -out {name}.crt")

    def files(self, name):
        """Return the paths of a certificate with its intermediate CA, and of its key."""
        if name.startswith("expired"):
            until(lambda: time.time() > self._expired_at)
        chain = self._folder / f"{name}.chain"
        chain.write_text("".join((self._folder / f"{n}.crt").read_text() for n in (name, "middle")))
        return chain, self._folder / "leaf.key"

    def tls(self, name="client", ca=None):
        cert, key = self.files(name)
        return TLS(ca=ca or self.root, cert=cert, key=key)

    def serve(self, name="server", client_ca=None, **options):
        cert, key = self.files(name)
        files = (
            f"--tls-cert={cert}",
            f"--tls-key={key}",
            f"--tls-client-ca={client_ca or self.root}",
        )
        server = LocalServer("--device", "cpu", *files, **options)
        server.tls = self.tls()
        return server


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    return {kind: Authority(tmp_path_factory.mktemp(kind), kind) for kind in KEYS}


@pytest.fixture(scope="module")
def ours(authorities):
    return authorities["ecdsa"]


@pytest.fixture(scope="module")
def mutual(ours):
    with ours.serve() as server:
        with hotrows.connect(server.address, tls=server.tls, timeout=60) as db:
            make(db)
        yield server
        assert server.process.poll() is None and "Traceback" not in server.log()


def assert_calls_go_by_lane(server, way, tls):
    with contextlib.closing(connect(way, server.address, tls=tls, timeout=60)) as db:
        table, before = on_lane(db).table("T"), lane_requests(server)
        assert table.put([1], [[3, 4]]) and table[1].tolist() == [3, 4]
        assert lane_requests(server) == before + 2


def assert_grpc_refuses(address, tls):
    with (
        hotrows.connect(address, tls=tls, lanes=False) as db,
        pytest.raises((hotrows.Unavailable, hotrows.Timeout)),
    ):
        db.tables(timeout=0.2)


def unauthenticated_offer(server):
    """Return an offer without using gRPC. It has only the port, which a handshake needs."""
    return LaneOffer(int(server.wait_for(r"lanes at \S+:(\d+)")[1]), "", "", 1, True)


@both_clients
def test_chains_of_ecdsa_certificates_work_as_files_and_as_bytes(mutual, way):
    assert_calls_go_by_lane(mutual, way, mutual.tls)
    pems = {name: Path(path).read_bytes() for name, path in vars(mutual.tls).items()}
    assert_calls_go_by_lane(mutual, way, TLS(**pems))


def test_chains_of_rsa_certificates_work(authorities):
    with authorities["rsa"].serve() as server:
        with hotrows.connect(server.address, tls=server.tls, timeout=60) as db:
            make(db)
        for way in ("lane", "aio_lane"):
            assert_calls_go_by_lane(server, way, server.tls)


def test_a_ca_that_is_not_a_root_may_be_trusted_as_it_may_by_grpc(ours):
    middle = ours.root.with_stem("middle")
    with ours.serve(client_ca=middle) as server:
        with hotrows.connect(server.address, tls=server.tls, timeout=60) as db:
            make(db)
        for ca in (middle, ours.root.with_stem("server")):
            assert_calls_go_by_lane(server, "lane", ours.tls(ca=ca))


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("no certificate", "peer did not return a certificate"),
        ("another CA's certificate", "unable to get local issuer certificate"),
        ("no intermediate certificate", "unable to get local issuer certificate"),
        ("an expired certificate", "certificate has expired"),
        ("a certificate for servers", "certificate purpose"),
        ("trusts another CA", "unknown ca"),
        ("trusts the public CAs", "unknown ca"),
    ],
)
def test_a_client_that_grpc_refuses_gets_no_lane(mutual, authorities, fault, logged, monkeypatch):
    ours, theirs = authorities.values()
    chain, key = ours.files("client")
    # The SDK would reject an expired certificate before it connects.
    monkeypatch.setattr(certificates, "_check_handshake", lambda *_: None)
    tls = {
        "no certificate": lambda: TLS(ca=ours.root),
        "another CA's certificate": lambda: theirs.tls(ca=ours.root),
        "no intermediate certificate": lambda: TLS(
            ca=ours.root, cert=chain.with_suffix(".crt"), key=key
        ),
        "an expired certificate": lambda: ours.tls("expired-client"),
        "a certificate for servers": lambda: ours.tls("only-a-server"),
        "trusts another CA": lambda: ours.tls(ca=theirs.root),
        "trusts the public CAs": lambda: TLS(cert=chain, key=key),
    }[fault]()
    offer, before = offer_of(mutual), len(mutual.log())
    with raw_lane(offer, mutual.tls) as bystander:
        with pytest.raises(NoLane):
            raw_lane(offer, tls)
        assert_grpc_refuses(mutual.address, tls)
        until(lambda: logged in mutual.log()[before:])
        bystander.sendall(frame([1]))
        assert rows_on(bystander) == [3, 4]


def test_a_host_that_the_certificate_does_not_name_gets_no_lane(mutual):
    with pytest.raises(NoLane, match="not valid for 'localhost'"):
        raw_lane(offer_of(mutual), mutual.tls, "localhost")
    assert_grpc_refuses(mutual.address.replace("127.0.0.1", "localhost"), mutual.tls)


def test_a_server_whose_certificate_has_expired_gets_no_lane(ours):
    command = [sys.executable, "-c", SERVE_UNCHECKED]
    with ours.serve(name="expired-server", command=command) as server:
        with pytest.raises(NoLane, match="certificate has expired"):
            raw_lane(unauthenticated_offer(server), server.tls)
        assert_grpc_refuses(server.address, server.tls)


@both_clients
def test_a_large_write_that_a_dying_server_cut_short_is_unavailable(
    ours, way, monkeypatch, threads
):
    with (
        ours.serve() as server,
        tunnel_to(server, monkeypatch, max_parts=1) as tunnel,
        contextlib.closing(connect(way, server.address, tls=server.tls, timeout=60)) as db,
    ):
        table = on_lane(db).create_table("T", dim=256, num_rows=1)
        ids = np.zeros(60_000, np.int64)  # The sockets' buffers cannot hold this write.
        tunnel.requests_flowing.clear()
        write = threads.submit(table.put, ids, np.zeros((len(ids), 256), np.float32))
        until(lambda: tunnel.holding)
        server.process.kill()
        until(lambda: db.transport != "lane")
        tunnel.holding[0][0].close()
        until(lambda: "reached" in db.transport or "opened" in db.transport)
        db.close()  # Otherwise the write would wait for the server until its deadline.
        assert type(write.exception()) is hotrows.Unavailable


def test_plain_bytes_and_stalled_handshakes_hurt_only_their_own_connections(mutual):
    offer, hello = offer_of(mutual), ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, False, "a").do_handshake()
    hello, request = hello.read(), offer.key.encode() + frame([1])
    before = lane_requests(mutual), metric(mutual, "hotrows_disconnects_total", reason="malformed")
    with contextlib.ExitStack() as stack:

        def stranger(sent):
            connection = stack.enter_context(
                socket.create_connection(("127.0.0.1", offer.port), 60)
            )
            connection.sendall(sent)
            return connection

        bystander, spoilt = (stack.enter_context(raw_lane(offer, mutual.tls)) for _ in range(2))
        for sent in (b"", hello[:3], hello[:-1], hello) * 5:
            stranger(sent)
        assert ends(stranger(request))
        with socket.socket(fileno=os.dup(spoilt.fileno())) as beneath_tls:
            beneath_tls.settimeout(60)
            beneath_tls.sendall(frame([1]))
            assert ends(beneath_tls)
        after = (
            lane_requests(mutual),
            metric(mutual, "hotrows_disconnects_total", reason="malformed"),
        )
        assert after == (before[0], before[1] + 2)
        bystander.sendall(frame([1]))
        assert rows_on(bystander) == [3, 4]
        assert_calls_go_by_lane(mutual, "lane", mutual.tls)


def assert_only_tls_records(sent):
    at = 0
    while at < len(sent):
        # A record has a type, a version and a length. The client's hello has type 22.
        assert sent[at] in ((20, 21, 23) if at else (22,)) and sent[at + 1] == 3
        at += 5 + int.from_bytes(sent[at + 3 : at + 5])
    assert at == len(sent) > 0


@both_clients
def test_a_lane_shows_nothing_in_the_clear(tls_server, way, monkeypatch):
    offer, rows = offer_of(tls_server), np.full((5000, 4), 1234.5, np.float32)
    with (
        tunnel_to(tls_server, monkeypatch) as tunnel,
        contextlib.closing(connect(way, tls_server.address, tls=tls_server.tls, timeout=60)) as db,
    ):
        table = make(on_lane(db), rows, "a-secret-name")
        assert (table[np.arange(5000)] == rows).all() and (db.compute("Abs", rows) == rows).all()
        assert min(len(tunnel.received), len(tunnel.replied)) > 2 * rows.nbytes
        assert_only_tls_records(tunnel.received)
        for secret in (offer.key.encode(), b"hotrows lane", b"a-secret-name", rows[0].tobytes()):
            assert secret not in tunnel.received + tunnel.replied


@both_clients
@pytest.mark.parametrize(("claims_tls", "why"), [(False, "not encrypted"), (True, "be reached")])
def test_a_client_with_tls_never_uses_a_plain_lane(
    tls_server, server, way, claims_tls, why, monkeypatch
):
    plain = offer_of(server)
    with (
        tunnel_to(
            server, monkeypatch, server=plain.server, key=plain.key, tls=claims_tls
        ) as tunnel,
        contextlib.closing(connect(way, tls_server.address, tls=tls_server.tls, timeout=60)) as db,
    ):
        table = make(db)
        until(lambda: table[1].tolist() == [3, 4] and why in db.transport)
        until(lambda: tunnel.received or not claims_tls)
        assert plain.key.encode() not in tunnel.received
        assert tunnel.received[:1] == (b"\x16" if claims_tls else b"")  # This starts a TLS hello.
