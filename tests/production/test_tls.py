"""These tests check TLS and mutual TLS, with certificates made as docs/security.md describes."""

import base64
import json
import os
import pickle
import re
import subprocess
import time

import numpy as np
import psutil
import pytest

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows import TLS
from hotrows_server._grpc.listener import ServerTLS
from support import ROOT, T, connect, make, need_tool, on_lane, rows_of
from tls_support import make_certificates

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("theirs"))


def identity(ca, folder):
    return TLS(ca=ca / "ca.crt", cert=folder / "client.crt", key=folder / "client.key")


def serve(device, ours, *options):
    files = "--tls-cert", str(ours / "server.crt"), "--tls-key", str(ours / "server.key")
    with LocalServer("--device", device, *files, *options, HOTROWS_TOKEN=TOKEN) as server:
        make(hotrows.connect(server.address, token=TOKEN, tls=identity(ours, ours), timeout=60))
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def secure(device, ours):
    yield from serve(device, ours)


@pytest.fixture(scope="module")
def mutual(ours):
    yield from serve("cpu", ours, "--tls-client-ca", str(ours / "ca.crt"))


def refusal(kind, server, tls):
    db = connect(kind, server.address, token=TOKEN, tls=tls)
    for timeout in (0.3, 10):  # A busy machine may not get through a handshake in the first.
        with pytest.raises((hotrows.Unavailable, hotrows.Timeout)) as caught:
            db.tables(timeout=timeout)
        if caught.type is hotrows.Unavailable:
            return str(caught.value)


def test_with_tls_the_server_listens_only_for_grpc_lanes_and_metrics(secure, ours):
    with hotrows.connect(secure.address, token=TOKEN, tls=TLS(ca=ours / "ca.crt")) as db:
        assert on_lane(db).table("T")[1].tolist() == [3, 4]
    sockets = psutil.Process(secure.process.pid).net_connections("tcp")
    ports = {str(each.laddr.port) for each in sockets if each.status == psutil.CONN_LISTEN}
    addresses = secure.address, secure.metrics_url, secure.wait_for(r"lanes at (\S+)")[1]
    assert ports == {re.search(r":(\d+)", at)[1] for at in addresses}


def test_workers_take_tls(ours):
    for server in serve("cpu", ours, "--workers", "2", "--tls-client-ca", str(ours / "ca.crt")):
        db = hotrows.connect(server.address, token=TOKEN, tls=identity(ours, ours), timeout=60)
        assert on_lane(db).table("T")[1].tolist() == [3, 4]
        assert "client certificate" in refusal("grpc", server, TLS(ca=ours / "ca.crt"))


def test_a_client_connects_only_with_the_right_ca(secure, ours, theirs, kind):
    for ca in (ours / "ca.crt", (ours / "ca.crt").read_bytes(), (ours / "ca.crt").read_text()):
        table = connect(kind, secure.address, token=TOKEN, tls=TLS(ca=ca)).table("T")
        assert table.put([1], [[3, 4]]) and rows_of(table) == T
    with pytest.raises(hotrows.Denied):
        connect(kind, secure.address, tls=TLS(ca=ours / "ca.crt")).tables()
    assert "does it want TLS" in refusal(kind, secure, None)
    for tls in (True, TLS(ca=theirs / "ca.crt")):
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(kind, secure, tls)


def test_mutual_tls(mutual, ours, theirs, kind):
    assert connect(kind, mutual.address, token=TOKEN, tls=identity(ours, ours)).tables() == ["T"]
    assert "client certificate" in refusal(kind, mutual, TLS(ca=ours / "ca.crt"))
    assert "certificates match" in refusal(kind, mutual, identity(ours, theirs))


def test_a_name_that_the_certificate_lacks(ours):
    files = "--tls-cert", str(ours / "server.crt"), "--tls-key", str(ours / "server.key")
    with LocalServer("--device", "cpu", "--listen", "127.0.0.2:0", *files) as server:
        assert "certificate that names that host" in refusal(
            "grpc", server, TLS(ca=ours / "ca.crt")
        )


def test_tls_never_falls_back_to_the_clear(server, ours):
    assert "with TLS" in refusal("grpc", server, TLS(ca=ours / "ca.crt"))


