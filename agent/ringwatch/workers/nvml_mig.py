"""Reads the MIG devices of one GPU. They come and go at any time."""

from __future__ import annotations

from functools import partial

import pynvml

from nvml_activity import ActivityMeter
from nvml_calls import attempt, memory, read_values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nvml_calls import Calls, Handle, Values

# Each key is a field of model.gpu.MigInstance.
CALLS: Calls = {
    "uuid": pynvml.nvmlDeviceGetUUID,
    "gpu_instance": pynvml.nvmlDeviceGetGpuInstanceId,
    "profile": lambda device: pynvml.nvmlDeviceGetName(device).partition(" MIG ")[2],
    "memory_used_bytes": lambda device: memory(device).used,
    "memory_total_bytes": lambda device: memory(device).total,
    "memory_reserved_bytes": lambda device: memory(device).reserved,
}


class MigReader:
    """Reads one GPU's MIG devices for its GpuReader."""

    def __init__(self) -> None:
        self._meters: dict[str, ActivityMeter] = {}

    def read(self, gpu: Handle, has_gpm: bool) -> list[Values]:
        slots = range(attempt(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
        handles = (attempt(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots)
        answers = (read_values(CALLS, handle) for handle in handles if handle is not None)
        devices = [device for device in answers if "uuid" in device and "gpu_instance" in device]
        for gone in self._meters.keys() - {device["uuid"] for device in devices}:
            self._meters.pop(gone).close()
        if has_gpm:
            for device in devices:
                meter = self._meters.setdefault(device["uuid"], ActivityMeter())
                device["activity"] = meter.read(
                    partial(pynvml.nvmlGpmMigSampleGet, gpu, device["gpu_instance"])
                )
        return devices
