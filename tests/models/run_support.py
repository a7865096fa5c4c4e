"""This module holds the models and helpers that the tests of `load_model` and `model.run` share."""

import graph_support
import numpy as np
import pytest

from hotrows import InvalidRequest

RANDOM = np.random.default_rng(0)


def parsed(text):
    return graph_support.model(text, opset=18)


SCORER = parsed("""
    (float[batch, 2] dense, float[batch, ops, 2] sparse)
    => (float[batch] score, float[batch, 2] sum)
    <int64[1] one = {1}> {
        sum = ReduceSum <keepdims = 0> (sparse, one)
        product = Mul(dense, sum)
        score = ReduceSum <keepdims = 0> (product, one)
    }""")
DOUBLER = parsed("(float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")


def joiner(first, second):
    return parsed(f"""(float[{first}, 2] user, float[{second}, 2] item) => (float[?, 4] y)
        {{ y = Concat <axis = 1> (user, item) }}""")


def runner_of(db):
    return db._body._transport.store.runner


def error_message(db, source, **options):
    with pytest.raises(InvalidRequest) as caught:
        db.load_model("m", source, **options)
    assert db.models() == []
    return str(caught.value)
