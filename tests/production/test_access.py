"""These tests check tokens and --read-only."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2  # noqa: F401 (for its descriptors)
from grpc_reflection.v1alpha import reflection_pb2

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.listener import ListenerConfig
from support import T, connect, make, metric, rows_of

FULL, READ, WRONG = "full-0123456789abcdef", "read-0123456789abcdef", "full-0123456789abcdeF"

# Any other RPC, or request of the stream, must refuse the read token. Add to these with care.
OPEN = {"grpc.health.v1.Health"}
READS = {
    "Read",
    "Stream",
    "Compute",
    "RunModel",
    "Search",
    "GetModel",
    "Scan",
    "GetTable",
    "GetStatus",
    "GetMetrics",
    "ListReleases",
    "GetShard",
    "Check",
    "FinishSwitches",  # It takes a ticket, which exists only once a writer has made the switch.
    "ServerReflectionInfo",
}
STREAM_READS = {"read", "run_model"}


@pytest.fixture(scope="module")
def guarded(device):
    with LocalServer("--device", device, HOTROWS_TOKEN=FULL, HOTROWS_READ_TOKEN=READ) as server:
        with hotrows.connect(server.address, token=FULL) as db:
            make(db)
            yield server
            assert rows_of(db.table("T")) == T
            shown = server.log() + db._metrics() + repr(db)
        assert "0123456789abcde" not in shown and "Traceback" not in shown


def bearer(token):
    return [] if token is None else [("authorization", f"Bearer {token}")]


def exchange(server, path, requests, metadata):
    """Return a call's replies and status. On the wire, every kind of RPC is a stream."""
    with grpc.insecure_channel(server.address) as channel:
        messages = (request.SerializeToString() for request in requests)
        call = channel.stream_stream(path)(messages, metadata=metadata, timeout=30)
        try:
            return ([next(call)] if path.endswith("/Watch") else list(call)), "OK"
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                assert ("hotrows-error", "Denied") in error.trailing_metadata()
            return [], error.code().name


def methods(server, token):
    """Every RPC of every service that the server says it has."""
    path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    (reply,), _ = exchange(server, path, [request], bearer(token))
    listed = reflection_pb2.ServerReflectionResponse.FromString(reply).list_services_response
    names = {service.name for service in listed.service}
    assert names >= {service.full_name for service in pb.DESCRIPTOR.services_by_name.values()}
    pool = descriptor_pool.Default()
    return [method for name in sorted(names) for method in pool.FindServiceByName(name).methods]


def denied_methods(server, token, lister):
    denied, reads = set(), set()
    for method in methods(server, lister):
        service = method.containing_service.full_name
        request = message_factory.GetMessageClass(method.input_type)()
        _, status = exchange(server, f"/{service}/{method.name}", [request], bearer(token))
        if service in OPEN:
            assert status == "OK" or (method.name, status) == ("List", "UNIMPLEMENTED")
            continue
        assert status != "UNIMPLEMENTED"
        (denied if status == "PERMISSION_DENIED" else reads).add(method.name)
    return denied, reads


def allowed_in_a_stream(server, token):
    fields = [field.name for field in pb.StreamRequest.DESCRIPTOR.oneofs_by_name["request"].fields]
    # Each is sent twice, because an error must fail only its own request.
    requests = [pb.StreamRequest(id=i, **{name: {}}) for i, name in enumerate(fields)] * 2
    replies, status = exchange(server, "/hotrows.v1.Hotrows/Stream", requests, bearer(token))
    assert (status, len(replies)) == ("OK", len(requests))
    parsed = map(pb.StreamReply.FromString, replies)
    return {fields[reply.id] for reply in parsed if reply.error.name != "Denied"}, set(fields)


@pytest.mark.parametrize("token", [None, WRONG, FULL[:-1], FULL + "0", ""])
def test_every_rpc_but_health_needs_a_token(guarded, token):
    denied, allowed = denied_methods(guarded, token, FULL)
    assert allowed == set() and denied > READS


def test_the_read_token_changes_nothing(guarded):
    denied, allowed = denied_methods(guarded, READ, FULL)
    assert allowed == READS and denied >= {"Write", "CreateTable", "DropTable"}
    assert allowed_in_a_stream(guarded, READ)[0] == STREAM_READS


def test_the_full_token_allows_everything(guarded):
    assert denied_methods(guarded, FULL, FULL)[0] == set()
    allowed, every = allowed_in_a_stream(guarded, FULL)
    assert allowed == every


@pytest.mark.parametrize("token", [None, FULL])
def test_a_read_only_server(token):
    with LocalServer(
        "--device", "cpu", "--read-only", **({"HOTROWS_TOKEN": token} if token else {})
    ) as server:
        assert denied_methods(server, token, token)[1] == READS
        assert allowed_in_a_stream(server, token)[0] == STREAM_READS
        with pytest.raises(hotrows.Denied, match="--read-only"):
            hotrows.connect(server.address, token=token).create_table("t", dim=1)


def test_a_denied_request_in_a_stream_is_logged():
    with LocalServer("--device", "cpu", HOTROWS_READ_TOKEN=READ) as server:
        for _ in range(3):
            with pytest.raises(hotrows.Denied):
                hotrows.connect(server.address, token=READ).write([])
        assert server.wait_for(r"denied 127.0.0.1:\d+: this is the read token.*1 denied so far")


