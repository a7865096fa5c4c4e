"""These tests check that the figures in docs/sizing.md agree with real tables."""

import re

import numpy as np
import pytest

import hotrows
from support import ROOT

PAGE = (ROOT / "docs/sizing.md").read_text()
SCALE = 2000


def rows_under(heading):
    (body,) = re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE)
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in body.splitlines()]


def trained(db, name, rows, *, dim, keyed=False, optimizer="SGD", **settings):
    optimizer = getattr(hotrows, optimizer)()
    num_rows = None if keyed else rows
    table = db.create_table(name, dim=dim, num_rows=num_rows, optimizer=optimizer, **settings)
    table.put(np.arange(rows), np.ones((rows, dim), np.float32))
    if settings.get("dtype") != "int8":
        table.update([0], np.ones((1, dim)))
    return table.info()


def test_the_bytes_per_row_match_the_manual(local):
    for dtype, _, size in rows_under("`dtype`"):
        assert trained(local, dtype, 100, dim=64, dtype=dtype).row_bytes == 100 * int(size)
    assert trained(local, "padded", 100, dim=57, dtype="int8").row_bytes == 100 * (64 + 8)
    for name, _, size in rows_under("optimizer"):
        info = trained(local, name, 100, dim=64, dtype="float16", optimizer=name)
        assert info.state_bytes == 100 * int(size)


@pytest.mark.parametrize("example", rows_under("use"), ids=lambda example: example[0])
def test_each_example_size_matches_the_manual(local, example):
    _, millions, keys, dim, dtype, optimizer, placement, cache, gpu, host = example
    rows = int(millions.removesuffix("M")) * 10**6 // SCALE
    info = trained(
        local,
        "example",
        rows,
        dim=int(dim),
        keyed=keys == "keyed",
        dtype=dtype,
        optimizer=optimizer,
        placement=placement,
        cache_bytes=int(float(cache) * 1e9 / SCALE),
    )
    held = {"device": info.device_bytes, "host": info.host_bytes}
    if keys == "keyed":
        # A table filled by one put has no spare capacity. The manual gives the worst case.
        assert 31 * rows <= info.index_bytes <= 46 * rows
        held["device"] += 46 * rows - info.index_bytes
        held[placement] += (info.row_bytes + info.state_bytes) / 8
    gigabytes = [held[where] * SCALE / 1e9 for where in ("device", "host")]
    assert gigabytes == pytest.approx([float(gpu), float(host)], rel=0.005)
    assert float(gpu) <= 10


def test_a_large_keyed_table_grows_by_an_eighth(local):
    before = trained(local, "growing", 20_000, dim=256, keyed=True).row_bytes
    local.table("growing").put([-1], np.ones((1, 256)))
    assert local.table("growing").info().row_bytes == before * 9 // 8


def test_a_string_key_takes_about_55_bytes(local):
    table = local.create_table("words", dim=1, key_type="string")
    table.put([f"{i:020}" for i in range(100_000)], np.ones((100_000, 1)))
    assert table.info().host_bytes / 100_000 == pytest.approx(55, rel=0.2)
