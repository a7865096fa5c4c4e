"""These tests check what the server logs and counts about slow requests, and what it leaves out."""

import contextlib
import json
import re
import time

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import Delete, Features, Lookup, Pool, Put, Stack, Update
from hotrows._wire.lane_frames import Method
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._native import Exchange, Scheduler
from support import HoldableServer, connect, engine_of, make, metric, on_lane, until
from tiny_models import times

STAGES = "receiving", "validating", "queued", "running", "logging", "sending"
SLOW = "hotrows_slow_requests_total"
LOG_ALL = "--slow-request-seconds", "0"


def fields_of(description):
    return dict(re.findall(r"(\w+)=((?:'[^']*'|\S)+)", description))


def logged(server):
    return [fields_of(line) for line in re.findall(r"slow request: (.*)\n", server.log())]


class Watched:
    """A `Watched` is a server and a client of it, which returns the log's entry for a call."""

    def __init__(self, server, transport):
        self.server, self.transport = server, transport
        self.db = connect("lane" if transport == "lane" else "grpc", server.address, timeout=60)
        if transport == "lane":
            on_lane(self.db)
        self._seen = 0

    def new_entries(self, count):
        until(lambda: len(logged(self.server)) >= self._seen + count)
        entries = logged(self.server)[self._seen :]
        self._seen += len(entries)
        assert len(entries) == count, entries
        for entry in entries:
            assert entry["transport"] == self.transport
            assert re.fullmatch(r"127\.0\.0\.1:\d+", entry["client"])
            stages = [float(entry.get(stage, 0)) for stage in STAGES]
            assert min(stages) >= 0
            assert sum(stages) == pytest.approx(float(entry["seconds"]), abs=0.004)
        return entries


@pytest.fixture(params=["lane", "grpc", "worker"])
def watch(request, device):
    with contextlib.ExitStack() as stack:

        def start(*options):
            workers = "--workers", "2" if request.param == "worker" else "1"
            server = stack.enter_context(HoldableServer("--device", device, *workers, *options))
            watched = Watched(server, request.param)
            stack.callback(watched.db.close)
            return watched

        yield start


def test_every_kind_of_request_is_logged_with_its_tables_and_sizes(watch, tmp_path):
    watched = watch(*LOG_ALL, "--data", str(tmp_path))
    db = watched.db
    table, keyed = make(db), db.create_table("K", dim=2, key_type="string")
    model = db.load_model("double", times(2))
    db.read([Lookup("T", [0, 1, 2]), Pool("K", [["a", "b"]])])
    table.lookup(np.zeros(300_000, np.int64))  # Neither its request nor its reply is kept.
    db.read([Features(["T", "T"], [[0, 1], [2, 3]])])
    keyed.delete(["a"])
    table.search(np.ones((3, 2)), k=2)
    db.compute("Relu", Stack([Lookup("T", [0]), Lookup("T", [1])]))
    model.run({"input": np.ones((1, 1), np.float32)})
    expected = [
        {"op": "put", "tables": "'T'", "ops": "1", "ids": "4"},
        {"op": "read", "tables": "'T','K'", "ops": "2", "ids": "5"},
        {"op": "lookup", "tables": "'T'", "ids": "300000"},
        {"op": "lookup", "tables": "'T'", "ids": "4"},
        {"op": "delete", "tables": "'K'", "ids": "1"},
        {"op": "search", "tables": "'T'", "query_values": "6", "k": "2"},
        {"op": "compute", "dense_op": "'Relu'", "tables": "'T'", "ops": "2", "ids": "2"},
        {"op": "run_model", "model": "'double'"},
    ]
    entries = watched.new_entries(len(expected))
    for fields in expected:
        (entry,) = (each for each in entries if fields.items() <= each.items())
        assert entry["outcome"] == "OK"
        assert {"validating", "queued", "running", "sending"} <= entry.keys()
        assert ("logging" in entry) == (entry["op"] in ("put", "delete"))
        assert ("receiving" in entry) == (watched.transport != "grpc")
        if entry.get("ids") == "300000":
            assert int(entry["request_bytes"]) > 2_400_000 <= int(entry["reply_bytes"])
    assert metric(watched.server, SLOW) == 8 and metric(watched.server, SLOW, op="lookup") == 2


def test_only_slow_requests_are_logged_by_default_and_the_wait_is_shown(watch, threads):
    watched = watch()
    table = make(watched.db)
    watched.server.hold()
    put = threads.submit(table.put, [0], [[9, 9]])
    watched.server.wait_for_queue(1)
    assert table[1].tolist() == [3, 4]
    time.sleep(1.1)
    watched.server.release()
    put.result()
    (entry,) = watched.new_entries(1)
    assert (entry["op"], entry["ids"], entry["outcome"]) == ("put", "1", "OK")
    assert float(entry["queued"]) >= 1.1 and metric(watched.server, SLOW) == 1


