"""This benchmark times loading text files into a server against reading them with gensim.

It times `db.load` over loopback, until the table is on the server's disk and live. gensim only
reads the file.
"""

import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import hotrows
from benchmarks.measure import Figure, call_times
from examples.local_server import LocalServer

ROWS, DIM = 20_000, 100

Table = tuple[list[str], NDArray[np.float32]]


def write_files(folder: Path) -> dict[str, Path]:
    """Write one table in each format, with the six decimals that word2vec itself gives."""
    rows = np.random.default_rng(0).normal(size=(ROWS, DIM))
    pattern = "word%d" + " %.6f" * DIM + "\n"
    lines = "".join(pattern % (index, *row) for index, row in enumerate(rows.tolist()))
    texts = {
        "word2vec": f"{ROWS} {DIM}\n{lines}",
        "GloVe": lines,
        "CSV": lines.replace(" ", ","),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    return {name: folder / name for name in texts}


def read_with_gensim(path: Path, header: bool) -> Table:
    vectors = import_module("gensim.models").KeyedVectors
    loaded = vectors.load_word2vec_format(str(path), no_header=not header)
    return loaded.index_to_key, loaded.vectors


def compare(db: hotrows.Client, name: str, path: Path, same: Path) -> Figure:
    def load(_: int) -> hotrows.Table:
        return db.load("words", path, replace=True, progress=False)

    def load_with_gensim(_: int) -> Table:
        return read_with_gensim(same, name != "GloVe")

    keys, rows = load_with_gensim(0)
    table = load(0)
    assert len(table) == len(keys) and table[keys].tobytes() == rows.tobytes()
    time, peer = call_times(load, load_with_gensim, repeats=1, rounds=2)
    return Figure(
        f"load {name}, {ROWS:,} x {DIM}",
        f"{time / 1e6:.2f} s",
        f"gensim {peer / 1e6:.2f} s",
        f"{peer / time:.1f}x as fast",
        "3x",
        peer >= 3 * time,
    )


def run(device: str) -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalServer("--device", device, "--data", f"{folder}/data") as server,
        hotrows.connect(server.address) as db,
    ):
        files = write_files(Path(folder))
        for name, path in files.items():
            # gensim cannot read CSV, so it reads the same table in word2vec format.
            yield compare(db, name, path, files["word2vec"] if name == "CSV" else path)
