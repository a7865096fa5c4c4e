"""This module runs `hotrows serve` with a thread that reads test commands from standard input.

hold, release   keep writes in the queue, as a long scan would
hold-ops, release-ops   keep a dense op running, and log each that runs after it
fault           have one of hotrows' own kernels read an illegal address
foreign-fault   have a kernel outside the engine read an illegal address
fail, hang      make the probe of the device fail or hang, which a CPU never does
impatient       treat a worker as stuck after a few seconds
lose, regain    make NVML fail as it does in a container that has lost its GPU
unsent, bug     make sending an error fail, as if its caller had just left, or as if by a bug
"""

import contextlib
import os
import threading
import types

import pynvml
from grpc._cython.cygrpc import ExecuteBatchError

import hotrows
from hotrows._common.planning.plan import LOOKUP, Plan
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._cli import main as cli
from hotrows_server._grpc import call_guard, health
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._native import Engine
from hotrows_server._store import Store
from hotrows_server._workers import supervisor

NVML_CALLS = (
    "nvmlInit",
    "nvmlDeviceGetUtilizationRates",
    "nvmlDeviceGetTemperature",
    "nvmlDeviceGetPowerUsage",
    "nvmlDeviceGetMemoryInfo",
)

if os.environ.get("FAKE_NVML"):  # This fake gives the CPU backend a GPU that NVML can lose.
    Engine.device_uuid = "GPU-fake"
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetHandleByUUID = str
    pynvml.nvmlDeviceGetUtilizationRates = lambda _: types.SimpleNamespace(gpu=25)
    pynvml.nvmlDeviceGetTemperature = lambda *_: 60
    pynvml.nvmlDeviceGetMemoryInfo = lambda _: types.SimpleNamespace(used=1 << 30)

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    pynvml.nvmlDeviceGetPowerUsage = unsupported

working = {name: getattr(pynvml, name) for name in NVML_CALLS}


def unknown_error(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)


def fault(engine):
    nowhere = 0x7000_0000_0000
    plan = Plan(LOOKUP, "T", (nowhere, pb.DTYPE_INT64, (4,), 32, True))
    with contextlib.suppress(hotrows.Unavailable):
        engine.run([tuple(plan)], False, 60, lambda *_: (nowhere, 0), "")


def foreign_fault():
    import cupy

    cupy.RawKernel('extern "C" __global__ void f() { *(int*)8 = 1; }', "f")((1,), (1,), ())


may_compute = threading.Event()


def held_run(self, work, run=ComputeRunner.run):
    may_compute.wait(60)
    os.write(2, f"ran {work.op.name}\n".encode())
    return run(self, work)


def failing_with(kind):
    async def end_call(*_):
        raise kind("the status was not sent")

    return end_call


def run_commands(engine):
    while command := os.read(0, 100).decode().strip():
        match command.split()[0]:
            case "hold":
                engine.begin_write_barrier(60)
            case "release":
                engine.end_write_barrier()
            case "hold-ops":
                ComputeRunner.run = held_run
            case "release-ops":
                may_compute.set()
            case "fault":
                fault(engine)
            case "foreign-fault":
                foreign_fault()
            case "fail":
                Engine.failure = lambda _: "an illegal memory access was encountered"
            case "hang":
                health._MAX_INTERVALS = 2
                Engine.failure = lambda _: threading.Event().wait()
            case "impatient":
                supervisor._MAX_MISSED_HEARTBEATS = 6
            case "lose":
                vars(pynvml).update(dict.fromkeys(NVML_CALLS, unknown_error))
            case "regain":
                vars(pynvml).update(working)
            case "unsent":
                call_guard.end_call = failing_with(ExecuteBatchError)
            case "bug":
                call_guard.end_call = failing_with(RuntimeError)
        # A single write keeps other threads' output out of the line.
        os.write(2, f"done {command}\n".encode())


def start_store(self, engine, *rest, start=Store.__init__):
    start(self, engine, *rest)
    threading.Thread(target=run_commands, args=(engine,), daemon=True).start()


Store.__init__ = start_store
cli.main()