def test_a_request_whose_caller_gave_up_is_logged(watch):
    watched = watch("--slow-request-seconds", "0.3")
    watched.db.create_table("T", dim=2, num_rows=200_000)
    watched.server.hold()
    with pytest.raises((hotrows.OutcomeUnknown, hotrows.Timeout)):
        # The SDK would send a smaller write a second time.
        watched.db.write([Put("T", np.arange(200_000), np.ones((200_000, 2)))], timeout=1)
    (entry,) = watched.new_entries(1)
    assert (entry["op"], entry["tables"], entry["ids"]) == ("put", "'T'", "200000")
    assert entry["outcome"] in ("Cancelled", "Timeout") and "running" not in entry


def test_no_key_or_value_is_logged_even_if_an_error_quotes_it(watch):
    watched = watch(*LOG_ALL)
    db, number, word, value = watched.db, 987654321987, "secret-word", 31415.5
    db.create_table("N", dim=2)
    db.create_table("S", dim=2, key_type="string")
    db.create_table("D", dim=2, num_rows=2, dtype="float16")
    db.write([Put("N", [number], [[value] * 2]), Put("S", [word], [[value] * 2])], write_id=word)
    db.write([Update("N", [number], [[value] * 2]), Delete("S", [word + "s"])])
    db.read([Lookup("N", [number], padding_id=number), Pool("S", [[word]], padding_id=word)])
    db.table("S").search([value, value], exclude=[word])
    db.compute("LeakyRelu", np.float32([value]), alpha=value)
    quoted = {
        str(number)[:-1]: lambda: db.table("N")[number + 1],
        word: lambda: db.table("S")[word + "!"],
        str(number): lambda: db.table("D")[number],
        "314155": lambda: db.table("D").put([0], [[10 * value] * 2]),
    }
    for secret, call in quoted.items():
        with pytest.raises(hotrows.Error) as caught:
            call()
        assert secret in str(caught.value).replace(",", "")
    outcomes = sorted(entry["outcome"] for entry in watched.new_entries(9))
    assert outcomes == 2 * ["InvalidRequest"] + 2 * ["KeyNotFound"] + 5 * ["OK"]
    # A port could have the digits of the value by chance.
    log = re.sub(r"127\.0\.0\.1:\d+", "", watched.server.log())
    assert not re.search("98765|secret|31415", log.replace(",", "")), log


def test_the_log_is_bounded_and_the_metric_is_not(device):
    with LocalServer("--device", device, *LOG_ALL, "--log-format", "json") as server:
        began = time.monotonic()
        with hotrows.connect(server.address, timeout=60) as db:
            table = make(db)
            for _ in range(499):
                table.lookup([0])
        until(lambda: metric(server, SLOW) == 500)
        server.stop()  # This logs the last requests, without waiting for the next second.
        seconds = time.monotonic() - began
        messages = "\n".join(json.loads(line)["message"] for line in server.log().splitlines())
    described = messages.count("slow request: ")
    left_out = sum(map(int, re.findall(r"not logged: (\d+)", messages)))
    assert 10 <= described <= 10 * (seconds + 2) and described + left_out == 500


def description_of(db, method, message):
    scheduler = Scheduler(engine_of(db), 0)
    exchange = Exchange(scheduler, method, message, 60, 1, "[::1]:5")
    with pytest.raises(hotrows.Error):
        exchange.validate()
    exchange.try_close()
    (description,), _ = scheduler.take_slow_requests()
    return description


def lookups(*tables):
    ops = [{"lookup": {"table": table, "ids": {"ints": [1, 2]}}} for table in tables]
    return pb.ReadRequest(ops=ops).SerializeToString()


def test_a_name_cannot_forge_a_line_or_a_field(local):
    description = description_of(local, Method.READ, lookups("x' op=%s\n\x1b[2Jé" + "y" * 9999))
    assert description.isascii() and description.isprintable() and len(description) < 400
    assert r"tables='x\x27 op=%s\x0a\x1b[2J\xc3\xa9yyy" in description


def test_a_long_list_of_tables_is_cut_short(local):
    fields = fields_of(description_of(local, Method.READ, lookups(*"abcdefghijk")))
    assert fields["tables"] == "'a','b','c','d','e','f','g','h',..." and fields["ops"] == "11"
    assert fields["outcome"] == "NotFound" and fields["client"] == "[::1]:5"


def test_a_malformed_request_is_described_as_far_as_it_is_valid(local):
    fields = fields_of(description_of(local, Method.READ, lookups("a", "b")[:-3]))
    assert (fields["tables"], fields["outcome"]) == ("'a'", "InvalidRequest")
    assert "ops" not in fields
