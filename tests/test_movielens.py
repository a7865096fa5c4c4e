"""The reference recipe for matrix factorisation on MovieLens ml-latest-small, over gRPC."""

import numpy as np
import pytest

from examples import ratings
from hotrows import Adagrad, Lookup, Update
from support import data_file, make, same_bits


def train(db, data):
    rng = np.random.default_rng(0)
    learn, test = np.split(rng.permutation(len(data.stars)), [len(data.stars) * 4 // 5])
    tables = [
        make(db, rng.normal(0, 0.1, (count, 32)), name, optimizer=Adagrad(lr=0.05))
        for name, count in (("user", len(data.user_ids)), ("item", len(data.titles)))
    ]
    mean = np.float32(data.stars[learn].mean(dtype="f8"))
    for _ in range(10):
        for batch in np.split(rng.permutation(learn), range(1024, len(learn), 1024)):
            users, items = data.users[batch], data.items[batch]
            u, v = (r.rows for r in db.read([Lookup("user", users), Lookup("item", items)]))
            error = (mean + (u * v).sum(1) - data.stars[batch])[:, None]
            du, dv = 2 * (error * v + 0.1 * u), 2 * (error * u + 0.1 * v)
            db.write([Update("user", users, du), Update("item", items, dv)])
    user, item = (table.to_numpy()[1] for table in tables)
    for table in tables:
        db.drop_table(table.name)
    error = mean + (user[data.users[test]] * item[data.items[test]]).sum(1) - data.stars[test]
    return user, item, np.sqrt(np.square(error, dtype="f8").mean())


def test_movielens_matches_the_reference_and_itself(remote, device):
    data = ratings.read(data_file("movielens/ratings.csv"))
    reference = np.load(data_file("movielens/reference.npz"))
    user, item, rmse = train(remote, data)
    distance = max(np.abs(user - reference["user"]).max(), np.abs(item - reference["item"]).max())
    print(f"MovieLens on {device}: RMSE {rmse:.6f}, furthest weight {distance:.1e} away")
    assert distance < 1e-3
    assert rmse == pytest.approx(0.882251, abs=1e-6)
    again = train(remote, data)
    assert same_bits(again[0], user) and same_bits(again[1], item)
