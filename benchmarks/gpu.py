"""What the GPU benchmarks share. They need CuPy, and a CUDA build of torch."""

import statistics
import warnings
from typing import Any

import cupy
import torch

import hotrows
from benchmarks.measure import Call

SETS = 8  # Of inputs, taken in turn.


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


def use(device: str) -> None:
    torch.cuda.set_device(device)
    cupy.cuda.Device(torch.cuda.current_device()).use()
    torch.manual_seed(0)


def zipf(rows: int, count: int, exponent: float = 1.05) -> Any:
    """Draw ranks by the inverse of a bounded power law, and scatter them over the table."""
    share = torch.rand(count, device="cuda", dtype=torch.float64)
    ranks = (1 + share * (rows ** (1 - exponent) - 1)) ** (1 / (1 - exponent))
    return (ranks.long() - 1).clamp(0, rows - 1) * 2_654_435_761 % rows


def table_of(db: hotrows.Client, weight: Any, **settings: Any) -> hotrows.Table:
    """Return a table with a torch tensor's rows, in place of any earlier one."""
    for name in db.tables():
        db.drop_table(name)
    dtype = str(weight.dtype).removeprefix("torch.")
    table = db.create_table("t", dim=weight.shape[1], num_rows=len(weight), dtype=dtype, **settings)
    for ids in torch.arange(len(weight), device="cuda").split(1 << 20):
        table.put(ids, weight[ids])
    return table
