"""Reads one GPU's NVLinks, and its place in the NVSwitch fabric."""

from __future__ import annotations

import ctypes
import time
import uuid

import pynvml

from nvml_calls import attempt, known, read_fields, read_named_fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nvml_calls import Handle, Values

KIB = 1024
ALL_LINKS = 0xFFFFFFFF

TOTALS = {
    "count": pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT,
    "to_switch": pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT,
    "transmit": (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS),
    "receive": (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS),
}
# Each generation has its own error counters: calls up to Ampere, and then fields.
EARLY_COUNTERS = {
    "replay": pynvml.NVML_NVLINK_ERROR_DL_REPLAY,
    "recovery": pynvml.NVML_NVLINK_ERROR_DL_RECOVERY,
    "crc": pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT,
}
HOPPER_FIELDS = {
    "replay": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
    "recovery": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
    "crc": pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
}
BLACKWELL_FIELDS = {
    "recovery": pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS,
    "failed_recovery": pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS,
    "symbol": pynvml.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS,
}

FABRIC_STATES = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "not started",
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "in progress",
    pynvml.NVML_GPU_FABRIC_STATE_COMPLETED: "completed",
}
FABRIC_HEALTH = {
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_HEALTHY: "healthy",
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY: "unhealthy",
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY: "limited",
}
# The fields of the health mask that are 1 for a problem: where each starts, and what it means.
FABRIC_PROBLEMS = {
    pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW: "degraded bandwidth",
    pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_RECOVERY: "route recovery",
    pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY: "an unhealthy route",
    pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ACCESS_TIMEOUT_RECOVERY: "recovery from an access timeout",
}
WRONG_CONFIGURATIONS = {
    2: "system GUID",
    3: "chassis serial number",
    4: "no partition",
    5: "too few NVLinks",
    6: "GPU firmware",
    7: "location",
    8: "GPU state",
}
USABLE_LINK_STATES = (pynvml.NVML_NVLINK_STATE_ACTIVE, pynvml.NVML_NVLINK_STATE_SLEEP)
# Newest first: from driver 580, from 550, and before.
FABRIC_CALLS = (
    (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v3_t),
    (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t),
    (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t),
)


class NvLinkReader:
    """Reads one GPU's NVLinks for its GpuReader, and keeps the last sample of their traffic."""

    def __init__(self) -> None:
        self._traffic: tuple[float, int] | None = None  # when, and the bytes both ways until then

    def read(self, gpu: Handle, architecture: int) -> Values | None:
        """Return the fields of model.gpu.NvLinks."""
        totals = read_named_fields(gpu, TOTALS)
        if "count" not in totals:
            return None
        traffic = {f"{way}_bytes": totals[way] * KIB for way in ("transmit", "receive") if way in totals}
        return {
            "links": _read_links(gpu, range(totals["count"]), architecture),
            "switched": bool(totals.get("to_switch")),
            "bytes_per_second": self._rate(sum(traffic.values())) if len(traffic) == 2 else None,
            **traffic,
        }

    def _rate(self, total: int) -> float | None:
        now = time.monotonic()
        before, self._traffic = self._traffic, (now, total)
        return (total - before[1]) / (now - before[0]) if before and total >= before[1] else None


def read_fabric(gpu: Handle) -> Values | None:
    """Return the fields of model.gpu.Fabric, or None where there is no fabric."""
    for call, structure in FABRIC_CALLS:
        info = structure()
        if attempt(call, gpu, ctypes.byref(info)) is not None:
            return _fabric(info)
    return None


def _fabric(info: Any) -> Values | None:
    # The driver writes one byte where pynvml reads four.
    state = FABRIC_STATES.get(info.state & 0xFF)
    if state is None:
        return None
    failed = state == "completed" and info.status != pynvml.NVML_SUCCESS
    joined = state == "completed" and not failed
    cluster = bytes(info.clusterUuid)
    return {
        "state": state,
        "error": str(pynvml.NVMLError(info.status)) if failed else "",
        "health": FABRIC_HEALTH.get(getattr(info, "healthSummary", None), ""),
        "problems": _fabric_problems(getattr(info, "healthMask", 0)) if joined else [],
        **(
            {"cluster_uuid": str(uuid.UUID(bytes=cluster)), "clique": info.cliqueId}
            if joined and any(cluster)
            else {}
        ),
    }


def _fabric_problems(mask: int) -> list[str]:
    problems = [words for shift, words in FABRIC_PROBLEMS.items() if (mask >> shift) & 0x3 == 1]
    configuration = (mask >> pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION) & 0xF
    if configuration > pynvml.NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE:
        problems.append(f"a wrong configuration ({WRONG_CONFIGURATIONS.get(configuration, configuration)})")
    return problems


def _read_links(gpu: Handle, numbers: range, architecture: int) -> list[Values]:
    if architecture < pynvml.NVML_DEVICE_ARCH_HOPPER:
        return [_link(gpu, number, None, _early_errors(gpu, number)) for number in numbers]
    counters = HOPPER_FIELDS if architecture == pynvml.NVML_DEVICE_ARCH_HOPPER else BLACKWELL_FIELDS
    fields = (pynvml.NVML_FI_DEV_NVLINK_GET_STATE, *counters.values())
    values = iter(read_fields(gpu, [(field, number) for number in numbers for field in fields]))
    return [_link(gpu, number, next(values), {kind: next(values) for kind in counters}) for number in numbers]


def _early_errors(gpu: Handle, number: int) -> Values:
    count = pynvml.nvmlDeviceGetNvLinkErrorCounter
    return {kind: attempt(count, gpu, number, counter) for kind, counter in EARLY_COUNTERS.items()}


def _link(gpu: Handle, number: int, state: int | None, errors: Values) -> Values:
    if state is None:
        state = attempt(pynvml.nvmlDeviceGetNvLinkState, gpu, number)
    return {"active": None if state is None else state in USABLE_LINK_STATES, "errors": known(errors)}
