"""This benchmark loads 4 GB files, and compares the time with that for a tenth of the rows.

It times `db.load` over loopback, until the table is on the server's disk and live. Each format's
own library writes the file with its defaults, and the Parquet file has keys and a list column. The
client's memory is the peak resident size of a new process. "About 10x" allows up to 12x.
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import hotrows
from benchmarks.measure import Figure
from examples.local_server import LocalServer

ROWS, DIM = 16_000_000, 64
KEY_MULTIPLIER = 0x9E3779B1  # Multiplying by this turns consecutive ids into sparse keys.


def write(path: Path, rows: NDArray[np.float32]) -> None:
    """Write the rows with the format's own library and its defaults."""
    if path.suffix == ".npy":
        np.save(path, rows)
    elif path.suffix == ".safetensors":
        import safetensors.numpy

        safetensors.numpy.save_file({"weight": rows}, path)
    else:
        import pyarrow.parquet

        vectors = pyarrow.FixedSizeListArray.from_arrays(rows.reshape(-1), DIM)
        columns = {"id": np.arange(len(rows)) * KEY_MULTIPLIER, "vector": vectors}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)


def load(address: str, paths: list[Path]) -> tuple[list[float], int]:
    """Return the seconds that each load took, and this process's peak memory."""
    times = []
    with hotrows.connect(address) as db:
        for path in paths:
            began = time.perf_counter()
            db.load(path.stem, path, replace=True, progress=False)
            times.append(time.perf_counter() - began)
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return times, 1024 * int(peak)


def run(device: str) -> Iterator[Figure]:
    rows = np.random.default_rng(0).random((ROWS, DIM), np.float32)
    ids = np.arange(0, ROWS, 9973)
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalServer("--device", device, "--data", f"{folder}/data") as server,
        hotrows.connect(server.address, timeout=120) as db,
    ):
        for format in ("npy", "safetensors", "parquet"):
            small, large = (Path(folder, f"{name}.{format}") for name in ("small", "large"))
            write(small, rows[: ROWS // 10])
            write(large, rows)
            os.sync()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
                times, peak = client.submit(load, server.address, [small, small, large]).result()
            keys = ids * KEY_MULTIPLIER if format == "parquet" else ids
            assert np.array_equal(db.table("large")[keys], rows[ids])
            work, (_, tenth, whole) = f"load {rows.nbytes / 1e9:.1f} GB of {format}", times
            yield Figure(
                work,
                f"{whole:.1f} s",
                f"a tenth {tenth:.2f} s",
                f"{whole / tenth:.1f}x the time",
                "about 10x",
                whole <= 12 * tenth,
            )
            yield Figure(
                "the client's memory", f"{peak / 1e6:.0f} MB", "", "", "500 MB", peak < 5e8
            )
            db.drop_table("small")
            db.drop_table("large")
            large.unlink()
