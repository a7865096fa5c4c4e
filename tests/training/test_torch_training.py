"""These tests check that whole training runs give the same results as in plain torch."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import hotrows
from examples import dlrm
from hotrows.torch import Embedding, Optimizer, fetch
from support import ROOT, data_file
from torch_support import PlainTorchDlrm, torch_device, train_dlrm, version


def test_movielens_by_raw_ids_matches_the_reference(remote, device):
    data = np.loadtxt(data_file("movielens/ratings.csv"), delimiter=",", skiprows=1)
    reference = np.load(data_file("movielens/reference.npz"))
    on = torch_device(device)
    ids = {"user": data[:, 0].astype(np.int64), "item": data[:, 1].astype(np.int64)}
    rng = np.random.default_rng(0)
    learn, test = np.split(rng.permutation(len(data)), [len(data) * 4 // 5])
    model = nn.ModuleDict()
    for name, raw in ids.items():
        table = remote.create_table(name, dim=32, optimizer=hotrows.Adagrad(lr=0.05))
        table.put(np.unique(raw), rng.normal(0, 0.1, reference[name].shape))
        model[name] = Embedding(table)
    stars = torch.tensor(data[:, 2], dtype=torch.float32, device=on)
    mean = float(np.float32(data[learn, 2].mean()))

    def predict(batch):
        u, v = fetch((model[name], torch.tensor(raw[batch]).to(on)) for name, raw in ids.items())
        return mean + (u * v).sum(1) - stars[batch], u.square().sum() + v.square().sum()

    optimizer = Optimizer(model)
    for _ in range(10):
        for batch in np.split(rng.permutation(learn), range(1024, len(learn), 1024)):
            error, size = predict(batch)
            optimizer.zero_grad()
            (error.square().sum() + 0.1 * size).backward()
            optimizer.step()

    distance = max(
        np.abs(model[name].table[np.unique(raw)] - reference[name]).max()
        for name, raw in ids.items()
    )
    rmse = predict(test)[0].double().square().mean().sqrt().item()
    print(f"MovieLens in torch on {device}: RMSE {rmse:.6f}, furthest weight {distance:.1e} away")
    assert distance < 1e-3
    assert rmse == pytest.approx(0.882251, abs=1e-5)
    assert [len(layer.table) for layer in model.values()] == [610, 9724]


@pytest.mark.parametrize("optimizer", dlrm.OPTIMIZERS)
def test_dlrm_matches_plain_torch(remote, device, optimizer):
    tables = dlrm.create_tables(remote, optimizer)
    plain, before = PlainTorchDlrm(tables, optimizer), version(tables["users"])
    losses, dense = train_dlrm(tables, optimizer, torch_device(device), seed=0)
    assert version(tables["users"]) == before + 200
    plain.assert_matches(tables, [losses], dense)


def test_the_dlrm_example_learns(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "examples.dlrm", "--steps", "60"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    losses = re.findall(r"loss (\S+)", done.stdout)
    assert len(losses) == 3 and float(losses[-1]) < 0.9 * float(losses[0])


def test_the_manuals_code_prints_what_it_says(server, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/torch.md").read_text(), re.DOTALL)
    code = "\n".join(blocks)
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised and "localhost:50051" in code
    names = {}
    exec(code.replace("localhost:50051", server.address), names)
    names["db"].close()
    assert capsys.readouterr().out.splitlines() == promised
