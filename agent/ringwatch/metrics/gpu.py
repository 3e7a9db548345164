"""The metrics of GPUs and of their owners.

Without `detailed_metrics`, a GPU has at most 33 series, or 34 in an NVLink rack.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family, Sample
from ringwatch.model.gpu import Gpu, GpuReading, MigInstance, Throttle, UnreadableGpu
from ringwatch.model.node import Owner

GPU = ("gpu", "uuid")

Samples = Callable[[Gpu], Iterable[Sample]]


INFO = Family("gpu_info", "A GPU's identity. Always 1.", (*GPU, "pci_bus_id", "model", "serial", "vbios"))
DRIVER = Family(
    "gpu_driver_info",
    "The NVIDIA driver's version, and the newest CUDA it runs. Always 1.",
    ("version", "cuda"),
)
READABLE = Family("gpu_readable", "1 if NVML can open the GPU, 0 if it only counts it.", GPU)

OWNER_INFO = Family(
    "gpu_owner_info",
    "1 for each container or Slurm job that has the GPU. gpu and uuid are empty if it cannot be told which.",
    (*GPU, "owner_namespace", "owner_pod", "owner_container", "owner_job"),
)


@dataclass(frozen=True, kw_only=True)
class GpuFamily(Family):
    """A metric that each GPU has, with the function that takes its samples from a GPU's reading."""

    samples: Samples  # of one GPU, without the labels that name it
    detail: str = ""  # the word of `detailed_metrics` that turns it on

    def of_gpus(self, gpus: Iterable[Gpu]) -> Metric:
        return self.of(
            ((*_gpu_labels(gpu), *labels), value) for gpu in gpus for labels, value in self.samples(gpu)
        )


def _series(name: str, text: str, labels: tuple[str, ...], samples: Samples, detail: str = "") -> GpuFamily:
    """Declare a metric with several series for each GPU, which differ in `labels`."""
    only = f" Only if detailed_metrics has {detail}." if detail else ""
    return GpuFamily(name, text + only, (*GPU, *labels), samples=samples, detail=detail)


def _value(name: str, text: str, value: Callable[[Gpu], float | None]) -> GpuFamily:
    """Declare a metric with one series for each GPU."""
    return _series(name, text, (), lambda gpu: [((), value(gpu))])


def _detailed(name: str, text: str, value: Callable[[Gpu], float | None]) -> GpuFamily:
    """Declare such a metric that only `detailed_metrics: gpu` turns on."""
    return _series(name, text, (), lambda gpu: [((), value(gpu))], "gpu")


def _per_instance(
    name: str, text: str, value: Callable[[MigInstance], float | None], detail: str = ""
) -> GpuFamily:
    """Declare a metric with one series for each MIG device."""

    def samples(gpu: Gpu) -> list[Sample]:
        return [
            ((each.uuid, str(each.gpu_instance), each.profile), value(each)) for each in gpu.mig_instances
        ]

    return _series(name, text, ("mig_uuid", "gpu_instance", "profile"), samples, detail)


def _by_label(values: Mapping[str, float | None]) -> list[Sample]:
    return [((label,), value) for label, value in values.items()]


def _gpu_labels(gpu: Gpu | UnreadableGpu) -> tuple[str, str]:
    return str(gpu.index), gpu.uuid


def _throttles(gpu: Gpu) -> list[Sample]:
    if gpu.throttles is None:
        return []
    return _by_label({reason: reason in gpu.throttles for reason in Throttle if reason is not Throttle.IDLE})


def _by_kind(corrected: int | None, uncorrected: int | None) -> list[Sample]:
    return _by_label({"corrected": corrected, "uncorrected": uncorrected})


def _any(*flags: bool | None) -> bool | None:
    return any(flags) if any(flag is not None for flag in flags) else None


def _nvlink_errors(gpu: Gpu) -> int | None:
    """Sum the errors of all links. Return None if a link's count is missing, since the sum would fall."""
    if gpu.nvlinks is None:
        return None
    totals = gpu.nvlinks.errors
    whole = totals and all(link.errors.keys() <= totals.keys() for link in gpu.nvlinks.links)
    return sum(totals.values()) if whole else None


