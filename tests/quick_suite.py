"""Chooses the tests of the quick suite, which leaves out repeated combinations.

Many tests run each of their own cases on each setup: a transport, and often a kind of table. The
quick suite runs all the cases in process, and deals them out among the remote setups, so that each
case still meets several of those and each setup meets every test.

A test of the four remote transports alone runs on two, which between them are blocking and asyncio,
and gRPC and a lane. Which two differs from test to test.
"""

import zlib
from collections import defaultdict

# One in this many of the pairs of a case and a remote setup is run.
SHARE = 4
PAIRS = ("grpc", "aio_lane"), ("aio", "lane")


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _setup(item):
    """Return the transport and the kind of table, or None if the test has no such parameter."""
    params = _params(item)
    return params.get("case") or (params.get("db") and (params["db"], "dense"))


def _left_out(items):
    """Takes the items of one test function on one device."""
    by_setup = defaultdict(list)
    for item in items:
        by_setup[_setup(item)].append(item)
    if items[0].get_closest_marker("heavy"):
        # The dense and the keyed table are the kinds that every transport has.
        for setup in [setup for setup in by_setup if setup[1] in ("dense", "keyed")]:
            yield from by_setup.pop(setup)
    for turn, cases in enumerate(by_setup.values()):
        period = min(SHARE, len(cases), len(by_setup))
        yield from (item for number, item in enumerate(cases) if (number + turn) % period)


def _has_other_pair(item):
    return _params(item).get("kind") in PAIRS[zlib.crc32(item.originalname.encode()) % 2]


def repeated(items):
    """Return the set of items that the quick suite does not run."""
    remote = defaultdict(list)
    for item in items:
        if (setup := _setup(item)) and setup[0] != "local":
            remote[item.path, item.originalname, _params(item).get("device")].append(item)
    dealt_out = {item for group in remote.values() for item in _left_out(group)}
    return dealt_out | set(filter(_has_other_pair, items))
