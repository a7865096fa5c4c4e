"""These tests check which CUDA compiler `make install` and pip choose on simulated machines."""

import os
import sys

import pytest

from build_support import backend, cuda_compiler, install, machine

RTX_3060 = "NVIDIA GeForce RTX 3060, 8.6, 580.65.06"
OLD_DRIVER = "NVIDIA GeForce RTX 3060, 8.6, 550.163.01"


class Machine:
    """A `Machine` simulates a build host with fake programs such as nvidia-smi and nvcc.

    It records what would be installed and compiled, without doing either.
    """

    def __init__(self, folder, monkeypatch):
        self.bin, self.builds, self.fetched = folder / "bin", [], []
        self.fetched_compiles = True
        self.bin.mkdir()
        self.program("c++", "")
        monkeypatch.setenv("PATH", str(self.bin))
        for name in ("HOTROWS_CUDA", "CUDACXX", *install._VARIABLES):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(machine, "_DRIVER_FOLDERS", ())
        monkeypatch.setattr(install, "_STAMP", folder / "build.json")
        monkeypatch.setattr(install, "_BUILD", folder / "build")
        monkeypatch.setattr(install, "_install_packages", lambda _: None)
        monkeypatch.setattr(install, "_compile", self.builds.append)
        for function in ("install", "unpack"):
            monkeypatch.setattr(cuda_compiler, function, self._fetch)

    def program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)
        return str(self.bin / name)

    def driver(self, *lines):
        self.program("nvidia-smi", "".join(f"echo '{line}'\n" for line in lines))

    def nvcc(self, release, name="nvcc", compiles=True):
        version = f"[ $1 = --version ] && echo 'release {release}' && exit"
        compiling = "true" if compiles else "echo 'error: unsupported GNU version'; false"
        return self.program(name, f"{version}\n{compiling}")

    def _fetch(self, cuda, _folder):
        self.fetched.append(cuda)
        return self.nvcc(f"{cuda}.5", "fetched-nvcc", self.fetched_compiles)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        (None, "this machine has no NVIDIA driver"),
        ("No devices were found", "it says: No devices were found"),
        ("Failed to initialize NVML: Driver/library version mismatch", "version mismatch"),
        (
            "NVIDIA GeForce GTX 1080, 6.1, 580.65.06",
            "GTX 1080 is sm_61, and the kernels need sm_80",
        ),
        ("NVIDIA GeForce RTX 3060, 8.6, 515.105.01", "install version 580 or later"),
    ],
)
def test_with_no_usable_gpu_it_skips_cuda_and_says_why_each_time(host, capsys, listed, reason):
    host.nvcc("13.0")
    if listed:
        host.driver(listed)
    for _ in range(2):
        install.install_hotrows()
        assert reason in capsys.readouterr().out
    assert host.builds == [{"HOTROWS_CUDA": "OFF"}]


@pytest.mark.parametrize(
    ("listed", "nvcc", "fetched"),
    [
        (RTX_3060, None, [13]),
        (OLD_DRIVER, None, [12]),
        (RTX_3060, {"release": "12.4"}, []),
        (RTX_3060, {"release": "11.5"}, [13]),
        (OLD_DRIVER, {"release": "13.0"}, [12]),
        (RTX_3060, {"release": "12.0", "compiles": False}, [13]),
    ],
)
def test_a_gpu_gets_a_compiler_that_suits_its_driver(host, monkeypatch, listed, nvcc, fetched):
    host.driver(listed)
    if nvcc:
        host.nvcc(**nvcc)
    install.install_hotrows()
    compiler = str(host.bin / ("fetched-nvcc" if fetched else "nvcc"))
    wanted = {"HOTROWS_CUDA": "ON", "CUDACXX": compiler, "HOTROWS_CUDA_ARCHITECTURES": "86"}
    assert (host.fetched, host.builds) == (fetched, [wanted])

    # A build through pip fetches the same compiler.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    requirements = backend._with_requirement(list)()
    assert requirements == [cuda_compiler.REQUIREMENTS[cuda] for cuda in fetched]
    assert backend._with_compiler(lambda: os.environ.get("CUDACXX"))() == (
        compiler if fetched else None
    )


def test_it_builds_for_each_card_that_it_can_run_on(host):
    host.driver("Tesla T4, 7.5, 580.65.06", "NVIDIA GeForce RTX 5090, 12.0, 580.65.06", RTX_3060)
    install.install_hotrows()
    assert host.builds[0]["HOTROWS_CUDA_ARCHITECTURES"] == "86;120"


def test_a_driver_that_is_installed_later_brings_a_new_build(host):
    install.install_hotrows()
    host.driver(RTX_3060)
    install.install_hotrows()
    install.install_hotrows()
    assert [build["HOTROWS_CUDA"] for build in host.builds] == ["OFF", "ON"]


def test_a_change_of_hotrows_openssl_brings_a_new_build(host, monkeypatch):
    for setting, builds in (("OFF", 1), ("OFF", 1), ("ON", 2)):
        monkeypatch.setenv("HOTROWS_OPENSSL", setting)
        install.install_hotrows()
        assert len(host.builds) == builds


@pytest.mark.parametrize(("setting", "listed"), [("OFF", RTX_3060), ("ON", "")])
def test_the_variable_overrules_the_machine(host, monkeypatch, setting, listed):
    host.driver(listed)
    monkeypatch.setenv("HOTROWS_CUDA", setting.lower())
    install.install_hotrows()
    assert [build["HOTROWS_CUDA"] for build in host.builds] == [setting]
    assert backend._with_requirement(list)() == []


def test_where_no_compiler_works_it_stops_and_says_what_to_install(host):
    host.driver(OLD_DRIVER)
    host.fetched_compiles = False
    advice = r"(?s)unsupported GNU version.*apt install nvidia-cuda-toolkit.*580.*HOTROWS_CUDA=OFF"
    with pytest.raises(SystemExit, match=advice):
        install.install_hotrows()
    assert host.builds == []


def test_a_compiler_that_the_user_names_is_not_replaced(host, monkeypatch):
    host.driver(OLD_DRIVER)
    monkeypatch.setenv("CUDACXX", host.nvcc("13.0"))
    for build in (install.install_hotrows, backend._with_requirement(list)):
        with pytest.raises(SystemExit, match="is from CUDA 13, which driver 550 cannot run"):
            build()
    assert host.fetched == []


def test_a_misspelt_architecture_is_not_blamed_on_the_compiler(host, monkeypatch):
    host.driver(RTX_3060)
    monkeypatch.setenv("HOTROWS_CUDA_ARCHITECTURES", "8.6")
    with pytest.raises(SystemExit, match="must be like 86 or 86;90, not '8.6'"):
        install.install_hotrows()


def test_a_missing_compiler_is_named_before_anything_is_installed(host):
    (host.bin / "c++").unlink()
    with pytest.raises(SystemExit, match=r"sudo apt install g\+\+"):
        install.install_hotrows()


def test_a_build_that_failed_is_tried_again(host, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(install, "_compile", sys.exit)
        install.install_hotrows()
    install.install_hotrows()
    assert len(host.builds) == 1
