"""This example serves the DLRM of dlrm.py from the server that holds its tables, during training.

python -m examples.serve_dlrm                             # starts a server of its own
python -m examples.serve_dlrm --server localhost:50051

A request contains only ids and a few numbers. The model reads the current rows, which never leave
the server. Its dense layers are those of the most recent export.
"""

import argparse
import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

import hotrows
from examples import clicks, dlrm
from examples.local_server import LocalServer
from hotrows import Lookup, Pool, Stack

OPTIMIZER, MODEL = "adagrad", "dlrm"


def export(db: hotrows.Client, model: dlrm.DLRM) -> hotrows.Model:
    """Replace the served model with the current dense layers. Requests in progress do not fail."""
    example = torch.zeros(2, clicks.NUMBERS), torch.zeros(2, len(clicks.FEATURES), dlrm.DIM)
    program = torch.onnx.export(
        model.dense.eval(),
        example,
        input_names=["numbers", "sparse"],
        output_names=["score"],
        dynamic_shapes=[{0: "batch"}, {0: torch.export.Dim.DYNAMIC}],
        verbose=False,
    )
    model.train()
    return db.load_model(MODEL, program, replace=True)


def score(
    served: hotrows.Model, tables: Mapping[str, hotrows.Table], batch: clicks.Batch
) -> NDArray[np.float32]:
    """Return each impression's chance of a click, in one round trip."""
    reads: list[Lookup | Pool] = []
    for feature, (table, fewest, most) in clicks.FEATURES.items():
        name, (ids, starts) = tables[table].name, batch.bags[feature]
        if fewest == most == 1:
            reads.append(Lookup(name, ids))
        else:
            reads.append(Pool(name, ids, offsets=np.append(starts, len(ids)), mode="mean"))
    return served.run({"numbers": batch.numbers, "sparse": Stack(reads)})["score"]


def serve(served: hotrows.Model, tables: Mapping[str, hotrows.Table], stop: threading.Event) -> int:
    """Send requests as a ranking service would, and return how many were answered."""
    requests, count = clicks.batches(64, seed=2), 0
    while not stop.wait(0.01):
        score(served, tables, next(requests))
        count += 1
    return count


def report(
    step: int, model: dlrm.DLRM, served: hotrows.Model, tables: Mapping[str, hotrows.Table]
) -> None:
    held_out = next(clicks.batches(2048, seed=1))
    scores = torch.from_numpy(score(served, tables, held_out))
    with torch.no_grad():
        difference = (scores - model(held_out).sigmoid()).abs().max()
    loss = torch.nn.functional.binary_cross_entropy(scores, held_out.clicked)
    print(f"step {step:4}: served loss {loss:.4f}; scores are within {difference:.1e} of torch's")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--server", help="the address of a running `hotrows serve`")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--export-every", type=int, default=100, metavar="STEPS")
    options = parser.parse_args()
    if min(options.steps, options.export_every) < 1:
        parser.error("--steps and --export-every must be at least 1")
    return options


def main() -> None:
    options = _options()
    # Silence the messages about torch's internals that every ONNX export prints.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    with contextlib.ExitStack() as stack:
        address = options.server or stack.enter_context(LocalServer()).address
        db = stack.enter_context(hotrows.connect(address))
        tables = dlrm.create_tables(db, OPTIMIZER)
        model, optimizers = dlrm.build(tables, OPTIMIZER, "cpu")
        served, stop = export(db, model), threading.Event()
        report(0, model, served, tables)
        serving = stack.enter_context(ThreadPoolExecutor(1)).submit(serve, served, tables, stop)
        stack.callback(stop.set)
        batches = islice(clicks.batches(dlrm.BATCH), options.steps)
        for step, _ in enumerate(dlrm.train(model, optimizers, batches), 1):
            if step % options.export_every == 0 or step == options.steps:
                export(db, model)
                report(step, model, served, tables)
        stop.set()
        print(f"answered {serving.result():,} requests meanwhile")


if __name__ == "__main__":
    try:
        main()
    except hotrows.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