def _link_states(gpu: Gpu) -> list[Sample]:
    return [((str(n),), link.active) for n, link in enumerate(gpu.nvlinks.links if gpu.nvlinks else ())]


def _link_errors(gpu: Gpu) -> list[Sample]:
    links = enumerate(gpu.nvlinks.links if gpu.nvlinks else ())
    return [((str(n), kind), count) for n, link in links for kind, count in link.errors.items()]


def _clique(gpu: Gpu) -> list[Sample]:
    fabric = gpu.fabric
    return [((fabric.cluster_uuid, str(fabric.clique)), 1)] if fabric and fabric.cluster_uuid else []


# Every metric that each GPU has. To add one, add it here.
READINGS = (
    # Heat, power, utilisation and clocks
    _value("gpu_temperature_celsius", "Temperature of the GPU's die.", lambda gpu: gpu.temperature_celsius),
    _value(
        "gpu_memory_temperature_celsius",
        "Temperature of its memory.",
        lambda gpu: gpu.memory_temperature_celsius,
    ),
    _value(
        "gpu_temperature_margin_celsius",
        "Degrees left before the GPU slows down.",
        lambda gpu: gpu.temperature_margin_celsius,
    ),
    _detailed(
        "gpu_fan_ratio", "The fan's intended speed. Passive boards have none.", lambda gpu: gpu.fan_ratio
    ),
    _value("gpu_power_watts", "Power that the board draws.", lambda gpu: gpu.power_watts),
    _value("gpu_power_limit_watts", "The power limit in force.", lambda gpu: gpu.power_limit_watts),
    _value(
        "gpu_energy_joules_total", "Energy used since the driver was loaded.", lambda gpu: gpu.energy_joules
    ),
    _value(
        "gpu_utilization_ratio",
        "Share of recent time in which a kernel ran. Absent under MIG.",
        lambda gpu: gpu.use.utilization_ratio,
    ),
    _detailed(
        "gpu_memory_utilization_ratio",
        "Share of recent time in which memory was read or written.",
        lambda gpu: gpu.memory_utilization_ratio,
    ),
    _detailed(
        "gpu_encoder_utilization_ratio",
        "Use of the video encoders.",
        lambda gpu: gpu.encoder_utilization_ratio,
    ),
    _detailed(
        "gpu_decoder_utilization_ratio",
        "Use of the video decoders.",
        lambda gpu: gpu.decoder_utilization_ratio,
    ),
    _value(
        "gpu_processes",
        "Compute processes on the GPU that the agent's PID namespace shows.",
        lambda gpu: None if gpu.use.processes is None else len(gpu.use.processes),
    ),
    _value(
        "gpu_sm_active_ratio",
        "Share of time in which a multiprocessor had work, as a mean of all. Hopper and later.",
        lambda gpu: gpu.activity.sm_ratio,
    ),
    _value(
        "gpu_tensor_active_ratio",
        "Share of time in which the tensor cores worked. Hopper and later.",
        lambda gpu: gpu.activity.tensor_ratio,
    ),
    _detailed(
        "gpu_sm_occupancy_ratio",
        "Resident warps, as a share of the most possible. Hopper and later.",
        lambda gpu: gpu.activity.occupancy_ratio,
    ),
    _detailed(
        "gpu_dram_active_ratio",
        "Share of the memory's bandwidth in use. Hopper and later.",
        lambda gpu: gpu.activity.dram_ratio,
    ),
    _series(
        "gpu_pipe_active_ratio",
        "Share of time in which a floating-point pipe worked. Hopper and later.",
        ("pipe",),
        lambda gpu: _by_label(
            {
                "fp64": gpu.activity.fp64_ratio,
                "fp32": gpu.activity.fp32_ratio,
                "fp16": gpu.activity.fp16_ratio,
            }
        ),
        detail="gpu",
    ),
    _value("gpu_sm_clock_hertz", "The multiprocessors' clock.", lambda gpu: gpu.sm_clock_hertz),
    _detailed(
        "gpu_sm_clock_max_hertz", "The multiprocessors' highest clock.", lambda gpu: gpu.max_sm_clock_hertz
    ),
    _detailed("gpu_memory_clock_hertz", "The memory's clock.", lambda gpu: gpu.memory_clock_hertz),
    _detailed("gpu_performance_state", "From 0, the fastest, to 15.", lambda gpu: gpu.performance_state),
    _series(
        "gpu_throttled",
        "1 while the clocks are held down for the reason: power_cap, which is normal under load, "
        "sw_thermal, hw_thermal, hw_power_brake or hw_slowdown.",
        ("reason",),
        _throttles,
    ),
    _series(
        "gpu_throttled_seconds_total",
        "Time for which the clocks were held down. All but power_cap need driver 575.",
        ("reason",),
        lambda gpu: [((reason,), seconds) for reason, seconds in gpu.throttled_seconds.items()],
        detail="gpu",
    ),
    # Memory: its use, its errors and repairs, and MIG devices
    _value(
        "gpu_memory_used_bytes",
        "GPU memory in use, without the driver's reserve.",
        lambda gpu: gpu.use.memory_used_bytes,
    ),
    _value(
        "gpu_memory_total_bytes",
        "GPU memory installed, with the driver's reserve.",
        lambda gpu: gpu.memory_total_bytes,
    ),
    _detailed("gpu_memory_reserved_bytes", "The driver's reserve.", lambda gpu: gpu.memory_reserved_bytes),
    _detailed(
        "gpu_recovery_needed",
        "1 if the driver asks for a reset or a reboot. Needs driver 570.",
        lambda gpu: None if gpu.recovery_action is None else gpu.needs_reset,
    ),
    _series(
        "gpu_ecc_errors_total",
        "Memory errors, corrected or uncorrected, since the GPU was reset.",
        ("kind",),
        lambda gpu: _by_kind(gpu.memory.corrected_errors, gpu.memory.uncorrected_errors),
    ),
    _series(
        "gpu_ecc_lifetime_errors_total",
        "Memory errors in the GPU's life.",
        ("kind",),
        lambda gpu: _by_kind(gpu.memory.lifetime_corrected_errors, gpu.memory.lifetime_uncorrected_errors),
        detail="gpu",
    ),
    _series(
        "gpu_remapped_rows_total",
        "Rows of memory replaced for errors of each kind. Ampere and later; absent under MIG.",
        ("kind",),
        lambda gpu: _by_kind(gpu.memory.corrected_rows, gpu.memory.uncorrected_rows),
    ),
    _series(
        "gpu_retired_pages_total",
        "Pages of memory retired for errors of each kind. Before Ampere.",
        ("kind",),
        lambda gpu: _by_kind(gpu.memory.corrected_pages, gpu.memory.uncorrected_pages),
    ),
    _detailed(
        "gpu_remap_pending",
        "1 if a row, page or spare unit waits for a reset to be replaced.",
        lambda gpu: _any(gpu.memory.remap_pending, gpu.memory.retirement_pending, gpu.memory.repair_pending),
    ),
    _detailed("gpu_remap_failed", "1 if a row could not be replaced.", lambda gpu: gpu.memory.remap_failed),
    _value("gpu_mig_enabled", "1 if MIG is on, or will be after the next reset.", lambda gpu: gpu.use.mig),
    _per_instance(
        "gpu_mig_memory_used_bytes", "Memory in use on a MIG device.", lambda mig: mig.memory_used_bytes
    ),
    _per_instance(
        "gpu_mig_memory_total_bytes",
        "Memory of a MIG device.",
        lambda mig: mig.memory_total_bytes,
        detail="gpu",
    ),
    _per_instance(
        "gpu_mig_sm_active_ratio",
        "As gpu_sm_active_ratio, of a MIG device.",
        lambda mig: mig.activity.sm_ratio,
        detail="gpu",
    ),
    _per_instance(
        "gpu_mig_tensor_active_ratio",
        "As gpu_tensor_active_ratio, of a MIG device.",
        lambda mig: mig.activity.tensor_ratio,
        detail="gpu",
    ),
    # The PCIe link, NVLinks and the fabric
    _value(
        "gpu_pcie_link_generation",
        "The PCIe generation now. It drops on some idle GPUs.",
        lambda gpu: gpu.pcie.generation,
    ),
    _value("gpu_pcie_link_width", "PCIe lanes in use.", lambda gpu: gpu.pcie.width),
    _detailed(
        "gpu_pcie_link_max_generation",
        "The highest PCIe generation of card and slot.",
        lambda gpu: gpu.pcie.max_generation,
    ),
    _detailed(
        "gpu_pcie_link_max_width", "The most PCIe lanes of card and slot.", lambda gpu: gpu.pcie.max_width
    ),
    _value("gpu_pcie_replays_total", "PCIe packets that were sent again.", lambda gpu: gpu.pcie.replays),
    _detailed(
        "gpu_pcie_transmit_bytes_per_second",
        "PCIe traffic from the GPU. Hopper and later.",
        lambda gpu: gpu.activity.pcie_transmit_bytes_per_second,
    ),
    _detailed(
        "gpu_pcie_receive_bytes_per_second",
        "PCIe traffic to the GPU. Hopper and later.",
        lambda gpu: gpu.activity.pcie_receive_bytes_per_second,
    ),
    _value(
        "gpu_nvlinks_active",
        "NVLinks that are up. Absent under MIG.",
        lambda gpu: gpu.nvlinks.active if gpu.nvlinks else None,
    ),
    _value("gpu_nvlink_errors_total", "Errors of every kind on all NVLinks.", _nvlink_errors),
    _value(
        "gpu_nvlink_transmit_bytes_total",
        "Payload sent on all NVLinks.",
        lambda gpu: gpu.nvlinks.transmit_bytes if gpu.nvlinks else None,
    ),
    _value(
        "gpu_nvlink_receive_bytes_total",
        "Payload received on all NVLinks.",
        lambda gpu: gpu.nvlinks.receive_bytes if gpu.nvlinks else None,
    ),
    _series("gpu_nvlink_link_up", "1 if the NVLink is up.", ("link",), _link_states, detail="nvlink"),
    _series(
        "gpu_nvlink_link_errors_total",
        "Errors on the NVLink: replay, recovery and crc; "
        "from Blackwell on recovery, failed_recovery and symbol.",
        ("link", "kind"),
        _link_errors,
        detail="nvlink",
    ),
    _value(
        "gpu_fabric_ready",
        "1 if the GPU has joined the NVSwitch fabric. Hopper and later.",
        lambda gpu: gpu.fabric.ready if gpu.fabric else None,
    ),
    _series(
        "gpu_fabric_info",
        "Always 1. GPUs with the same cluster and clique reach each other over NVLink. Only in NVLink racks.",
        ("cluster_uuid", "clique"),
        _clique,
    ),
)


def gpu_metrics(reading: GpuReading, detail: Collection[str] = ()) -> Iterable[Metric]:
    yield INFO.of(
        ((*_gpu_labels(gpu), gpu.pci_address, gpu.model, gpu.serial, gpu.vbios_version), 1)
        for gpu in reading.gpus
    )
    yield DRIVER.of([((reading.driver_version, reading.cuda_version), 1)] if reading.driver_version else [])
    yield READABLE.of((_gpu_labels(gpu), isinstance(gpu, Gpu)) for gpu in reading.every)
    for family in READINGS:
        if not family.detail or family.detail in detail:
            yield family.of_gpus(reading.gpus)


def owner_metrics(owners: Iterable[Owner], known: GpuReading) -> Iterable[Metric]:
    indexes = {gpu.uuid: str(gpu.index) for gpu in known.every if gpu.uuid}
    labels = (
        (indexes.get(owner.uuid, ""), owner.uuid, owner.namespace, owner.pod, owner.container, owner.job)
        for owner in owners
    )
    return [OWNER_INFO.of((each, 1) for each in labels)]
