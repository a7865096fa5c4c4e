"""This module has the fixtures that put a simulated network between a client and its servers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from simulated_network import Network

from hotrows._wire.lane_frames import LaneOffer
from support import connect, on_lane


@pytest.fixture
def network(monkeypatch: pytest.MonkeyPatch) -> Iterator[Network]:
    """A network through which the lanes of all new clients pass."""
    parse = LaneOffer.parse

    def rerouted(header: str | None) -> tuple[LaneOffer, int]:
        offer, client = parse(header)
        return offer._replace(port=network.route(offer.port)), client

    with Network() as network:
        monkeypatch.setattr(LaneOffer, "parse", rerouted)
        yield network


@pytest.fixture
def across(network: Network, kind: str) -> Iterator[Callable[[Any], Any]]:
    """A function that connects a client of each kind to a server or to shards, by the network."""

    def routed(address: str) -> str:
        host, _, port = address.rpartition(":")
        return f"{host}:{network.route(int(port))}"

    def connect_to(server: Any) -> Any:
        given = server.address
        address = routed(given) if isinstance(given, str) else list(map(routed, given))
        db = connect(kind, address, timeout=20, tls=getattr(server, "tls", None))
        clients.callback(db.close)
        return on_lane(db) if kind.endswith("lane") else db

    with contextlib.ExitStack() as clients:
        yield connect_to
