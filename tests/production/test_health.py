"""These tests check how the server reports a failed device, and the format of its log."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import HoldableServer, make, metric, need_gpu, scrape, until

SERVING, NOT_SERVING = 1, 2


def healthz(server):
    try:
        url = server.metrics_url.replace("/metrics", "/healthz")
        with urllib.request.urlopen(url, timeout=30) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize(
    ("device", "order", "cause"),
    [
        ("cuda", "fault", "illegal memory access"),
        ("cuda", "foreign-fault", "illegal memory access"),
        ("cpu", "fail", "illegal memory access"),
        ("cpu", "hang", "did not finish"),
    ],
)
def test_a_fatal_error_ends_the_process_with_its_cause(device, order, cause):
    if device == "cuda":
        need_gpu()
    with (
        HoldableServer("--device", device) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        table = make(hotrows.connect(server.address))
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=120
        )
        assert (next(watch).status, healthz(server)) == (SERVING, 200)
        server.order(order)
        assert (next(watch).status, healthz(server)) == (NOT_SERVING, 503)
        assert metric(server, "hotrows_healthy") == 0
        if device == "cuda":
            with pytest.raises(hotrows.Unavailable, match=cause):
                table.lookup([0], timeout=0.3)
        assert server.process.wait(60) == 1
        assert server.wait_for(rf"CRITICAL {device}\S* has failed \(.*{cause}")
        assert "Traceback" not in server.log()


def test_a_gpu_that_the_build_has_no_code_for_is_named_in_the_error():
    need_gpu()
    # The first variable makes the driver ignore machine code, and the second makes it ignore PTX.
    no_code = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"}
    with pytest.raises(RuntimeError, match=r"error: cannot use cuda: .*, which is sm_\d+ "):
        LocalServer("--device", "cuda", **no_code).stop()


def test_the_server_keeps_serving_when_nvml_loses_the_gpu(device):
    with HoldableServer("--device", device, FAKE_NVML="1" * (device == "cpu")) as server:
        table = make(hotrows.connect(server.address))
        assert metric(server, "hotrows_gpu_telemetry_up") == 1
        assert 10 < metric(server, "hotrows_gpu_temperature_celsius") < 110
        assert 0 <= metric(server, "hotrows_gpu_utilization_ratio") <= 1
        assert metric(server, "hotrows_gpu_memory_used_bytes") > 2**20

        server.order("lose")
        server.wait_for(r"ERROR .*NVML: Unknown Error.*lost access to the GPU")
        assert metric(server, "hotrows_gpu_telemetry_up") == 0
        assert "hotrows_gpu_temperature_celsius" not in {sample.name for sample in scrape(server)}
        assert (table[1].tolist(), healthz(server), metric(server, "hotrows_healthy")) == (
            [3, 4],
            200,
            1,
        )

        server.order("regain")
        until(lambda: metric(server, "hotrows_gpu_telemetry_up") == 1)
        assert server.log().count("Unknown Error") == 1


def test_an_unknown_service_has_no_health(server):
    request = health_pb2.HealthCheckRequest(service="other")
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        with pytest.raises(grpc.RpcError) as caught:
            health.Check(request, timeout=30)
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND
        reply = next(health.Watch(request, timeout=30))
        assert reply.status == reply.SERVICE_UNKNOWN


def test_a_caller_that_has_just_gone_is_no_error_in_the_log():
    with HoldableServer("--device", "cpu") as server:
        for order in ("unsent", "bug"):
            server.order(order)
            with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError):
                HotrowsStub(channel).GetTable(pb.GetTableRequest(name="absent"), timeout=1)
        server.wait_for("RuntimeError: the status was not sent", 30)
        assert "ExecuteBatchError" not in server.log()


def test_json_logs():
    with LocalServer("--device", "cpu", "--log-format", "json", HOTROWS_TOKEN="short") as server:
        with pytest.raises(hotrows.Denied):
            hotrows.connect(server.address).tables()
        server.stop()
        lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(list(line) == ["time", "level", "logger", "message"] for line in lines)
    assert [line["message"].split()[0] for line in lines if line["level"] == "WARNING"] == [
        "HOTROWS_TOKEN",
        "denied",
    ]
    assert lines[-1]["message"] == "stopped"


def test_a_refusal_to_start_is_json_too():
    settings = {"HOTROWS_LOG_FORMAT": "json", "HOTROWS_LISTEN": 'a"\nb'}
    done = subprocess.run(
        [*HOTROWS, "serve"], env=os.environ | settings, capture_output=True, timeout=60
    )
    line = json.loads(done.stderr)
    assert (done.returncode, line["level"]) == (1, "CRITICAL")
    assert "--listen must be HOST:PORT" in line["message"]