def test_a_key_is_in_no_pickle_or_repr(mutual, ours):
    key = (ours / "client.key").read_bytes()
    tls = TLS(ca=ours / "ca.crt", cert=ours / "client.crt", key=key)
    table = hotrows.connect(mutual.address, token=TOKEN, tls=tls).table("T")
    saved = pickle.dumps(table)
    assert b"PRIVATE" not in saved + repr(tls).encode()
    assert pickle.loads(saved)[1].tolist() == [3, 4]


def test_the_cli_connects_with_mutual_tls(mutual, ours):
    options = {"ca": "ca.crt", "client-cert": "client.crt", "client-key": "client.key"}
    command = [*HOTROWS, "get", "T", "1", "--server", mutual.address]
    command += [f"--tls-{name}={ours / file}" for name, file in options.items()]
    environment = os.environ | {"HOTROWS_TOKEN": TOKEN}
    assert subprocess.check_output(command, env=environment, timeout=60) == b"1\t3.0 4.0\n"


def test_grpcurl_as_the_docs_use_it(ours, device):
    need_tool("grpcurl")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/languages.md").read_text(), re.DOTALL)
    (script,) = (block for block in blocks if "grpcurl" in block)
    for server in serve(device, ours):
        script = script.replace("localhost:50051", server.address.replace("127.0.0.1", "localhost"))

        def run(token, script=script):
            environment = os.environ | {"HOTROWS_TOKEN": token}
            return subprocess.run(
                ["bash", "-ec", script],
                cwd=ours,
                env=environment,
                capture_output=True,
                text=True,
                timeout=60,
            )

        assert "token is wrong" in run("wrong").stderr
        done = run(TOKEN)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[:3] == [
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
        "hotrows.v1.Hotrows",
    ]
    rows = json.loads(done.stdout[done.stdout.rindex("\n{") :])["results"][0]["rows"]
    assert np.frombuffer(base64.b64decode(rows["data"]), "<f4").tolist() == [3, 4, 1, 2]


def test_bad_files_are_named(ours, theirs, tmp_path):
    cert, key = ours / "server.crt", ours / "server.key"
    locked, der = tmp_path / "locked.key", tmp_path / "server.der"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", locked],
        check=True,
    )
    subprocess.run(["openssl", "x509", "-in", cert, "-outform", "der", "-out", der], check=True)
    edwards = tmp_path / "ed.crt", tmp_path / "ed.key"
    expired = tmp_path / "expired.crt"
    for command in (
        f"req -x509 -newkey ed25519 -noenc -subj /CN=a -out {edwards[0]} -keyout {edwards[1]}",
        f"x509 -in {cert} -signkey {key} -days 0 -out {expired}",
    ):
        subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
    time.sleep(1.1)
    for files, message in (
        ((*edwards, None), "--tls-key is an EdDSA key"),
        ((expired, key, None), "certificate has expired"),
        ((cert, None, None), "needs both"),
        ((None, None, cert), "needs both"),
        ((tmp_path / "none", key, None), "cannot read --tls-cert, .*No such file"),
        ((key, cert, None), "--tls-cert is not a certificate in PEM"),
        ((der, key, None), "--tls-cert is not a certificate in PEM"),
        ((cert, cert, None), "--tls-key is not a private key"),
        ((cert, theirs / "server.key", None), "--tls-key does not go with the certificate"),
        ((cert, locked, None), "--tls-key is encrypted"),
        ((cert, key, os.devnull), "--tls-client-ca is not a certificate"),
    ):
        with pytest.raises(hotrows.InvalidRequest, match=message):
            ServerTLS.read(*files)
    for make_tls, message in (
        (lambda: TLS(cert=cert), "give both"),
        (lambda: TLS(ca=7), "must be a path"),
        (lambda: str(cert), "must be True or a hotrows.TLS"),
        (lambda: TLS(ca=tmp_path), "cannot read the TLS ca"),
    ):
        with pytest.raises(hotrows.InvalidRequest, match=message):
            hotrows.connect(tls=make_tls())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_passed_through_windows(ours, tmp_path, encoding):
    names = "server.crt", "server.key", "ca.crt"
    for name in names:
        (tmp_path / name).write_text((ours / name).read_text(), encoding, newline="\r\n")
    assert ServerTLS.read(*(tmp_path / n for n in names)) == ServerTLS.read(
        *(ours / n for n in names)
    )