def test_a_write_cannot_hide_behind_a_read(guarded):
    put = {"ops": [{"put": {"table": "T", "ids": {"ints": [0]}, "rows": {"floats": [9, 9]}}}]}
    read, write = (
        pb.StreamRequest(**body).SerializeToString() for body in ({"read": {}}, {"write": put})
    )
    with grpc.insecure_channel(guarded.address) as channel:
        method = channel.stream_stream("/hotrows.v1.Hotrows/Stream")
        call = method(
            iter([read + write, write + read, write + b"\xff"]), metadata=bearer(READ), timeout=30
        )
        assert [pb.StreamReply.FromString(reply).error.name for reply in call] == [
            "InvalidRequest"
        ] * 3


@pytest.mark.parametrize(
    ("values", "status"),
    [
        ([f"bearer  {FULL}"], "OK"),
        ([FULL], "PERMISSION_DENIED"),
        ([f"Basic {FULL}"], "PERMISSION_DENIED"),
        ([f"Bearer {WRONG}", f"Bearer {FULL}"], "PERMISSION_DENIED"),
    ],
    ids=range(4),
)
def test_the_authorization_header_must_hold_one_bearer_token(guarded, values, status):
    metadata = [("authorization", value) for value in values]
    assert exchange(guarded, "/hotrows.v1.Hotrows/Read", [pb.ReadRequest()], metadata)[1] == status


def test_the_sdk_sends_its_token_and_reports_denials(guarded, kind, monkeypatch, tmp_path):
    before = metric(guarded, "hotrows_errors_total", error="Denied")
    for token, message in ((None, "none was sent; set HOTROWS_TOKEN"), (WRONG, "token is wrong")):
        db = connect(kind, guarded.address, token=token, timeout=60)
        for call in (db.wait_ready, lambda db=db: db.write([])):
            with pytest.raises(hotrows.Denied, match=message):
                call()

    monkeypatch.setenv("HOTROWS_TOKEN", READ)
    db = connect(kind, guarded.address)
    table = db.table("T")
    for call in (lambda: table.put([0], [[9, 9]]), lambda: db.drop_table("T")):
        with pytest.raises(hotrows.Denied, match="read token"):
            call()
    assert table[1].tolist() == [3, 4] and rows_of(table) == T
    assert metric(guarded, "hotrows_errors_total", error="Denied") == before + 6

    monkeypatch.setenv("HOTROWS_TOKEN", "")
    monkeypatch.setenv("HOTROWS_TOKEN_FILE", str(tmp_path / "token"))
    for encoding in ("ascii", "utf-8-sig", "utf-16"):
        (tmp_path / "token").write_text(f"{FULL}\r\n", encoding)
        assert connect(kind, guarded.address).write([]) > 0


def row(table):
    return table[1].tolist()


def test_a_token_reaches_workers_but_no_checkpoint(guarded):
    table = hotrows.connect(guarded.address, token=FULL).table("T")
    saved = pickle.dumps(table)
    assert FULL.encode() not in saved
    assert row(pickle.loads(saved)) == row(copy.deepcopy(table)) == [3, 4]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        assert workers.submit(row, table).result() == [3, 4]
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1].tolist())"
    for token, shown in (("", b"needs a token"), (READ, b"[3.0, 4.0]")):
        done = subprocess.run(
            [sys.executable, "-c", code],
            input=saved,
            capture_output=True,
            timeout=60,
            env=os.environ | {"HOTROWS_TOKEN": token},
        )
        assert shown in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HOTROWS_TOKEN": ""}, "HOTROWS_TOKEN is empty"),
        ({"HOTROWS_READ_TOKEN_FILE": ""}, "HOTROWS_READ_TOKEN_FILE is empty"),
        ({"HOTROWS_TOKEN_FILE": os.devnull}, "HOTROWS_TOKEN_FILE names is empty"),
        ({"HOTROWS_TOKEN_FILE": "/no/such"}, "cannot read '/no/such'.*No such file"),
        ({"HOTROWS_TOKEN_FILE": FULL}, "cannot read the file"),
        ({"HOTROWS_TOKEN": FULL, "HOTROWS_TOKEN_FILE": "x"}, "both set"),
        ({"HOTROWS_TOKEN": f"{FULL} é"}, "printable ASCII"),
        ({"HOTROWS_TOKEN": FULL, "HOTROWS_READ_TOKEN": FULL}, "the same as"),
    ],
    ids=range(8),
)
def test_bad_tokens_are_refused_and_not_shown(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hotrows.InvalidRequest, match=message) as caught:
        Access.from_environment(read_only=False)
    assert FULL not in str(caught.value)


def test_beyond_loopback_it_needs_a_token_or_insecure(caplog):
    done = subprocess.run(
        [*HOTROWS, "serve", "--listen", "0.0.0.0:0"], capture_output=True, text=True, timeout=60
    )
    assert (
        done.returncode == 1 and "set HOTROWS_TOKEN" in done.stderr and "--insecure" in done.stderr
    )

    # Only the check runs, so that no test listens where others could connect.
    def check(host, token, insecure):
        caplog.clear()
        ListenerConfig(Address(host, 0), None, Access(None, token, False), 0).check(insecure)
        return caplog.text

    for host in ("::", "0", "192.0.2.1"):
        with pytest.raises(hotrows.InvalidRequest, match="not loopback"):
            check(host, None, False)
    assert "there is no token" in check("0.0.0.0", None, True)
    assert "in the clear" in check("0.0.0.0", READ, False)
    assert check("localhost", None, False) == check("127.0.0.2", None, False) == ""
