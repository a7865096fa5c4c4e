"""This module runs each test in this folder on every transport and kind of table.

The tests create dense tables with `num_rows=`, and a wrapper substitutes the other kinds.
"""

import math

import numpy as np
import pytest

from hotrows import _client
from hotrows._common.shard_rules import owners_of
from hotrows._common.strings import strings
from hotrows.v1 import hotrows_pb2 as pb
from support import QUICK, Awaited, open_client

# Every transport has a dense table and a keyed one.
CASES = [
    ("local", "dense"),
    ("grpc", "dense"),
    ("aio", "dense"),
    ("lane", "dense"),
    ("aio_lane", "dense"),
    ("tls_lane", "dense"),
    ("workers", "dense"),
    ("local", "keyed"),
    ("local", "host"),
    ("local", "int8"),
    ("grpc", "string"),
    ("aio", "keyed_host"),
    ("lane", "string"),
    ("aio_lane", "keyed"),
    ("aio_tls_lane", "keyed"),
    ("workers", "keyed"),
    ("shards_lane", "dense"),
    ("aio_shards_lane", "keyed"),
    ("shards", "string"),
]
if not QUICK:
    CASES += [("aio_shards", "dense"), ("shards_lane", "keyed_host"), ("shards_lane", "int8")]


def string_key(key):
    return f"é{key:012}"


class LayoutTransport:
    """A `LayoutTransport` wraps a transport, and creates another kind of table for a dense one.

    It fills a keyed table with the keys 0 to num_rows - 1, so that the table acts like a dense
    table.
    """

    def __init__(self, inner, layout):
        self._inner, self._layout = inner, layout

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def _translate(self, plan):
        if self._layout != "string":
            return plan
        ids = np.array([string_key(key) for key in plan.ids.reshape(-1).tolist()], object)
        padding = None if plan.padding_id is None else string_key(plan.padding_id).encode()
        return plan._replace(ids=strings(ids.reshape(plan.ids.shape)), padding_id=padding)

    async def read(self, plans, deadline):
        return await self._inner.read([self._translate(plan) for plan in plans], deadline)

    async def write(self, plans, write_id, deadline):
        return await self._inner.write([self._translate(p) for p in plans], write_id, deadline)

    async def call(self, method, request, deadline):
        if method != "CreateTable":
            return await self._inner.call(method, request, deadline)
        settings, rows = request.settings, request.settings.num_rows
        if "host" in self._layout:  # The cache holds about a third of the rows.
            settings.placement = pb.PLACEMENT_HOST
            settings.cache_bytes = min(100 + (rows // 3 + 1) * (4 * settings.dim + 20), 1 << 26)
        if self._layout == "int8" and settings.dtype == pb.DTYPE_FLOAT32:
            settings.dtype = pb.DTYPE_INT8
        if self._layout in ("host", "int8"):
            return await self._inner.call(method, request, deadline)
        settings.ClearField("num_rows")
        if self._layout == "string":
            settings.key_type = pb.DTYPE_STRING
        info = await self._inner.call(method, request, deadline)
        table = await _client.Client(self, None).table(request.name)
        if not info.size:
            # Shuffle the keys, so that a key is not simply the number of its slot.
            keys = np.random.default_rng(0).permutation(rows)
            for part in np.array_split(keys, math.ceil(rows * settings.dim / 2**24)):
                await table.put(part, (await table.lookup(part)).rows)
        return info


def pytest_generate_tests(metafunc):
    if "db" not in metafunc.fixturenames:
        return
    only = metafunc.definition.get_closest_marker("only")
    cases = [case for case in CASES if only is None or case[1] in only.args]
    if metafunc.definition.get_closest_marker("floats"):
        cases = [case for case in cases if case[1] != "int8"]
    metafunc.parametrize("case", cases, ids="-".join)


@pytest.fixture
def owners(case):
    """Return a function that maps ids to their shards. With one server, every shard is 0."""
    transport, layout = case

    def of(ids):
        keys = strings([string_key(key) for key in ids.tolist()]) if layout == "string" else ids
        dense = layout in ("dense", "host", "int8")
        return owners_of(keys, 3 if "shards" in transport else 1, dense=dense)

    return of


@pytest.fixture
def db(request, device, case):
    transport, layout = case
    if transport == "local":
        client = request.getfixturevalue("local")
    else:
        client = open_client(request, transport)
    if layout != "dense":
        body = client._inner if isinstance(client, Awaited) else client._body
        body._transport = LayoutTransport(body._transport, layout)
    yield client
    client.close()
