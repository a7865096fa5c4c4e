"""These tests check that an unacknowledged step applies at most once, and training continues."""

import socket

import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import SGD, OutcomeUnknown, Unavailable
from hotrows.torch import Optimizer
from support import T, make, rows_of
from torch_support import lossy, short_timeout

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("fate", ["request", "reply"])
def test_the_next_step_retries_an_unacknowledged_write(server, remote, fate):
    table = make(remote, optimizer=SGD(lr=1))
    with lossy(server.address, "T") as (proxy, layer):
        optimizer, proxy.fates = Optimizer(layer), [fate] * 1000
        layer(0).sum().backward()
        with (
            short_timeout(layer),
            pytest.raises(OutcomeUnknown, match=r"answered.*step\(\) again") as caught,
        ):
            optimizer.step()
        assert "write_id" not in str(caught.value)
        proxy.fates = []
        optimizer.zero_grad()
        layer(1).sum().backward()
        optimizer.step()
    assert rows_of(table) == [[0, 1], [2, 3], *T[2:]] and table.info().steps == 2


def test_an_unacknowledged_write_is_kept_while_the_server_is_down(server, remote):
    table = make(remote, optimizer=SGD(lr=1))
    with lossy(server.address, "T") as (proxy, layer), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        optimizer, proxy.fates = Optimizer(layer), ["request"]
        proxy.then = lambda: proxy.aim(f"127.0.0.1:{deaf.getsockname()[1]}")
        layer(0).sum().backward()
        for error in OutcomeUnknown, (Unavailable, hotrows.Timeout):
            with short_timeout(layer), pytest.raises(error):
                optimizer.step()
        proxy.aim(server.address)
        optimizer.step()
    assert rows_of(table) == [[0, 1], *T[1:]]


def test_an_unacknowledged_write_is_abandoned_after_a_restart(server, remote):
    make(remote)
    with (
        LocalServer("--device", "cpu") as restarted,
        hotrows.connect(restarted.address) as db,
        lossy(server.address, "T") as (proxy, layer),
    ):
        table, optimizer = make(db), Optimizer(layer, lr=1)
        proxy.fates, proxy.then = ["reply"], lambda: proxy.aim(restarted.address)
        layer(0).sum().backward()
        with pytest.raises(OutcomeUnknown, match="restarted"):
            optimizer.step()
        layer(1).sum().backward()
        with pytest.warns(UserWarning, match="gave up on an earlier step.*restarted"):
            optimizer.step()
        layer(2).sum().backward()
        optimizer.step()
        assert rows_of(table) == [T[0], [2, 3], [4, 5], T[3]]
