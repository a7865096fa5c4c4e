"""This benchmark times every kind of call through every interface, beside a bare socket.

A call's limit is its p50 in process, plus 1.5 times that of a bare socket, plus 60 µs. The bare
socket is a blocking Python socket between two processes. It moves the bytes of the call's arguments
and result, without any headers, between buffers that it reuses. With TLS, it uses TLS too. With the
log, a write's limit rises by 1.25 times a bare append and sync of its bytes. The CPU server is
judged against the CPU backend in process. gRPC alone is reported, but has no limit.

The first rows give each call's worst interface, with the worst ratio to its limit first. The
contenders of one call alternate in five rounds of 10 ms each. Before that, each write is checked
against NumPy, and each other result against the result in process.

Lookups and writes use tables of 250,000 rows, and updates use SGD. A search is of 100,000 float16
rows. The DLRM is that of the `models` benchmark, and reads a `Stack` of 26 lookups. Those
tables have 10,000 rows each. `compute` runs a Relu. The asyncio client runs on Python's own event
loop, and makes one call at a time.

A run of the DLRM is over its limit because its 26 lookups are encoded and parsed again, and because
the I/O thread hands the run to a Python thread.

With the log, the client and the server's threads sleep while the disk syncs, and a virtual machine
can be slow to wake them. On an H100's host, a put of one row took 908 µs, against 113 µs without
the log. The server's sync took 455 µs, where the bare one took 178 µs, and 265 µs passed outside
the server. On an H200's host, the same put took 184 µs, against 77 µs and a bare sync of 85 µs.

Writers are slower than readers because batches of writes run one at a time. Each batch waits for
the GPU twice, and each write's values take about 20 µs to reach it. Copying them earlier gained
nothing.

HOTROWS_BENCH_CALLS and HOTROWS_BENCH_INTERFACES are regular expressions that select calls and
interfaces by name. The first also selects the parts named "32 MB", "writers" and "idle".
"""

import asyncio
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.interfaces import latency, throughput
from benchmarks.interfaces.cases import all_cases, resolved
from benchmarks.interfaces.setup import BLOCKING, INTERFACES, Setup, started
from benchmarks.measure import Figure

CALLS_VARIABLE, INTERFACES_VARIABLE = "HOTROWS_BENCH_CALLS", "HOTROWS_BENCH_INTERFACES"
_IDLE_SECONDS = 2


def _selected(variable: str, name: str) -> bool:
    return re.search(os.environ.get(variable, ""), name, re.IGNORECASE) is not None


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _idle(setup: Setup, runner: asyncio.Runner) -> Figure:
    """Measure every server's use of the CPU just after a lookup by each client."""
    for interface in setup.interfaces:
        runner.run(resolved(setup.clients[interface.name].rows.lookup([0])))
    pids = {name: server.process.pid for name, server in sorted(setup.servers.items())}
    before = {name: _cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(_IDLE_SECONDS)
    used = {name: (_cpu_seconds(pid) - before[name]) / _IDLE_SECONDS for name, pid in pids.items()}
    each = ", ".join(f"{name} {share:.1%}" for name, share in used.items())
    most = max(used.values())
    work = "idle servers, after traffic and with lanes open"
    return Figure(work, each, "", f"{most:.1%} of a core", "2%", most < 0.02)


def run(device: str) -> Iterator[Figure | str]:
    cases = [case for case in all_cases() if _selected(CALLS_VARIABLE, case.name)]
    interfaces = [
        each
        for each in INTERFACES
        # On the CPU, the CPU server would be the same as the plain one.
        if _selected(INTERFACES_VARIABLE, each.name) and not each.server == device == "cpu"
    ]
    if not interfaces:
        names = ", ".join(each.name for each in INTERFACES)
        raise SystemExit(f"{INTERFACES_VARIABLE} selects none of the interfaces: {names}")
    for variable in (CALLS_VARIABLE, INTERFACES_VARIABLE):
        if os.environ.get(variable):
            yield f"This is a partial run, with `{variable}='{os.environ[variable]}'`."
    began = time.monotonic()
    with asyncio.Runner() as runner, started(device, interfaces, cases, runner) as setup:
        print(f"The servers were ready in {time.monotonic() - began:.0f} s.\n")
        cells, all_times = latency.measure(setup, cases, runner)
        yield from latency.ranking(cells)
        yield from latency.verdicts(cells)
        if BLOCKING in interfaces:
            yield from latency.comparisons(setup, cases, runner)
            if _selected(CALLS_VARIABLE, "32 MB"):
                yield from throughput.large_calls(setup, runner)
            if _selected(CALLS_VARIABLE, "writers"):
                yield throughput.many_callers(setup)
        if _selected(CALLS_VARIABLE, "idle"):
            yield _idle(setup, runner)
    yield all_times
