"""A row for each GPU, also for one that cannot be read now."""

from typing import NamedTuple

from ringwatch.model.gpu import Gpu, UnreadableGpu
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import units
from ringwatch.web.overview.status import OK, Status, unknown, with_findings
from ringwatch.web.overview.units import ABSENT


class GpuRow(NamedTuple):
    number: int
    uuid: str
    model: str
    status: Status
    owners: tuple[str, ...]  # pods and Slurm jobs, or else processes; none if none is known
    temperature: str = ABSENT
    power: str = ABSENT
    memory: str = ABSENT
    utilization: str = ABSENT


def gpu_rows(snapshot: Snapshot) -> list[GpuRow]:
    gpus = (snapshot.readings.gpu or snapshot.known_gpus).every
    return [_row(gpu, snapshot) for gpu in sorted(gpus, key=lambda gpu: gpu.index)]


def _row(gpu: Gpu | UnreadableGpu, snapshot: Snapshot) -> GpuRow:
    def row(own: Status) -> GpuRow:
        status = with_findings(own, snapshot.findings, gpu.uuid, gpu.pci_address)
        model = gpu.model if isinstance(gpu, Gpu) else ""
        return GpuRow(gpu.index, gpu.uuid, model or ABSENT, status, _owners(gpu, snapshot))

    if snapshot.readings.gpu is None:
        return row(unknown("there is no fresh reading"))
    if isinstance(gpu, UnreadableGpu):
        return row(unknown(gpu.error))
    read, processes = row(OK), len(gpu.use.processes or ())
    unnamed = (f"{processes} process{'' if processes == 1 else 'es'}",) if processes else ()
    return read._replace(
        owners=read.owners or unnamed,
        temperature=units.celsius(gpu.temperature_celsius),
        power=units.watts(gpu.power_watts, gpu.power_limit_watts),
        memory=units.memory(gpu.use.memory_used_bytes, gpu.memory_total_bytes),
        utilization=units.percent(gpu.use.utilization_ratio),
    )


def _owners(gpu: Gpu | UnreadableGpu, snapshot: Snapshot) -> tuple[str, ...]:
    """An allocation that does not say which GPU it has may have any."""
    named = (
        str(owner) if owner.uuid else f"perhaps {owner}"
        for owner in snapshot.owners
        if owner.uuid in ("", gpu.uuid)
    )
    return tuple(dict.fromkeys(named))
