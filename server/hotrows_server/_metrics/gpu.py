"""This module exports a GPU's utilisation, temperature, power and memory use, from NVML."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_log = logging.getLogger("hotrows")

_INTERVAL, _STALE = 2.0, 20.0  # Seconds.
# Cards differ in what they measure, and both the driver and pynvml drop deprecated functions.
_UNAVAILABLE = pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, AttributeError

_GAUGES: dict[str, tuple[str, Callable[[Any], float]]] = {
    "hotrows_gpu_utilization_ratio": (
        "Share of the time that any process had a kernel running.",
        lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "hotrows_gpu_temperature_celsius": (
        "Temperature of the GPU.",
        lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    ),
    "hotrows_gpu_power_watts": (
        "Power that the GPU draws.",
        lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    ),
    "hotrows_gpu_memory_used_bytes": (
        "GPU memory that all processes are using.",
        lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    ),
}


class GpuCollector(Collector):
    """A `GpuCollector` samples NVML on its own thread, so a hung driver cannot block a scrape."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._gpu: Any = None
        self._failing = False
        self._latest: tuple[float, dict[str, float]] | None = None
        self._sample()
        threading.Thread(target=self._run, name="hotrows-nvml", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            self._sample()

    def _read(self) -> dict[str, float]:
        if self._gpu is None:
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        values, failure = {}, None
        for name, (_, read) in _GAUGES.items():
            try:
                values[name] = read(self._gpu)
            except _UNAVAILABLE:
                pass
            except pynvml.NVMLError as error:
                failure = error
        # A gauge that fails is left out. If all of them fail, NVML has lost the GPU.
        if failure and not values:
            raise failure
        return values

    def _sample(self) -> None:
        try:
            self._latest = time.monotonic(), self._read()
        except pynvml.NVMLError as error:
            self._latest = self._gpu = None
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
            if not self._failing:
                _log.error(
                    "cannot read the GPU's use and temperature (NVML: %s). In a container, it has "
                    "lost access to the GPU, or lacks the `utility` capability; see "
                    "docs/deploying.md. Serving goes on while the GPU does its work.",
                    error,
                )
            self._failing = True
        else:
            if self._failing:
                _log.info("NVML answers again")
            self._failing = False

    def collect(self) -> Iterator[Metric]:
        latest = self._latest
        up = latest is not None and time.monotonic() - latest[0] < _STALE
        yield GaugeMetricFamily("hotrows_gpu_telemetry_up", "1 while NVIDIA's NVML answers.", up)
        for name, value in latest[1].items() if latest and up else ():
            yield GaugeMetricFamily(name, _GAUGES[name][0], value)
