"""This example starts a server, trains a matrix-factorisation model, and recommends films."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.progress import track

import hotrows
from examples import ratings
from examples.local_server import LocalServer
from examples.ratings import Ratings
from hotrows import Lookup, Update

DIM, BATCH, EPOCHS, L2 = 32, 1024, 10, 0.1
Indices = NDArray[np.int64]


def train(db: hotrows.Client, data: Ratings, sample: Indices, mean: float) -> None:
    rng = np.random.default_rng(1)
    steps = -(-len(sample) // BATCH)
    batches = (b for _ in range(EPOCHS) for b in np.array_split(rng.permutation(sample), steps))
    for batch in track(batches, "Training", total=EPOCHS * steps):
        users, items = data.users[batch], data.items[batch]
        u, v = (result.rows for result in db.read([Lookup("users", users), Lookup("items", items)]))
        error = (mean + (u * v).sum(axis=1) - data.stars[batch])[:, None]
        db.write(
            [
                Update("users", users, 2 * (error * v + L2 * u)),
                Update("items", items, 2 * (error * u + L2 * v)),
            ]
        )


def report_error(db: hotrows.Client, data: Ratings, sample: Indices, mean: float) -> None:
    _, users = db.table("users").to_numpy()
    _, items = db.table("items").to_numpy()
    predicted = mean + (users[data.users[sample]] * items[data.items[sample]]).sum(axis=1)
    ours, plain = (np.sqrt(np.mean((p - data.stars[sample]) ** 2)) for p in (predicted, mean))
    print(f"\nError on {len(sample):,} held-out ratings (RMSE): {ours:.3f} stars")
    print(f"Always guessing the mean would give {plain:.3f}")


def recommend(db: hotrows.Client, data: Ratings, mean: float) -> None:
    users = range(min(2, len(data.user_ids)))
    seen = [data.items[data.users == user] for user in users]
    # The users' rows never leave the server, and only the best films come back.
    hits = db.table("items").search(Lookup("users", users), k=5, metric="dot", exclude=seen)
    for user, count in enumerate(hits.counts):
        print(f"\nFor user {data.user_ids[user]}, who has rated {len(seen[user])} films:")
        for item, score in zip(hits.keys[user, :count], hits.scores[user, :count], strict=True):
            title = "".join(c if c.isprintable() else " " for c in data.titles[item])
            print(f"  {min(mean + score, 5):.1f}  {title}")


def report_latency(db: hotrows.Client) -> None:
    items = db.table("items")
    times = []
    for ids in np.random.default_rng(2).integers(len(items), size=(1000, 64)):
        began = time.perf_counter()
        items[ids]
        times.append(1e6 * (time.perf_counter() - began))
    p50, p99 = np.percentile(times, [50, 99])
    way = "lane" if db.transport == "lane" else "gRPC"
    print(f"\nLatency of a 64-id lookup by {way}: p50 {p50:.0f}, p99 {p99:.0f} microseconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="a MovieLens ratings.csv")
    path = parser.parse_args().ratings
    try:
        data = ratings.read(path.expanduser()) if path else ratings.make()
    except ratings.BadFile as error:
        sys.exit(f"error: {error}")
    print(
        f"{len(data.stars):,} {'' if path else 'made-up '}ratings of {len(data.titles):,} films "
        f"by {len(data.user_ids):,} users"
    )
    order = np.random.default_rng(0).permutation(len(data.stars))
    learn, held_out = np.split(order, [len(order) * 4 // 5])
    mean = float(data.stars[learn].mean())

    with LocalServer() as server, hotrows.connect(server.address) as db:
        print(f"Serving on {server.address},", server.wait_for("using .*")[0])
        for name, count in (("users", len(data.user_ids)), ("items", len(data.titles))):
            db.create_table(
                name,
                dim=DIM,
                num_rows=count,
                init=hotrows.Normal(std=0.1),
                optimizer=hotrows.Adagrad(lr=0.05),
            )
        train(db, data, learn, mean)
        report_error(db, data, held_out, mean)
        report_latency(db)
        recommend(db, data, mean)


if __name__ == "__main__":
    main()
