"""These tests check the server on limited hosts: cgroups, WSL2, and incomplete drivers."""

import platform
import subprocess
import types
from pathlib import Path

import pynvml
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows_server import _native
from hotrows_server._cli import diagnosis
from hotrows_server._metrics.gpu import GpuCollector
from support import T, make, need_gpu, need_tool

MIB = 1 << 20
CGROUP_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/pod/app\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/memory/pod/memory.limit_in_bytes": 1000 * MIB,
    "sys/fs/cgroup/memory/pod/memory.usage_in_bytes": 950 * MIB,
    "sys/fs/cgroup/memory/pod/memory.stat": f"active_file 0\ntotal_rss {100 * MIB}\n"
    f"total_inactive_file {50 * MIB}\ntotal_active_file {800 * MIB}\n",
}
CGROUP_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": 1000 * MIB,
    "sys/fs/cgroup/pod/memory.current": 950 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {60 * MIB}\nshmem {40 * MIB}\nfile {880 * MIB}\n"
    f"inactive_file {40 * MIB}\nactive_file {800 * MIB}\nslab_reclaimable {10 * MIB}\n",
}


@pytest.mark.parametrize("files", [CGROUP_1, CGROUP_2], ids=["v1", "v2"])
@pytest.mark.parametrize(("available", "free"), [(8000, 900), (300, 300)])
def test_a_cgroups_page_cache_counts_as_free(tmp_path, files, available, free):
    meminfo = f"MemTotal: {16_000 * 1024} kB\nMemAvailable: {available * 1024} kB\n"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert _native.host_free_bytes(str(tmp_path)) == free * MIB


@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION, None]
)
def test_one_gauge_that_nvml_lacks_leaves_the_others(monkeypatch, code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    reading = types.SimpleNamespace(gpu=25, used=5)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUtilizationRates": lambda _: reading,
        "nvmlDeviceGetMemoryInfo": lambda _: reading,
        "nvmlDeviceGetPowerUsage": lambda _: 90_000,
        "nvmlDeviceGetTemperature": fail,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    if code is None:
        monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    monkeypatch.setattr(GpuCollector, "_run", lambda _: None)
    assert {each.name: each.samples[0].value for each in GpuCollector("GPU-0").collect()} == {
        "hotrows_gpu_telemetry_up": 1,
        "hotrows_gpu_utilization_ratio": 0.25,
        "hotrows_gpu_power_watts": 90,
        "hotrows_gpu_memory_used_bytes": 5,
    }


@pytest.mark.parametrize(("driver", "advice"), [(True, "pinned"), (False, "driver on Windows")])
def test_doctor_names_the_limits_of_wsl2(monkeypatch, driver, advice):
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-51-generic")
    assert not list(diagnosis._wsl(driver))
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    (finding,) = diagnosis._wsl(driver)
    assert advice in finding.advice
    assert "WSL2" in {finding.check for finding in diagnosis.diagnose()}


@pytest.fixture(scope="module")
def refusing_driver(tmp_path_factory):
    need_gpu()
    library = tmp_path_factory.mktemp("driver") / "refusing_driver.so"
    source = Path(__file__).with_name("refusing_driver.c")
    subprocess.run([need_tool("cc"), "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.mark.parametrize("code", [2, 600], ids=["out-of-memory", "not-ready"])
def test_memory_that_the_driver_refuses_is_out_of_memory_with_the_cause(
    refusing_driver, tmp_path, code
):
    flag = tmp_path / "refuse"
    variables = {"LD_PRELOAD": str(refusing_driver), "REFUSE_FILE": str(flag)}
    with (
        LocalServer("--device", "cuda", REFUSE_CODE=str(code), **variables) as server,
        hotrows.connect(server.address) as db,
    ):
        table, keyed = make(db), db.create_table("keyed", dim=4096, optimizer=hotrows.Adagrad())
        flag.touch()
        # The first table is one block, and the second is mapped in chunks.
        for rows in (2000, 200_000):
            with pytest.raises(hotrows.OutOfMemory, match=r"driver refused it \(under WSL2"):
                db.create_table("device", dim=256, num_rows=rows)
            with pytest.raises(hotrows.OutOfMemory, match=r"refused to pin it \(WSL2"):
                db.create_table("host", dim=256, num_rows=rows, placement="host")
        with pytest.raises(hotrows.OutOfMemory, match=r"this request needs .* refused to pin it"):
            keyed.lookup(range(5000))
        flag.unlink()
        keyed.update(range(2000), [[1] * 4096] * 2000)
        flag.touch()
        with pytest.raises(hotrows.OutOfMemory, match=r"driver refused it \(under WSL2"):
            keyed.update(range(2000, 4000), [[1] * 4096] * 2000)
        assert table[[1]].tolist() == [T[1]] and len(keyed) == 2000
        flag.unlink()
        assert len(db.create_table("device", dim=256, num_rows=200_000)) == 200_000
