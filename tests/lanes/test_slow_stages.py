"""These tests check that the log of slow requests shows when a lane's client is the slow side."""

import re
import socket
import time

import numpy as np
import pytest
from lane_support import frame, offer_of, raw_lane, reply_on

import hotrows
from examples.local_server import LocalServer


@pytest.fixture
def logging_server(device):
    with LocalServer("--device", device, "--slow-request-seconds", "0.3") as server:
        with hotrows.connect(server.address, timeout=60) as db:
            db.create_table("T", dim=4096, num_rows=1)
        yield server


def entry_for(server, port):
    line = server.wait_for(rf"slow request: (.* client=127\.0\.0\.1:{port} .*)\n", 30)[1]
    return dict(re.findall(r"(\w+)=(\S+)", line))


@pytest.mark.parametrize("finishes", [True, False])
def test_a_request_that_arrives_slowly(logging_server, finishes):
    request = frame([0])
    with raw_lane(offer_of(logging_server)) as lane:
        port = lane.getsockname()[1]
        lane.sendall(request[:-1])
        time.sleep(0.8)
        if finishes:
            lane.sendall(request[-1:])
            reply_on(lane)
    entry = entry_for(logging_server, port)
    assert float(entry["receiving"]) >= 0.3 and ("running" in entry) == finishes
    assert entry["outcome"] == ("OK" if finishes else "Cancelled")


@pytest.mark.parametrize("finishes", [True, False])
def test_a_reply_that_is_read_slowly(logging_server, finishes):
    with raw_lane(offer_of(logging_server)) as lane:
        port = lane.getsockname()[1]
        lane.sendall(frame(np.zeros(4096, np.int64)))
        lane.recv(1, socket.MSG_PEEK)
        time.sleep(0.4)
        if finishes:
            reply_on(lane)
    entry = entry_for(logging_server, port)
    assert float(entry["sending"]) >= 0.4 and (entry["tables"], entry["ids"]) == ("'T'", "4096")
    assert entry["outcome"] == ("OK" if finishes else "Cancelled")
