"""The release's SDK works with this server, and the pickles that it wrote load with this SDK."""

import asyncio
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import hotrows
from hotrows._files.onnx_file import read_model
from support import ROOT, rows_of
from tiny_models import times

RELEASE = "4d12c72"
TABLE_RESULTS = {
    "lookup": [[2, 3], [7, 8]],
    "pool": [[6, 8]],
    "search": [[3, 2]],
    "scan": [["dog"], [[0, 1]]],
    "error": "KeyNotFound",
    "tables": ["items", "words"],
}


def run_with_the_release(folder, *arguments):
    archive = subprocess.run(["git", "archive", RELEASE, "client"], capture_output=True, cwd=ROOT)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release, commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    # Without -S, an editable install would supply today's SDK, whatever the path says.
    done = subprocess.run(
        [sys.executable, "-S", Path(__file__).with_name("release_program.py"), folder, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "client"), *sys.path])},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_released_sdk_works_and_its_pickles_load(server, shards, remote, tmp_path):
    (tmp_path / "doubler.onnx").write_bytes(read_model(times(2)))
    assert run_with_the_release(tmp_path, server.address, *shards.address) == {
        "server": TABLE_RESULTS,
        "shards": TABLE_RESULTS,
        "asyncio": [[2, 3]],
        "model": [[2]],
    }

    handles = pickle.loads((tmp_path / "handles.pickle").read_bytes())
    assert handles["table"].lookup([1]).rows.tolist() == [[2, 3]]
    assert handles["sharded table"].lookup([1]).rows.tolist() == [[2, 3]]
    assert asyncio.run(handles["asyncio table"].lookup([1])).rows.tolist() == [[2, 3]]
    assert server.address in repr(handles["client with TLS"])
    assert handles["model"].run({"input": np.ones((1, 1), np.float32)})["output"].item() == 2

    saved = torch.load(tmp_path / "model.pt", weights_only=False)
    layers = saved["layers"]
    rows, pooled = layers["embedding"](torch.tensor([1])), layers["bag"](torch.tensor([[0, 2]]))
    assert (rows.tolist(), pooled.tolist()) == ([[2, 3]], [[6, 8]])
    (rows.sum() + pooled.sum()).backward()
    saved["optimizer"].step()
    assert rows_of(remote.table("items")) == [[0, 1], [1, 2], [4, 5], [7, 8]]

    values = pickle.loads((tmp_path / "values.pickle").read_bytes())
    assert (values["optimizer"], values["init"]) == (hotrows.Adam(lr=0.5), hotrows.Normal(std=2))
    remote.write([values["write op"]])
    assert remote.read([values["read op"]])[0].rows.tolist() == [[0, 1]]
    assert (values["rows"].rows.tolist(), values["hits"].keys.tolist()) == ([[2, 3]], [[3, 2]])
    assert (values["table"].dim, values["table"].optimizer) == (2, hotrows.SGD(lr=1))
    assert values["model"].inputs["input"].dtype == "float32"
    assert (values["outputs"]["output"].item(), values["release"].name) == (2, "first")
