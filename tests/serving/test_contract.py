"""These tests call the service through generated stubs, as a client in another language would."""

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from hotrows._common.planning.plan import LOOKUP, Plan
from hotrows._wire.replies import decode_results
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import T, make, rows_of


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return HotrowsStub(channel)


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        call(request, timeout=30)
    error = caught.value
    return error.code().name, dict(error.trailing_metadata()).get("hotrows-error"), error.details()


def lookup(**ids):
    return pb.ReadRequest(ops=[{"lookup": {"table": "T", "ids": ids}}])


def floats(tensor):
    assert tensor.dtype == pb.DTYPE_FLOAT32
    return np.frombuffer(tensor.data, "<f4").reshape(tuple(tensor.shape)).tolist()


def test_everything_works_from_plain_json(stub):
    def call(method, message, text):
        return method(json_format.Parse(text, message()), timeout=30)

    call(
        stub.CreateTable,
        pb.CreateTableRequest,
        '{"name": "T", "settings": {"dim": 2, "num_rows": 4}}',
    )
    put = '{"put": {"table": "T", "ids": {"ints": [0, 1]}, "rows": {"floats": [1, 2, 3, 4]}}}'
    call(stub.Write, pb.WriteRequest, f'{{"ops": [{put}]}}')
    update = '{"table": "T", "ids": {"ints": [1]}, "gradients": {"floats": [100, 100]}}'
    written = call(stub.Write, pb.WriteRequest, f'{{"ops": [{{"update": {update}}}]}}')
    reply = call(
        stub.Read,
        pb.ReadRequest,
        """{"ops": [
          {"lookup": {"table": "T", "ids": {"ints": [1, -1]}, "missing": "MISSING_SKIP"}},
          {"pool": {"table": "T", "ids": {"ints": [0, 1]}, "bags": {"lengths": {"ints": [2, 0]}}}}
        ]}""",
    )
    assert reply.version == written.version
    assert [floats(result.rows) for result in reply.results] == [[[2, 3], [0, 0]], [[3, 5], [0, 0]]]
    assert [result.found for result in reply.results] == [b"\1\0", b""]
    (chunk,) = stub.Scan(pb.ScanRequest(table="T"))
    assert (chunk.version, floats(chunk.rows)) == (reply.version, [[1, 2], [2, 3], [0, 0], [0, 0]])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_ids_of_each_width(remote, stub, dtype):
    make(remote)
    ids = np.array([3, 0], dtype).tobytes()
    reply = stub.Read(lookup(dtype=f"DTYPE_{dtype.upper()}", shape=[1, 2], data=ids))
    assert floats(reply.results[0].rows) == [[[7, 8], [1, 2]]]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (
            {"dtype": "DTYPE_INT64", "shape": [2], "data": bytes(8)},
            "need 16 bytes, but the length of their data is 8",
        ),
        ({"dtype": "DTYPE_INT64", "data": bytes(9)}, "length of their data is 9"),
        ({"shape": [3], "ints": [0, 1]}, "need 24 bytes"),
        ({"dtype": "DTYPE_INT64", "shape": [2**32, 2**32]}, "length of their data is 0"),
        ({"dtype": "DTYPE_INT64", "shape": [2**61 + 1], "data": bytes(8)}, "length of their data"),
        ({"dtype": "DTYPE_INT64", "shape": [2**62, 2**62, 0]}, "too large"),
        ({"dtype": "DTYPE_INT64", "shape": [-1, -1], "data": bytes(8)}, "negative shape"),
        ({"shape": [1] * 33, "ints": [0]}, "32 axes"),
        ({"data": bytes(8)}, "no dtype"),
        ({"dtype": 99, "data": bytes(8)}, "unknown dtype 99"),
        ({"floats": [1]}, "ids must be integers"),
        ({"dtype": "DTYPE_INT64", "data": bytes(8), "ints": [0]}, "only one of"),
        ({"ints": [4] * 50_000}, "id 4 at position 0"),
    ],
    ids=range(13),
)
def test_invalid_tensors_are_rejected(remote, stub, ids, message):
    table = make(remote)
    put = pb.WriteRequest(
        ops=[{"put": {"table": "T", "ids": ids, "rows": {"floats": [0] * 100_000}}}]
    )
    status, name, details = refusal(stub.Read, lookup(**ids))
    assert (status, name) == ("INVALID_ARGUMENT", "InvalidRequest")
    assert message in details
    assert refusal(stub.Write, put)[:2] == (status, name)
    assert rows_of(table) == T


