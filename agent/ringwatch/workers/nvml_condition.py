"""Reads what the driver has recorded about one GPU: memory errors, repairs and time spent throttled."""

from __future__ import annotations

import ctypes

import pynvml

from nvml_calls import known, read_named_fields, read_values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nvml_calls import Calls, Handle, Values

# By NVML's number. The list grows with the driver.
RECOVERY_ACTIONS = dict(
    enumerate(
        (
            "none",
            "reset",
            "reboot",
            "drain P2P",
            "drain and reset",
            "IMEX recovery",
            "bus reset",
            "system reboot",
        )
    )
)


def sram_threshold_exceeded(gpu: Handle) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(gpu, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


MEMORY_CALLS: Calls = {
    "sram_threshold_exceeded": sram_threshold_exceeded,
    "repair_pending": lambda gpu: any(pynvml.nvmlDeviceGetRepairStatus(gpu)),
    "unrepairable": lambda gpu: bool(pynvml.nvmlDeviceGetUnrepairableMemoryFlag_v1(gpu)),
}

MEMORY_COUNTS = {
    "corrected_errors": pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
    "uncorrected_errors": pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
    "lifetime_corrected_errors": pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
    "lifetime_uncorrected_errors": pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
    "corrected_rows": pynvml.NVML_FI_DEV_REMAPPED_COR,
    "uncorrected_rows": pynvml.NVML_FI_DEV_REMAPPED_UNC,
    "corrected_pages": pynvml.NVML_FI_DEV_RETIRED_SBE,
    "uncorrected_pages": pynvml.NVML_FI_DEV_RETIRED_DBE,
}
MEMORY_FLAGS = {
    "remap_pending": pynvml.NVML_FI_DEV_REMAPPED_PENDING,
    "remap_failed": pynvml.NVML_FI_DEV_REMAPPED_FAILURE,
    "retirement_pending": pynvml.NVML_FI_DEV_RETIRED_PENDING,
}
THROTTLED_NANOSECONDS = {
    "power_cap": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP,
    "sw_thermal": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
    "hw_thermal": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
    "hw_power_brake": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
}
FIELDS = {
    "memory_temperature_celsius": pynvml.NVML_FI_DEV_MEMORY_TEMP,
    "recovery_action": pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    **MEMORY_COUNTS,
    **MEMORY_FLAGS,
    **THROTTLED_NANOSECONDS,
}
# NVML renumbered its fields from 251 on in driver 580.82. Before 575 it did not have the three timers.
EARLY_FIELDS = {name: field for name, field in FIELDS.items() if field < 251}
FIELDS_BY_DRIVER = {
    (580, 82): FIELDS,
    (575,): {**EARLY_FIELDS, "sw_thermal": 251, "hw_thermal": 252, "hw_power_brake": 253},
    (): EARLY_FIELDS,
}


def read_condition(gpu: Handle, driver: tuple[int, ...]) -> Values:
    fields = read_named_fields(gpu, next(ids for since, ids in FIELDS_BY_DRIVER.items() if driver >= since))
    action = fields.get("recovery_action")
    return known(
        {
            # It is 0 without a sensor.
            "memory_temperature_celsius": fields.get("memory_temperature_celsius") or None,
            "recovery_action": None if action is None else RECOVERY_ACTIONS.get(action, f"action {action}"),
            "throttled_seconds": {
                name: fields[name] / 1e9 for name in THROTTLED_NANOSECONDS if name in fields
            },
            "memory": {
                **{name: fields[name] for name in MEMORY_COUNTS if name in fields},
                **{name: bool(fields[name]) for name in MEMORY_FLAGS if name in fields},
                **read_values(MEMORY_CALLS, gpu),
            },
        }
    )
