"""The GPUs' readings under the names, labels and units of dcgm-exporter, up to its release 4.8.

The fields are dcgm-exporter's default set, and those that sites often add.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from prometheus_client.core import Metric

from ringwatch.model.gpu import Activity, Gpu, GpuReading, MigInstance
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.kernel import XID_MEANINGS, KernelReading
from ringwatch.model.node import Owner
from ringwatch.model.snapshot import Snapshot

MHZ, MIB, PERCENT, MILLI = 1e6, 1 << 20, 0.01, 0.001


Labels = dict[str, str]
Subject = tuple[Gpu, MigInstance | None, Labels]


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    is_counter: bool = False


@dataclass(frozen=True, kw_only=True)
class Reading(Field):
    value: Callable[[Gpu, MigInstance | None], float | None]


def _in(unit: float, value: float | None) -> int | None:
    return None if value is None else round(value / unit)


def _device(name: str, text: str, value: Callable[[Gpu], float | None]) -> Reading:
    """Declare a field of the whole GPU. Under MIG, each instance repeats its GPU's value."""
    return Reading(f"DCGM_FI_DEV_{name}", text, value=lambda gpu, _: value(gpu))


def _counter(name: str, text: str, value: Callable[[Gpu], float | None]) -> Reading:
    return replace(_device(name, text, value), is_counter=True)


def _profile(name: str, text: str, value: Callable[[Activity], float | None]) -> Reading:
    return Reading(
        f"DCGM_FI_PROF_{name}",
        f"{text} Hopper and later.",
        value=lambda gpu, mig: value((mig or gpu).activity),
    )


def _used(gpu: Gpu, mig: MigInstance | None) -> int | None:
    return mig.memory_used_bytes if mig else gpu.use.memory_used_bytes


def _free(gpu: Gpu, mig: MigInstance | None) -> int | None:
    holder = mig or gpu
    total, reserved, used = holder.memory_total_bytes, holder.memory_reserved_bytes, _used(gpu, mig)
    return None if total is None or reserved is None or used is None else total - reserved - used


def _memory(name: str, text: str, value: Callable[[Gpu, MigInstance | None], int | None]) -> Reading:
    return Reading(
        f"DCGM_FI_DEV_FB_{name}", f"{text}, in MiB.", value=lambda gpu, mig: _in(MIB, value(gpu, mig))
    )


def _nvlink_errors(name: str, words: str, kind: str) -> Reading:
    return _counter(
        f"NVLINK_{name}_ERROR_COUNT_TOTAL",
        f"{words} on all NVLinks.",
        lambda gpu: gpu.nvlinks.errors.get(kind) if gpu.nvlinks else None,
    )


READINGS = (
    _device("SM_CLOCK", "The multiprocessors' clock, in MHz.", lambda gpu: _in(MHZ, gpu.sm_clock_hertz)),
    _device("MEM_CLOCK", "The memory's clock, in MHz.", lambda gpu: _in(MHZ, gpu.memory_clock_hertz)),
    _device("GPU_TEMP", "Temperature of the die, in °C.", lambda gpu: gpu.temperature_celsius),
    _device("MEMORY_TEMP", "Temperature of the memory, in °C.", lambda gpu: gpu.memory_temperature_celsius),
    _device("POWER_USAGE", "Power that the board draws, in W.", lambda gpu: gpu.power_watts),
    _counter("TOTAL_ENERGY_CONSUMPTION", "Energy used, in mJ.", lambda gpu: _in(MILLI, gpu.energy_joules)),
    _device(
        "GPU_UTIL", "Time in which a kernel ran, in %.", lambda gpu: _in(PERCENT, gpu.use.utilization_ratio)
    ),
    _device(
        "MEM_COPY_UTIL",
        "Time in which memory was read or written, in %.",
        lambda gpu: _in(PERCENT, gpu.memory_utilization_ratio),
    ),
    _device(
        "ENC_UTIL", "Use of the encoders, in %.", lambda gpu: _in(PERCENT, gpu.encoder_utilization_ratio)
    ),
    _device(
        "DEC_UTIL", "Use of the decoders, in %.", lambda gpu: _in(PERCENT, gpu.decoder_utilization_ratio)
    ),
    _memory("USED", "Memory in use", _used),
    _memory("FREE", "Free memory", _free),
    _memory(
        "RESERVED", "The driver's reserve of memory", lambda gpu, mig: (mig or gpu).memory_reserved_bytes
    ),
    _counter(
        "ECC_SBE_VOL_TOTAL", "Corrected errors since the reset.", lambda gpu: gpu.memory.corrected_errors
    ),
    _counter(
        "ECC_DBE_VOL_TOTAL", "Uncorrected errors since the reset.", lambda gpu: gpu.memory.uncorrected_errors
    ),
    _counter(
        "CORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for corrected errors.",
        lambda gpu: gpu.memory.corrected_rows,
    ),
    _counter(
        "UNCORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for uncorrected errors.",
        lambda gpu: gpu.memory.uncorrected_rows,
    ),
    _device("ROW_REMAP_FAILURE", "1 if a row could not be remapped.", lambda gpu: gpu.memory.remap_failed),
    _counter("PCIE_REPLAY_COUNTER", "PCIe packets that were sent again.", lambda gpu: gpu.pcie.replays),
    _device(
        "NVLINK_BANDWIDTH_TOTAL",
        "Payload on all NVLinks, both ways. A rate, in 1,000 KiB a second.",
        lambda gpu: _in(1000 * 1024, gpu.nvlinks.bytes_per_second if gpu.nvlinks else None),
    ),
    _nvlink_errors("CRC_FLIT", "CRC errors", "crc"),
    _nvlink_errors("REPLAY", "Replays", "replay"),
    _nvlink_errors("RECOVERY", "Recoveries", "recovery"),
    _profile("GR_ENGINE_ACTIVE", "Share of time in which the GPU had work.", lambda gpm: gpm.engine_ratio),
    _profile("SM_ACTIVE", "Share of time in which a multiprocessor had work.", lambda gpm: gpm.sm_ratio),
    _profile("SM_OCCUPANCY", "Resident warps, as a share of the most.", lambda gpm: gpm.occupancy_ratio),
    _profile(
        "PIPE_TENSOR_ACTIVE", "Share of time in which tensor cores worked.", lambda gpm: gpm.tensor_ratio
    ),
    _profile("DRAM_ACTIVE", "Share of the memory's bandwidth in use.", lambda gpm: gpm.dram_ratio),
    _profile("PCIE_TX_BYTES", "PCIe bytes sent a second.", lambda gpm: gpm.pcie_transmit_bytes_per_second),
    _profile("PCIE_RX_BYTES", "PCIe bytes received a second.", lambda gpm: gpm.pcie_receive_bytes_per_second),
)
XID_ERRORS = Field("DCGM_FI_DEV_XID_ERRORS", "The last Xid in this boot's kernel log, or 0.")
FIELDS = (*READINGS, XID_ERRORS)


