"""Spells a scripted card as the keys and values that the NVML stand-in looks up."""

import pynvml

MIG_SLOTS = 7
POWER_SMOOTHING_SETTING = 90_000
ALL_LINKS = 0xFFFFFFFF

FIELDS = {
    "memory_temperature_celsius": pynvml.NVML_FI_DEV_MEMORY_TEMP,
    "power_cap_nanoseconds": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP,
    "sw_thermal_nanoseconds": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
    "hw_thermal_nanoseconds": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
    "power_brake_nanoseconds": pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
    "corrected_errors": pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
    "uncorrected_errors": pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
    "lifetime_corrected_errors": pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
    "lifetime_uncorrected_errors": pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
    "corrected_rows": pynvml.NVML_FI_DEV_REMAPPED_COR,
    "uncorrected_rows": pynvml.NVML_FI_DEV_REMAPPED_UNC,
    "remap_pending": pynvml.NVML_FI_DEV_REMAPPED_PENDING,
    "remap_failed": pynvml.NVML_FI_DEV_REMAPPED_FAILURE,
    "corrected_pages": pynvml.NVML_FI_DEV_RETIRED_SBE,
    "uncorrected_pages": pynvml.NVML_FI_DEV_RETIRED_DBE,
    "retirement_pending": pynvml.NVML_FI_DEV_RETIRED_PENDING,
    "recovery_action": pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    "switch_links": pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT,
}
SUMMED_FIELDS = {
    "nvlink_transmit_kib": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    "nvlink_receive_kib": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
}
# Each GPM metric for one per cent of `activity_percent`. They all differ, so that a mix-up shows.
ACTIVITY = {
    pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL: 1,
    pynvml.NVML_GPM_METRIC_SM_UTIL: 0.875,
    pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: 0.625,
    pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL: 0.5,
    pynvml.NVML_GPM_METRIC_SM_OCCUPANCY: 0.375,
    pynvml.NVML_GPM_METRIC_FP32_UTIL: 0.25,
    pynvml.NVML_GPM_METRIC_FP16_UTIL: 0.125,
    pynvml.NVML_GPM_METRIC_FP64_UTIL: 0,
    pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: 10,  # MiB/s
    pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: 20,
}


def script_values(gpu):
    values = _device_values(gpu)
    if (
        (575,) <= tuple(map(int, gpu.driver_version.split("."))) < (580, 82)
    ):  # these number the timers otherwise
        for field, name in enumerate(("sw_thermal", "hw_thermal", "power_brake"), start=251):
            values[f"field{field}.0"] = values[f"{name}_nanoseconds"]
            values[f"{name}_nanoseconds"] = POWER_SMOOTHING_SETTING
    values |= {f"field{field}.0": values.pop(name) for name, field in FIELDS.items()}
    values |= {f"field{field}.{ALL_LINKS}": values.pop(name) for name, field in SUMMED_FIELDS.items()}
    values["has_gpm"] = int((gpu.architecture or 0) >= pynvml.NVML_DEVICE_ARCH_HOPPER)
    values["process_count"] = len(values.pop("processes"))
    for number, (pid, memory_mib) in enumerate(gpu.processes):
        values |= {f"process{number}.pid": pid, f"process{number}.memory_mib": memory_mib}
    values["mig_slots"] = MIG_SLOTS if gpu.mig else 0
    for number, device in enumerate(values.pop("mig_devices")):
        values |= {f"mig{number}.{name}": value for name, value in _device_values(device).items()}
    if values.pop("nvlinks") is not None:
        values[f"field{pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT}.0"] = len(gpu.nvlinks)
        for number, link in enumerate(gpu.nvlinks):
            values |= _link_values(number, link, gpu.architecture or 0)
    return values


def _device_values(device):
    values = {name: int(value) if isinstance(value, bool) else value for name, value in vars(device).items()}
    if (percent := values.pop("activity_percent")) is not None:
        values |= {f"gpm{metric}": percent * share for metric, share in ACTIVITY.items()}
    return values


def _link_values(number, link, architecture):
    """Each generation serves its counters in another way."""
    if architecture >= pynvml.NVML_DEVICE_ARCH_BLACKWELL:
        fields = {
            pynvml.NVML_FI_DEV_NVLINK_GET_STATE: link.active,
            pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS: link.replays,
            pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS: link.recoveries,
            pynvml.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS: link.crc_errors,
        }
    elif architecture == pynvml.NVML_DEVICE_ARCH_HOPPER:
        fields = {
            pynvml.NVML_FI_DEV_NVLINK_GET_STATE: link.active,
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY: link.replays,
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY: link.recoveries,
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC: link.crc_errors,
        }
    else:
        return {
            f"link{number}.active": link.active,
            f"link{number}.counter{pynvml.NVML_NVLINK_ERROR_DL_REPLAY}": link.replays,
            f"link{number}.counter{pynvml.NVML_NVLINK_ERROR_DL_RECOVERY}": link.recoveries,
            f"link{number}.counter{pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT}": link.crc_errors,
        }
    return {f"field{field}.{number}": value for field, value in fields.items()}
