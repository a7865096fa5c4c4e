"""This module has the helpers that the tests of shards share."""

import os
import subprocess

import numpy as np

import hotrows
from examples.local_server import HOTROWS
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.remote import Remote
from hotrows.v1 import hotrows_pb2 as pb


def command(*arguments, **environment):
    done = subprocess.run(
        [*HOTROWS, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def alone(address):
    """Return a client that takes a shard for a whole server, as one in another language could."""
    return hotrows.Client(Remote(Endpoint(address, None, None, False), blocking=True), 30)


def state_of(address):
    with alone(address) as db:
        try:
            db._body._transport.call("GetShard", pb.GetShardRequest(), 1e18).send(None)
        except StopIteration as finished:
            return finished.value


def keys_for(kind, count):
    """Return options for a table, and that many of its keys."""
    numbers = np.random.default_rng(1).integers(-(2**63), 2**63, count)
    if kind == "dense":
        return {"num_rows": count}, np.arange(count)
    if kind == "string":
        return {"key_type": kind}, np.array([f"é\0{n:x}😀"[: 6 + n % 20] for n in numbers], object)
    return {"key_type": kind}, numbers.view(kind)


def everything(db, folder):
    """Return each table's settings, rows, state and steps, as bytes."""
    files = {}
    for name in db.tables():
        db.table(name).export(path := folder / "exported.safetensors", state=True)
        files[name] = path.read_bytes()
    return files
