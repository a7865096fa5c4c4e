"""These tests run `hotrows status`, `get`, `doctor` and `serve`."""

import json
import os
import subprocess

import pytest

import hotrows
from examples.local_server import HOTROWS, LocalServer
from hotrows_server._cli import diagnosis
from support import make, metric, why_no_gpu


def run(*arguments, **environment):
    command = [*HOTROWS, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert "Traceback" not in done.stderr
    return done


def test_status_aligns_every_table_and_fetches_them_once(server, remote):
    for number in range(100):
        remote.create_table(f"t{number}", dim=1 + number)
    requests = "hotrows_request_duration_seconds_count"
    before = metric(server, requests, op="get_status")
    lines = run("status", "--server", server.address).stdout.splitlines()[-101:]
    assert metric(server, requests, op="get_status") == before + 1
    assert [line.split()[0] for line in lines] == ["table", *remote.tables()]
    assert len(set(map(len, lines))) == 1


def test_status_prints_tables_as_text_and_json(server, remote, device):
    assert "No tables yet" in run("status", "--server", server.address).stdout
    make(remote, name="n" * 128, optimizer=hotrows.Adagrad(0.5))
    text = run("status", HOTROWS_SERVER=server.address).stdout
    assert text.splitlines()[-1].split() == [
        "n" * 128,
        "dense",
        "float32",
        "Adagrad(lr=0.5)",
        "4",
        "2",
        "0",
        "32",
        "bytes",
    ]
    status = json.loads(run("status", "--json", "--server", server.address).stdout)
    assert status["device"].startswith(device)
    assert "calls from here go by " in text
    assert status["transport"] in ("lane", "grpc: a lane is being opened")
    assert status["tables"][0]["optimizer"]["kind"] == "Adagrad"


def test_get_prints_rows_and_names_bad_keys(server, remote):
    make(remote, [[0.1, 2], [3, 4]])

    def get(*arguments):
        return run("get", *arguments, "--server", server.address)

    assert get("T", "1", "0").stdout == "1\t3.0 4.0\n0\t0.1 2.0\n"
    assert json.loads(get("T", "0", "--json").stdout)["rows"] == [[0.1, 2]]
    for arguments, message in ((("T", "-1"), "id -1 at position 0"), (("U", "0"), "no table 'U'")):
        failed = get(*arguments)
        assert (failed.returncode, failed.stdout) == (1, "")
        assert message in failed.stderr


def test_get_and_status_handle_keyed_and_host_tables(server, remote):
    words = remote.create_table("w", dim=1, key_type="string", placement="host", cache_bytes=1024)
    words.put(["ice cap", "7", "a\tb\x1b"], [[1], [2], [3]])
    remote.create_table("n", dim=1, key_type="uint64").put([2**64 - 1], [[4]])

    def get(*arguments):
        return run("get", "--server", server.address, *arguments)

    printed = get("w", "ice cap", "7", "a\tb\x1b").stdout
    assert printed.splitlines() == ["ice cap\t1.0", "7\t2.0", '"a\\tb\\u001b"\t3.0']
    assert get("n", str(2**64 - 1)).stdout == f"{2**64 - 1}\t4.0\n"
    assert "key 'sea' at position 0 is absent" in get("w", "sea").stderr
    assert "keys are integers, not 'sea'" in get("n", "sea").stderr
    line = run("status", "--server", server.address).stdout.splitlines()[-1]
    assert line.split()[:2] == ["w", "string"] and line.endswith(" on the host")


def test_status_fails_when_no_server_answers():
    with LocalServer("--device", "cpu") as server:
        pass
    failed = run("status", "--server", server.address, "--timeout", "0.5")
    assert failed.returncode == 1
    assert f"{server.address} is unavailable" in failed.stderr


def test_doctor_reports_every_check_with_advice():
    findings = {finding["check"]: finding for finding in json.loads(run("doctor", "--json").stdout)}
    findings.pop("WSL2", None)
    assert set(findings) == {"build", "driver", "gpu", "cpu", "TLS", "CuPy", "cuBLASLt", "cuDNN"}
    assert findings["cpu"]["status"] == "ok"
    assert (findings["gpu"]["status"] == "ok") == (why_no_gpu() is None)
    assert all(finding["advice"] for finding in findings.values() if finding["status"] != "ok")
    assert findings["cpu"]["found"][:20] in run("doctor").stdout


@pytest.mark.parametrize(("library", "status"), [("OpenSSL 3.0.1", "ok"), ("", "note")])
def test_doctor_says_whether_lanes_can_use_tls(monkeypatch, library, status):
    monkeypatch.setattr(diagnosis._native, "tls_library", lambda: library)
    (finding,) = (each for each in diagnosis.diagnose() if each.check == "TLS")
    assert finding.status == status and (library or "use gRPC") in finding.found
    assert ("libssl-dev" in finding.advice) == (not library)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"HOTROWS_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "cannot use cuda: "),
        ({"HOTROWS_DEVICE": "cuda:99"}, "cannot use cuda:99: "),
        ({"HOTROWS_DEVICE": "tpu"}, "device must be"),
        ({"HOTROWS_LISTEN": "50051"}, "--listen must be HOST:PORT"),
    ],
)
def test_serve_rejects_a_bad_device_or_address(environment, message):
    failed = run(
        "serve",
        "--in-memory",
        **{"HOTROWS_LISTEN": "127.0.0.1:0", "HOTROWS_METRICS": "off"} | environment,
    )
    assert failed.returncode == 1
    assert message in failed.stderr


def test_auto_says_what_it_chose_and_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with LocalServer() as server:
        assert server.wait_for(r"using cpu \(.*\), because .*(driver|GPU|CUDA)")
