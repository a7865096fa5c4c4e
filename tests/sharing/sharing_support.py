"""This module starts reads that outlast a test, and tells when they are running."""

import contextlib

import numpy as np
import pytest

import hotrows
from support import counts_of, until

WIDE_ROWS, WIDE_DIM = 1024, 16384


def wide_table(db, name="wide"):
    """Create a host table, whose rows are slow to read even for a GPU."""
    return db.create_table(name, dim=WIDE_DIM, num_rows=WIDE_ROWS, placement="host")


def endless_pool(table, **options):
    """Pool one bag of 256 GiB of rows, which is the most work that a read may have."""
    return table.pool(np.arange(2**36 // WIDE_DIM)[None] % WIDE_ROWS, **options)


def rows_read(db, table):
    """Return the number of rows that have been read from a host table, which rises every slice."""
    return counts_of(db, table)["cache_misses"]


def is_being_read(db, table):
    """Wait for another slice of a read of a host table to finish."""
    before = rows_read(db, table)
    until(lambda: rows_read(db, table) > before)


@contextlib.contextmanager
def pooling(db, threads, table, count=1, seconds=2):
    """Run endless pools during the body, which must end before they time out."""
    pools = [threads.submit(endless_pool, table, timeout=seconds) for _ in range(count)]
    is_being_read(db, table)
    yield
    assert not any(pool.done() for pool in pools)
    for pool in pools:
        with pytest.raises(hotrows.Timeout):
            pool.result()
