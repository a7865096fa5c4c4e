"""This module has the reference recipe for matrix factorisation on MovieLens ml-latest-small."""

import numpy as np
import pytest

from examples import ratings
from hotrows import Adagrad, Lookup, Update
from support import data_file, make


def train(db, between=lambda step, db: db):
    """Train the model. `between` runs before each step, and returns the client to continue with."""
    data = ratings.read(data_file("movielens/ratings.csv"))
    rng, step = np.random.default_rng(0), 0
    learn, test = np.split(rng.permutation(len(data.stars)), [len(data.stars) * 4 // 5])
    for name, count in (("user", len(data.user_ids)), ("item", len(data.titles))):
        make(db, rng.normal(0, 0.1, (count, 32)), name, optimizer=Adagrad(lr=0.05))
    mean = np.float32(data.stars[learn].mean(dtype="f8"))
    for _ in range(10):
        for batch in np.split(rng.permutation(learn), range(1024, len(learn), 1024)):
            db, step = between(step, db), step + 1
            users, items = data.users[batch], data.items[batch]
            u, v = (r.rows for r in db.read([Lookup("user", users), Lookup("item", items)]))
            error = (mean + (u * v).sum(1) - data.stars[batch])[:, None]
            du, dv = 2 * (error * v + 0.1 * u), 2 * (error * u + 0.1 * v)
            db.write([Update("user", users, du), Update("item", items, dv)])
    user, item = (db.table(name).to_numpy()[1] for name in ("user", "item"))
    for name in ("user", "item"):
        db.drop_table(name)
    error = mean + (user[data.users[test]] * item[data.items[test]]).sum(1) - data.stars[test]
    return user, item, np.sqrt(np.square(error, dtype="f8").mean())


def check_against_reference(where, user, item, rmse):
    reference = np.load(data_file("movielens/reference.npz"))
    distance = max(np.abs(user - reference["user"]).max(), np.abs(item - reference["item"]).max())
    print(f"MovieLens on {where}: RMSE {rmse:.6f}, furthest weight {distance:.1e} away")
    assert distance < 1e-3
    assert rmse == pytest.approx(0.882251, abs=1e-6)
