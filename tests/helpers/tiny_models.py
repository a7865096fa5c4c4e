"""This module builds tiny models that differ by one number."""

import numpy as np

from hotrows_server.dense import nn


def times(factor):
    return nn.Sequential(nn.Linear([[float(factor)]]))


def factors(db):
    one = {"input": np.ones((1, 1), np.float32)}
    outputs = {name: db.model(name).run(one)["output"] for name in db.models()}
    return {name: output.item() for name, output in outputs.items()}
