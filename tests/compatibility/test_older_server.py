"""These tests check that the SDK sends an older server nothing that it would misread."""

import contextlib

import pytest

import hotrows
from hotrows import Features, Lookup, Pool, Stack
from hotrows._wire.protocol import FEATURES_HEADER
from proxy import LossyProxy
from support import T, connect, make, rows_of

PADDED = Lookup("T", [0, 1], padding_id=0)


class OlderServer(LossyProxy):
    """An `OlderServer` has the headers of a server that knows neither Features nor padding."""

    def headers(self, given):
        return [pair for pair in super().headers(given) if pair[0] != FEATURES_HEADER]


@pytest.fixture(params=["lane", "aio_lane"])
def older(request, server, remote):
    make(remote, optimizer=hotrows.SGD(lr=1))
    with (
        OlderServer(server.address) as proxy,
        contextlib.closing(connect(request.param, proxy.address, timeout=60)) as db,
    ):
        yield db


@pytest.mark.parametrize(
    "call",
    [
        lambda db: db.read([Lookup("T", [0]), PADDED]),
        lambda db: db.write([PADDED.backward([[1, 1], [1, 1]])]),
        lambda db: db.compute("Neg", PADDED),
        lambda db: db.compute("Neg", Stack([PADDED])),
    ],
    ids=["read", "write", "input", "stack"],
)
def test_a_lookups_padding_is_rejected(older, remote, call):
    with pytest.raises(hotrows.InvalidRequest, match="too old for padding_id") as raised:
        call(older)
    assert raised.value.table == "T" and rows_of(remote.table("T")) == T


def test_features_are_rejected_where_the_server_would_see_an_omitted_input(older):
    with pytest.raises(hotrows.InvalidRequest, match="too old for Features"):
        older.compute("Clip", [5.0], Features(["T"], [[0]]))


def test_a_pools_padding_still_works(older):
    assert older.read([Pool("T", [[0, 1]], padding_id=0)])[0].rows.tolist() == [T[1]]
