"""This module holds the helpers of the GPU benchmarks. It needs CuPy and a CUDA build of torch."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import torch

import hotrows
from benchmarks.measure import Call
from hotrows_server import dense

SETS = 8  # Calls rotate through this many sets of inputs.


def kernel_time(call: Call, repeats: int) -> float:
    """Return the median microseconds of a call's kernels and copies, by CUDA's profiler."""
    for repeat in range(SETS):
        call(repeat)
    torch.cuda.synchronize()
    with (
        warnings.catch_warnings(action="ignore"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        for repeat in range(repeats):
            call(repeat)
            torch.cuda.synchronize()
    on_gpu = [
        e.time_range for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
    ]
    times = [span.elapsed_us() for span in sorted(on_gpu, key=lambda span: span.start)]
    each, rest = divmod(len(times), repeats)
    assert each and not rest, f"the profiler saw {len(times)} kernels in {repeats} calls"
    return float(statistics.median(sum(times[at : at + each]) for at in range(0, len(times), each)))


def use_device(device: str) -> None:
    torch.cuda.set_device(device)
    cupy.cuda.Device(torch.cuda.current_device()).use()
    torch.manual_seed(0)


def zipf(rows: int, count: int, exponent: float = 1.05) -> Any:
    """Draw ranks by the inverse of a bounded power law, and scatter them over the table."""
    share = torch.rand(count, device="cuda", dtype=torch.float64)
    ranks = (1 + share * (rows ** (1 - exponent) - 1)) ** (1 / (1 - exponent))
    return (ranks.long() - 1).clamp(0, rows - 1) * 2_654_435_761 % rows


def table_of(db: hotrows.Client, weight: Any, **settings: Any) -> hotrows.Table:
    """Drop every table, and return a new table with a torch tensor's rows."""
    for name in db.tables():
        db.drop_table(name)
    dtype = dtype_name(weight.dtype)
    table = db.create_table("t", dim=weight.shape[1], num_rows=len(weight), dtype=dtype, **settings)
    for ids in torch.arange(len(weight), device="cuda").split(1 << 20):
        table.put(ids, weight[ids])
    return table


def run_times(*calls: Callable[[], object], seconds: float = 0.03, rounds: int = 7) -> list[float]:
    """Return each call's median microseconds when it is repeated without a pause.

    Host time counts only where the GPU has to wait for the host. The calls alternate.
    """

    def timed(call: Callable[[], object], repeats: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    for call in calls:
        timed(call, 3)
    counts = [max(round(seconds / timed(call, 3)), 3) for call in calls]
    turns = [list(map(timed, calls, counts)) for _ in range(rounds)]
    return [1e6 * statistics.median(times) for times in zip(*turns, strict=True)]


def random_pair(*shape: int, dtype: Any) -> tuple[dense.Array, Any]:
    """Return the same random values as a dense array and as a torch tensor, sharing no memory."""
    tensor = torch.randn(*shape, device="cuda", dtype=dtype)
    return dense.array(tensor), tensor


def assert_close(ours: dense.Array, theirs: Any, tolerance: float) -> None:
    """Assert that the norm of the error, relative to that of `theirs`, is within tolerance."""
    error = (torch.from_dlpack(ours).float() - theirs.float()).norm() / theirs.float().norm()
    assert ours.shape == theirs.shape and error <= tolerance, f"the result is off by {error:.2g}"


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
