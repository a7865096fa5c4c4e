"""This module chooses the tests of the quick suite, which leaves out repeated combinations.

Many tests run each of their cases on every setup. A setup is a transport, often combined with a
kind of table. The quick suite runs all the cases in process, and distributes them among the remote
setups. Each case still runs on several remote setups, and each setup still runs every test.

A test that covers only the four remote transports runs on two of them. Together, the two cover the
blocking and asyncio clients, and both gRPC and lanes. The choice of pair differs between tests.
"""

import zlib
from collections import defaultdict

# The quick suite runs one in SHARE of the combinations of a case and a remote setup.
SHARE = 4
PAIRS = ("grpc", "aio_lane"), ("aio", "lane")


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _setup(item):
    """Return the transport and the kind of table, or None if the test has no such parameter."""
    params = _params(item)
    return params.get("case") or (params.get("db") and (params["db"], "dense"))


def _left_out(items):
    """Yield the items to leave out, given the remote items of one test function on one device."""
    by_setup = defaultdict(list)
    for item in items:
        by_setup[_setup(item)].append(item)
    if items[0].get_closest_marker("heavy"):
        # Leave out the dense and keyed setups of a heavy test, since every transport has them.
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
