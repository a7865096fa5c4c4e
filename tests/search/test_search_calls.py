"""These tests check what a search accepts, returns and rejects, over each transport."""

import grpc
import numpy as np
import pytest
from search_support import METRICS, check, draw_queries

import hotrows
from hotrows import InvalidRequest, Lookup, Pool, Stack
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from support import make, same_bits


def test_queries_are_arrays_or_read_ops(db):
    rng = np.random.default_rng(0)
    items = make(db, rng.standard_normal((300, 8)), "items")
    users = db.create_table("users", dim=8, init=hotrows.Normal(std=1))
    version = users.put([5, -7], draw_queries(rng, 2, 8))
    for metric in METRICS:
        check(items, draw_queries(rng, 3, 8), 5, metric)
    for op in (
        Lookup("users", [5, -7, 99]),
        Lookup("users", [5, 99], missing="skip", dtype="float16"),
        Lookup("users", 5),
        Pool("items", [[1, 2, 3], [], [4]], mode="mean"),
    ):
        hits, expected = items.search(op, k=5), items.search(db.read([op])[0].rows, k=5)
        assert isinstance(hits, hotrows.SearchResult) and hits.version == version
        assert same_bits(hits.keys, expected.keys) and same_bits(hits.scores, expected.scores)
        assert hits.keys.ndim == 2 and hits.counts.tolist() == [5] * len(hits.keys)
        hits.scores[:] = 0  # The results belong to the caller, so they are writable.


def test_ways_to_leave_keys_out(db):
    table = make(db, [[4], [3], [2], [1]])
    for exclude in ([0, 2], {0, 2}, [[0, 2]], [{2, 0}], np.array([2, 0], np.uint8), range(0, 3, 2)):
        assert table.search([1], k=2, exclude=exclude).keys.tolist() == [[1, 3]]
    for exclude in ([[0], [3]], np.array([[0], [3]]), [np.array([0]), np.array([3, 77])]):
        assert table.search([[1], [-1]], k=1, exclude=exclude).keys.tolist() == [[1], [2]]
    for exclude in (None, [], [[], []]):
        assert table.search([[1], [-1]], k=1, exclude=exclude).keys.tolist() == [[0], [3]]
    seen = {"ann": None, "bob": {3}}
    for exclude in (
        [None, [3]],
        seen.values(),
        (each for each in seen.values()),
        [iter([]), {"x": 3}.values()],
        np.array([None, {3}], object),
    ):
        assert table.search([[1], [-1]], k=1, exclude=exclude).keys.tolist() == [[0], [2]]
    assert table.search([1], k=1, exclude=(key for key in (0, 1))).keys.tolist() == [[2]]
    words = db.create_table("words", dim=1, key_type="string")
    words.put(["a", "b"], [[2], [1]])
    assert words.search([[1], [1]], k=1, exclude=[None, ["a"]]).keys.tolist() == [["a"], ["b"]]
    assert words.search([[1], [1]], k=1, exclude=[None, None]).keys.tolist() == [["a"], ["a"]]


def test_what_lies_past_the_counts(db):
    for key_type, key, filler in (
        ("int64", -5, -1),
        ("uint64", 2**63, 2**64 - 1),
        ("string", "é", ""),
    ):
        table = db.create_table(key_type, dim=1, key_type=key_type)
        hits = table.search([1], k=2)
        assert (hits.keys.tolist(), hits.counts.tolist()) == ([[filler] * 2], [0])
        table.put([key], [[3]])
        hits = table.search([[1], [1]], k=2, metric="l2", exclude=[[], [key]])
        assert hits.keys.tolist() == [[key, filler], [filler] * 2]
        assert hits.scores.tolist() == [[4, np.inf], [np.inf] * 2]
        assert hits.counts.tolist() == [1, 0]
        for none in (np.empty((0, 1)), Lookup(key_type, [])):
            hits = table.search(none, k=3)
            assert (hits.keys.shape, hits.scores.shape, hits.counts.shape) == ((0, 3), (0, 3), (0,))