class DcgmInputs(NamedTuple):
    """The parts of a snapshot that these metrics depend on."""

    node: str
    gpus: Sequence[Gpu]  # none without a fresh reading
    known_gpus: GpuReading
    kernel: KernelReading | None
    owners: Sequence[Owner]
    parts: Sequence[DeviceIdentity]

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        gpus, kernel = snapshot.readings.gpus, snapshot.readings.kmsg
        return cls(snapshot.node, gpus, snapshot.known_gpus, kernel, snapshot.owners, snapshot.parts)


def dcgm_metrics(inputs: DcgmInputs) -> Iterable[Metric]:
    subjects = list(_subjects(inputs, inputs.gpus))
    for field in READINGS:
        yield _metric(field, ((labels, field.value(gpu, mig)) for gpu, mig, labels in subjects))
    if kernel := inputs.kernel:
        yield _metric(XID_ERRORS, _last_xids(inputs, kernel))


def _metric(field: Field, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    # The client library would rename a counter to end in _total.
    metric = Metric(field.name, field.help, "unknown" if field.is_counter else "gauge")
    for labels, value in samples:
        if value is not None:
            metric.add_sample(field.name, labels, value)
    return metric


def _subjects(inputs: DcgmInputs, gpus: Iterable[Gpu]) -> Iterator[Subject]:
    """Yield what has a series of its own: each GPU, or under MIG each of its GPU instances."""
    for gpu in gpus:
        domain, _, rest = gpu.pci_address.upper().partition(":")
        labels = {
            "gpu": str(gpu.index),
            "UUID": gpu.uuid,
            "pci_bus_id": f"{domain:0>8}:{rest}" if rest else "",
            "device": f"nvidia{gpu.index}",
            "modelName": gpu.model,
            "Hostname": inputs.node,
            "hostname": inputs.node,  # its spelling from 4.8.3 on
            "DCGM_FI_DRIVER_VERSION": inputs.known_gpus.driver_version,
        }
        if not gpu.mig_instances:
            yield gpu, None, labels | _owner_labels(inputs.owners, gpu.uuid)
        for number, mig in {each.gpu_instance: each for each in gpu.mig_instances}.items():
            # A profile such as 1c.3g.40gb names a compute instance within the GPU instance 3g.40gb.
            instance = {"GPU_I_PROFILE": mig.profile.rpartition("c.")[2], "GPU_I_ID": str(number)}
            yield gpu, mig, labels | instance  # owners are known by GPU, so none can be given to an instance


def _owner_labels(owners: Sequence[Owner], uuid: str) -> Labels:
    """Name one owner only, even of a shared GPU, so that a sum counts the GPU once."""
    owner = min((each for each in owners if each.uuid == uuid), default=Owner())
    labels = {
        "namespace": owner.namespace,
        "pod": owner.pod,
        "container": owner.container,
        "hpc_job": owner.job,
    }
    return {name: value for name, value in labels.items() if value}


def _last_xids(inputs: DcgmInputs, kernel: KernelReading) -> Iterator[tuple[Labels, int]]:
    """Yield each GPU's last Xid, from the last good reading: Xids matter most when NVML hangs."""
    known = inputs.known_gpus
    models = {part.device: part.model for part in inputs.parts}
    lost = [
        Gpu(index=gpu.index, uuid=gpu.uuid, pci_address=gpu.pci_address, model=models.get(gpu.uuid, ""))
        for gpu in known.unreadable
        if gpu.uuid
    ]
    latest = {xid.pci_address: xid.code for xid in sorted(kernel.xids, key=lambda xid: xid.last_seen)}
    for gpu, _, labels in _subjects(inputs, (*known.gpus, *lost)):
        code = latest.get(gpu.pci_address, 0)
        meaning = XID_MEANINGS.get(code, "Unknown Error") if code else "No Error"
        yield labels | {"err_code": str(code), "err_msg": meaning}, code
