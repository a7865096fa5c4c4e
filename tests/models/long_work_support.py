"""This module holds the models, servers and helpers that the tests of long dense work share."""

import contextlib
import sys
import time

import numpy as np
from run_support import parsed, runner_of

import hotrows
from examples.local_server import LocalServer
from support import connect, metric, on_lane, until

ONE = np.ones((1, 1), np.float32)
LARGE = np.ones(2**22 + 1, np.float32)  # Any request that carries this to a server is long.
SERVE_WITHOUT_LIMITS = """
from hotrows_server._cli import main
from hotrows_server._models import compute
compute._CPU_LIMITS = compute._GPU_LIMITS = 2**60, 2**60
main.main()
"""


def squarer(times, side=8192):
    """Return a model that fills a square matrix with its input, and squares it many times."""
    products = " ".join(f"y{at + 1} = MatMul(y{at}, y{at})" for at in range(times))
    return parsed(f"""(float[1, 1] x) => (float[1, 1] y) <int64[2] shape = {{{side}, {side}}}>
        {{ y0 = Expand(x, shape) {products} y = ReduceMax(y{times}) }}""")


def set_limits(db, **limits):
    ops = runner_of(db)._compute
    ops.limits = ops.limits._replace(**limits)


@contextlib.contextmanager
def server_without_limits(device):
    command = sys.executable, "-c", SERVE_WITHOUT_LIMITS
    with LocalServer("--device", device, "--drain-seconds", "0.2", command=command) as server:
        with hotrows.connect(server.address, timeout=60) as db:
            db.load_model("endless", squarer(2000))
        yield server
        assert "Traceback" not in server.log(), server.log()


def client_of(server, kind):
    db = connect(kind, server.address, timeout=600)
    return on_lane(db) if kind == "lane" else db


def start_endless_run(server, db, threads):
    answer = threads.submit(db.model("endless").run, {"x": ONE})
    until(lambda: metric(server, "hotrows_compute_requests") == 1)
    time.sleep(0.5)  # The metric also counts a run that has not yet left the queue.
    return answer