def test_invalid_searches_are_rejected(db):
    table, two = make(db), np.ones((2, 2))
    wide = db.create_table("wide", dim=3)
    wide.put([1], [[3e38] * 3])
    words = db.create_table("words", dim=2, key_type="string")
    late_nan = np.ones((70, 2))
    late_nan[66, 1] = np.nan
    for queries, options, message in (
        (late_nan, {}, "'T': query 66 is not finite"),
        ([1e39, 0], {}, "query 0 is not finite"),
        (np.ones((2, 3)), {}, r"shape \[2, 3\], but its dim is 2"),
        (np.ones((1, 2, 2)), {}, r"shape \[1, 2, 2\]"),
        (Lookup("wide", [1]), {}, r"shape \[1, 3\], but its dim is 2"),
        (Lookup("T", [9]), {}, "id 9 at position 0 is out of range"),
        (Lookup("T", [0], out=np.empty((1, 2), np.float32)), {}, "out="),
        (Stack([Lookup("T", [0])]), {}, "cannot be a Stack"),
        (3, {}, r"Lookup\(table, key\)"),
        ("king", {}, r"not strings; .* Lookup\(table, key\)"),
        (["a", "b"], {}, r"not strings; .* Lookup\(table, key\)"),
        (np.array(["a"]), {}, r"not strings; .* Lookup\(table, key\)"),
        ([1j, 0], {}, "queries must be real numbers"),
        (table.lookup([1]), {}, r"cannot be a \w*Result; give its \.rows, or one Lookup"),
        ([Lookup("T", [0])] * 2, {}, "cannot be a list of Lookup; give one Lookup"),
        (two, {"exclude": np.ones((2, 1, 1), int)}, "in exclude, the keys are nested too deep"),
        (two, {"exclude": [[[1]], [[2]]]}, "in exclude, the keys are nested too deep"),
        ([1, 1], {"exclude": [1, None]}, "in exclude, .* position 1 is None"),
        (two, {"k": 0}, "k must be"),
        (two, {"k": 1025}, "k must be"),
        (two, {"k": 2.5}, "k must be"),
        (two, {"metric": "euclid"}, "metric must be"),
        (two, {"exclude": [[1]] * 3}, "3 lists of keys for 2 queries"),
        (two, {"exclude": [1, 2]}, "1 list of keys for 2 queries"),
        (two, {"exclude": [[0.5], []]}, "in exclude, ids must be integers"),
        (two, {"exclude": [["a"], []]}, "in exclude, ids must be integers, not strings"),
        (np.ones((30_000, 2)), {"k": 1024}, "reply takes .* over the limit of 256"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            table.search(queries, **{"k": 1} | options)
    with pytest.raises(InvalidRequest, match=r"in exclude, .* must be strings"):
        words.search(two, k=1, exclude=[[1], [2]])
    with pytest.raises(InvalidRequest, match="query 1 is not finite"):
        wide.search(Pool("wide", [[1], [1, 1]]), k=1)
    with pytest.raises(hotrows.KeyNotFound, match="key 2 at position 0"):
        wide.search(Lookup("wide", [2], missing="error"), k=1)
    db.drop_table("words")
    with pytest.raises(hotrows.NotFound, match="'words'"):
        words.search(two, k=1)
    table.put([0], [[9, 9]], timeout=30)  # No rejected search has left writes blocked.
    assert table.search(two, k=1).keys.tolist() == [[0], [0]]


def test_plain_grpc(server, remote):
    make(remote)
    query = {"array": {"floats": [1, 0]}}
    with grpc.insecure_channel(server.address) as channel:
        search = HotrowsStub(channel).Search
        reply = search(pb.SearchRequest(table="T", queries=query, k=2, exclude={"ints": [3]}))
        assert np.frombuffer(reply.keys.data, np.int64).tolist() == [2, 1]
        assert np.frombuffer(reply.scores.data, np.float32).tolist() == [5, 3]
        for fields, message in (
            ({"k": 0}, "k must be from 1 to 1024, not 0"),
            ({"k": -1}, "not -1"),
            ({"metric": 9}, "unknown metric 9"),
            ({"queries": None}, "queries are required"),
            ({"queries": {"stack": {}}}, "cannot be a stack"),
            ({"queries": {"array": {"ints": [1, 0]}}}, "must be floats"),
            ({"queries": {"lookup": {"table": "T"}}}, "ids are required"),
            ({"exclude_lengths": {"ints": [2]}}, "lengths add up to 2, but there are 0"),
            ({"exclude": {"ints": [1], "shape": [1, 1, 1]}}, "in exclude, the keys have shape"),
        ):
            with pytest.raises(grpc.RpcError, match=message) as refusal:
                search(pb.SearchRequest(**{"table": "T", "queries": query, "k": 1} | fields))
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_strings_count_towards_the_limit_on_a_reply(local):
    table = local.create_table("words", dim=1, key_type="string")
    table.put([f"{n:01000}" for n in range(1000)], np.arange(1000)[:, None])
    with pytest.raises(InvalidRequest, match="with its strings, the reply is over the limit"):
        table.search(np.ones((300, 1)), k=1000)


def test_queries_on_the_gpu_stay_there(local, device):
    if device != "cuda":
        pytest.skip("it is about arrays on a GPU")
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    table, queries = make(local, rng.standard_normal((500, 16))), draw_queries(rng, 3, 16)
    for there, here in (
        (cupy.asarray(queries), queries),
        (torch.from_numpy(queries).cuda().half(), queries),
        (Lookup("T", cupy.arange(3)), Lookup("T", [0, 1, 2])),
    ):
        expected = table.search(here, k=5, exclude=[[0], [1], [2]])
        hits = table.search(there, k=5, exclude=cupy.arange(3)[:, None])
        assert isinstance(hits.keys, cupy.ndarray)
        assert same_bits(hits.keys.get(), expected.keys)
        assert same_bits(hits.scores.get(), expected.scores)
    with pytest.raises(InvalidRequest, match="query 0 is not finite"):
        table.search(cupy.full(16, cupy.nan), k=1)
