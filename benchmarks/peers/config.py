"""This module holds the configuration and the helpers that the parts of the comparison share."""

from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import hotrows
from benchmarks.measure import Figure
from benchmarks.peers.clients import Contender
from benchmarks.peers.rows import DIM, Ids, fill, id_sets
from benchmarks.peers.servers import fill_valkey
from examples.local_server import LocalServer

COUNTS = 64, 1024, 16_384


class Config(NamedTuple):
    """A `Config` holds the options, the client processes and the Valkey servers of one run."""

    device: str
    rows: int
    turn: float  # A contender is timed for this many seconds in each round.
    rounds: int
    pool: ProcessPoolExecutor
    valkeys: list[Contender]  # Each is a pair of a Valkey server and a client.

    def ids_read(self) -> Ids:
        return np.unique(np.concatenate([np.ravel(id_sets(self.rows, count)) for count in COUNTS]))

    def fill_valkeys(self, keys: Ids) -> None:
        for address in {each.address for each in self.valkeys}:
            fill_valkey(address, keys)

    def serve(self, *options: str) -> LocalServer:
        """Start a hotrows server, and fill the table that the comparison reads."""
        server = LocalServer("--device", self.device, *options)
        try:
            with hotrows.connect(server.address, timeout=120) as db:
                settings = hotrows.Uniform(-1, 1), hotrows.Adagrad()
                table = db.create_table(
                    "t", dim=DIM, num_rows=self.rows, init=settings[0], optimizer=settings[1]
                )
                fill(table, self.ids_read())
        except BaseException:
            server.stop()
            raise
        return server


def by_lane(server: LocalServer) -> Contender:
    return Contender("hotrows, lane", "lane", server.address)


def by_grpc(server: LocalServer) -> Contender:
    return Contender("hotrows, gRPC", "grpc", server.address)


def at_least(work: str, ours: str, peer: str, ratio: float, target: float) -> Figure:
    return Figure(work, ours, peer, f"{ratio:.1f}x as fast", f"{target:g}x", ratio >= target)
