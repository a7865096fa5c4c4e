"""These tests check that only the server's user can read a data directory."""

import os
import shutil
import stat

import pytest
from storage_support import HERE

import hotrows_server
from hotrows_server._cli.reshard.copying import reshard
from tiny_models import times


@pytest.fixture(params=[0o022, 0o277], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def wrong_modes(folder):
    paths = folder, *folder.rglob("*")
    return {p.name: oct(mode(p)) for p in paths if mode(p) != (0o700 if p.is_dir() else 0o600)}


def test_a_new_directory_is_private_under_any_umask(tmp_path, umask):
    with hotrows_server.open(tmp_path / "new" / "data", device="cpu") as db:
        db.load("t", [[1]])
        db.load_model("m", times(2))
        db.snapshot()
    assert not wrong_modes(tmp_path / "new")


def test_a_reshard_makes_only_private_files(data, tmp_path, umask):
    def look(_):
        seen.update(path.name for path in tmp_path.glob("*/reshard-scratch/*"))
        assert not [wrong for target in targets if (wrong := wrong_modes(target))]

    with hotrows_server.open(data, device="cpu") as db:
        db.load("t", [[1], [2]], keys=["a", "b"])
    targets, seen = [tmp_path / "new", tmp_path / "empty"], set()
    targets[1].mkdir()
    reshard([str(data)], list(map(str, targets)), None, look)
    look(None)
    assert seen


@pytest.mark.parametrize(
    ("before", "foreign", "after"),
    [(0o755, "lost+found", 0o700), (0o755, "notes", 0o755), (0o2775, "lost+found", 0o2775)],
    ids=["its own", "with other files", "with an fsGroup"],
)
def test_an_existing_directory_is_closed_unless_it_is_shared(data, before, foreign, after):
    shutil.copytree(HERE / "format-1", data)
    (data / foreign).mkdir()
    for path in data.iterdir():
        path.chmod(0o755)
    data.chmod(before)
    with hotrows_server.open(data, device="cpu"):
        assert (mode(data), mode(data / foreign)) == (after, 0o755)
        assert wrong_modes(data).keys() <= {data.name, foreign}