def test_each_error_has_its_status_and_name(remote, stub):
    make(remote)

    def create(name, **settings):
        request = pb.CreateTableRequest(name=name, settings={"dim": 2, "num_rows": 4} | settings)
        return refusal(stub.CreateTable, request)[:2]

    invalid = ("INVALID_ARGUMENT", "InvalidRequest")
    assert create("T") == ("ALREADY_EXISTS", "Conflict")
    assert create("U", num_rows=2**60) == ("RESOURCE_EXHAUSTED", "OutOfMemory")
    assert create("U" * 20_000) == invalid
    assert (
        create("U", dim=-1) == create("U", dtype="DTYPE_INT32") == create("U", dtype=77) == invalid
    )
    assert create("U", optimizer={"sgd": {"lr": float("nan")}}) == invalid
    assert refusal(stub.GetTable, pb.GetTableRequest(name="U"))[:2] == ("NOT_FOUND", "NotFound")
    assert refusal(stub.Read, pb.ReadRequest(ops=[{}]))[:2] == invalid
    assert refusal(stub.Read, pb.ReadRequest(ops=[{"lookup": {"table": "T"}}]))[:2] == invalid
    backward = {
        "table": "T",
        "ids": {"shape": [1, 1], "ints": [0]},
        "gradients": {"floats": [1, 1]},
    }
    for extra in ({"bags": {"mode": "MODE_MAX"}}, {"lr": float("inf")}):
        assert (
            refusal(stub.Write, pb.WriteRequest(ops=[{"update": backward | extra}]))[:2] == invalid
        )


@pytest.mark.parametrize(
    "method", ["Read", "Write", "CreateTable", "DropTable", "GetTable", "Scan"]
)
def test_a_malformed_message_is_rejected(remote, channel, method):
    table = make(remote)
    for junk in (b"\xff" * 40, b"\x0a\x7f", b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\x7f", b"\x00"):
        status, name, details = refusal(channel.unary_unary(f"/hotrows.v1.Hotrows/{method}"), junk)
        assert (status, name) == ("INVALID_ARGUMENT", "InvalidRequest")
        assert "malformed message" in details
    assert rows_of(table) == T


def test_a_stream_answers_each_request_and_outlives_bad_ones(remote, channel):
    make(remote)
    put = {"table": "T", "ids": {"ints": [0]}, "rows": {"floats": [9, 9]}}
    requests = [
        pb.StreamRequest(id=1, read=lookup(ints=[4])).SerializeToString(),
        b"\xff\xff",
        pb.StreamRequest(id=3).SerializeToString(),
        pb.StreamRequest(id=4, timeout=float("nan"), read={}).SerializeToString(),
        pb.StreamRequest(id=5, timeout=1e-9, write={"ops": [{"put": put}]}).SerializeToString(),
        pb.StreamRequest(id=2**64 - 1, timeout=1e300, read=lookup(ints=[0])).SerializeToString(),
    ]
    call = channel.stream_stream("/hotrows.v1.Hotrows/Stream")(iter(requests), timeout=30)
    replies = {reply.id: reply for reply in map(pb.StreamReply.FromString, call)}
    assert dict(call.initial_metadata())["hotrows-max-message-bytes"] == str(256 << 20)
    assert floats(replies.pop(2**64 - 1).read.results[0].rows) == [[1, 2]]
    assert {tag: (reply.error.name, reply.error.code) for tag, reply in replies.items()} == {
        **dict.fromkeys([0, 1, 3, 4], ("InvalidRequest", 3)),
        5: ("Timeout", 4),
    }


def test_damaged_requests_never_break_the_server(remote, channel):
    table = make(remote)
    bags = {"offsets": {"ints": [0, 1, 3]}, "weights": {"floats": [1, 2, 3]}, "padding_id": 1}
    ids = {"dtype": "DTYPE_INT32", "shape": [3], "data": np.int32([0, 1, 3]).tobytes()}
    pool = {"table": "T", "ids": ids, "bags": bags}
    update = pool | {"gradients": {"shape": [2, 2], "floats": [1, 2, 3, 4]}, "lr": 0.5}
    seeds = [
        pb.StreamRequest(read={"ops": [{"pool": pool}, *lookup(**ids).ops]}).SerializeToString(),
        pb.StreamRequest(write={"ops": [{"update": update}]}).SerializeToString(),
    ]
    rng = np.random.default_rng(0)

    def damaged(index):
        message = np.frombuffer(seeds[index % 2], np.uint8).copy()
        count = rng.integers(1, 4)
        message[rng.integers(len(message), size=count)] = rng.choice(
            [*range(9), *range(256)], count
        )
        return message.tobytes()

    call = channel.stream_stream("/hotrows.v1.Hotrows/Stream")(
        map(damaged, range(5000)), timeout=120
    )
    names = [pb.StreamReply.FromString(reply).error.name for reply in call]
    assert len(names) == 5000
    assert set(names) == {"", "InvalidRequest", "NotFound"}
    assert np.isfinite(rows_of(table)).all()


def test_the_sdk_reads_replies_that_protobuf_wrote():
    rows = {
        "dtype": "DTYPE_FLOAT32",
        "shape": [300, 1],
        "data": np.arange(300, dtype="f4").tobytes(),
    }
    reply = pb.StreamReply(id=300, read={"version": 2**40, "results": [{"rows": rows}]})
    # The message starts with an unknown field.
    message = b"\xf9\x07" + bytes(8) + reply.SerializeToString()
    (result,) = decode_results(message, [Plan(LOOKUP, "T", np.arange(300))])
    assert (result.version, result.rows.ravel().tolist()) == (2**40, list(range(300)))


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "hotrows.v1.Hotrows"):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
        assert reply.status == reply.SERVING
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert {"hotrows.v1.Hotrows", "grpc.health.v1.Health"} <= set(reflection.get_services())
    file = reflection.FindFileContainingSymbol("hotrows.v1.Hotrows")
    assert {"Read", "Write", "Stream"} <= {method.name for method in file.service[0].method}
