"""Reads the profiling counters (GPM) of Hopper and later, which give means between two samples."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import pynvml

from nvml_calls import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nvml_calls import Values

MIN_SPAN = 0.1  # seconds; the driver refreshes the counters no faster
PERCENT, MIB = 0.01, 1 << 20

# Each key is a field of model.gpu.Activity.
METRICS = {
    "engine_ratio": (pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL, PERCENT),
    "sm_ratio": (pynvml.NVML_GPM_METRIC_SM_UTIL, PERCENT),
    "occupancy_ratio": (pynvml.NVML_GPM_METRIC_SM_OCCUPANCY, PERCENT),
    "tensor_ratio": (pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL, PERCENT),
    "fp64_ratio": (pynvml.NVML_GPM_METRIC_FP64_UTIL, PERCENT),
    "fp32_ratio": (pynvml.NVML_GPM_METRIC_FP32_UTIL, PERCENT),
    "fp16_ratio": (pynvml.NVML_GPM_METRIC_FP16_UTIL, PERCENT),
    "dram_ratio": (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, PERCENT),
    "pcie_transmit_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, MIB),
    "pcie_receive_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC, MIB),
}


class ActivityMeter:
    """The counters of one GPU, or of one of its MIG instances."""

    def __init__(self) -> None:
        self._sample: Any = None
        self._sampled_at = -math.inf
        self._activity: Values = {}

    def read(self, fill: Callable[[Any], object]) -> Values:
        """Return the means since the last read, or nothing at the first. `fill` takes a sample."""
        if time.monotonic() - self._sampled_at > MIN_SPAN:
            self._activity = attempt(self._advance, fill) or {}
            self._sampled_at = time.monotonic()
        return self._activity

    def close(self) -> None:
        _free(self._sample)

    def _advance(self, fill: Callable[[Any], object]) -> Values:
        spare = pynvml.nvmlGpmSampleAlloc()
        try:
            fill(spare)
            spare, self._sample = self._sample, spare
            return {} if spare is None else _between(spare, self._sample)
        finally:
            _free(spare)


def _free(sample: Any) -> None:
    if sample is not None:
        attempt(pynvml.nvmlGpmSampleFree, sample)


def _between(earlier: Any, later: Any) -> Values:
    request = pynvml.c_nvmlGpmMetricsGet_t(
        version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(METRICS), sample1=earlier, sample2=later
    )
    answers = request.metrics[: len(METRICS)]
    for answer, (metric, _) in zip(answers, METRICS.values()):
        answer.metricId = metric
    pynvml.nvmlGpmMetricsGet(request)
    return {
        name: round(answer.value * unit, 4)
        for answer, (name, (_, unit)) in zip(answers, METRICS.items())
        if answer.nvmlReturn == pynvml.NVML_SUCCESS and math.isfinite(answer.value)
    }
