"""The checks of the machine itself: the agent's health rules, run once."""

from collections.abc import Iterator, Sequence
from types import ModuleType

from ringwatch.config.settings import Settings
from ringwatch.doctor.check import CheckResult, judged, no_answer, not_checked
from ringwatch.health.monitor import HealthMonitor
from ringwatch.model.catalogue import bus, drift, gpu, kernel, network
from ringwatch.model.catalogue.job import CUDA_DRIVER_MISMATCH
from ringwatch.model.catalogue.node import GPU_UNUSABLE
from ringwatch.model.findings import Cause, Finding, Severity
from ringwatch.model.gpu import GpuReading
from ringwatch.model.snapshot import CollectorStatus, Readings
from ringwatch.model.text import counted
from ringwatch.topology import inventory
from ringwatch.topology.rail_table import config_of
from ringwatch.topology.rails import find_rails

GPUS, KERNEL, BUS, LINKS, GPUDIRECT = "GPUs", "Kernel log", "PCI bus", "Links", "GPUDirect"
NO_ADDRESS = "0.0.0.0"  # an agent passes its own, to find its management interface
VERSION_MISMATCH = "version mismatch"  # in NVML's words
ACCESS_ERRORS = ("NVML does not work", "NVML lists none", "NVML can open none")


def node_checks(
    settings: Settings,
    monitor: HealthMonitor,
    readings: Readings,
    statuses: Sequence[CollectorStatus],
    nccl_version: str,
) -> Iterator[CheckResult]:
    """Run the health rules once, and sort their findings into checks."""
    nics = inventory.updated_nics((), readings, keep_virtual=bool(settings.rails))
    config = config_of(readings, find_rails(settings.rails, nics, readings, NO_ADDRESS), nccl_version)
    monitor.look(readings, collectors=statuses, nics=nics, rails=(), config=config, peers={})
    symptoms = monitor.symptoms()
    by_name = {status.name: status for status in statuses}
    of_gpudirect = [
        each for each in symptoms if each.cause in (bus.GPUDIRECT_MISSING.name, bus.ACS_ENABLED.name)
    ]

    def findings_in(part: ModuleType) -> list[Finding]:
        names = {cause.name for cause in vars(part).values() if isinstance(cause, Cause)}
        return [each for each in symptoms if each.cause in names and each not in of_gpudirect]

    yield _gpus(readings.gpu, by_name.get("gpu"), findings_in(gpu))
    yield _kernel_log(by_name.get("kmsg"), findings_in(kernel))
    yield _bus(readings, by_name.get("pci"), findings_in(bus))
    yield _links(readings, [by_name["rdma"], by_name["netdev"]], findings_in(network))
    yield _gpudirect(readings, of_gpudirect)
    if unexpected := findings_in(drift):
        yield judged("Expected hardware", "by the setting `expect`", unexpected)
    yield not_checked("Error rates", "they take more than one look; use `ringwatch run`")


def _gpus(reading: GpuReading | None, status: CollectorStatus | None, findings: list[Finding]) -> CheckResult:
    if status is None:
        return not_checked(GPUS, "the gpu collector is turned off")
    if reading is None:
        if VERSION_MISMATCH in status.error.lower():
            findings = [*findings, CUDA_DRIVER_MISMATCH.found(status.error)]
        elif any(words in status.error for words in ACCESS_ERRORS):
            findings = [*findings, GPU_UNUSABLE.found(status.error)]
        return judged(GPUS, "none can be read", findings) if findings else _unread(GPUS, status)
    # A job's cgroup or container hides the GPUs that are not its own, which the agent would warn of.
    hidden = gpu.GPU_LOST.name, Severity.WARNING, ""
    findings = [each for each in findings if (each.cause, each.severity, each.device) != hidden]
    if not reading.every and not findings:
        return not_checked(GPUS, "this machine has no NVIDIA GPU")
    models = " and ".join(dict.fromkeys(each.model for each in reading.gpus))
    detail = (
        f"{len(reading.gpus)} {models}, driver {reading.driver_version}" if models else "none can be read"
    )
    detail += "".join(f"; GPU {each.index} cannot be opened: {each.error}" for each in reading.unreadable)
    detail += f"; {len(reading.unlisted)} more cannot be seen from here" if reading.unlisted else ""
    return judged(GPUS, detail, findings)


def _kernel_log(status: CollectorStatus | None, findings: list[Finding]) -> CheckResult:
    if status is None:
        return not_checked(KERNEL, "the kmsg collector is turned off")
    if not status.success:
        return not_checked(KERNEL, status.error)
    return judged(KERNEL, "read for Xids and for errors of cards and the bus", findings)


def _bus(readings: Readings, status: CollectorStatus | None, findings: list[Finding]) -> CheckResult:
    if status is None:
        return not_checked(BUS, "the pci collector is turned off")
    if readings.pci is None:
        return _unread(BUS, status)
    if not readings.pci.devices:
        return not_checked(BUS, "it has no GPU or RDMA card")
    cards = counted(len(readings.pci.cards), "RDMA card")
    return judged(BUS, f"{counted(len(readings.pci.gpus), 'GPU')} and {cards}", findings)


def _links(readings: Readings, statuses: list[CollectorStatus], findings: list[Finding]) -> CheckResult:
    if not findings and (failed := [each for each in statuses if not each.success]):
        return _unread(LINKS, failed[0])
    ports = readings.ports
    interfaces = readings.interfaces
    detail = f"{sum(each.up for each in interfaces)} of {counted(len(interfaces), 'interface')} up"
    if ports:
        detail += f", and {sum(bool(port.up) for port in ports)} of {counted(len(ports), 'RDMA port')}"
    return judged(LINKS, detail, findings)


def _gpudirect(readings: Readings, findings: list[Finding]) -> CheckResult:
    pci = readings.pci
    if findings:
        return judged(GPUDIRECT, "drivers and ACS", findings)
    if not (pci and pci.gpus and pci.cards):
        return not_checked(GPUDIRECT, "it takes a GPU and an RDMA card")
    if not pci.gpudirect:
        return not_checked(GPUDIRECT, "sysfs shows neither a peer memory module nor DMA-BUF")
    unread = any(card.redirecting_bridges is None for card in pci.cards)
    return judged(GPUDIRECT, "the drivers allow it" + ("; ACS is unread, which takes root" if unread else ""))


def _unread(name: str, status: CollectorStatus) -> CheckResult:
    is_waiting = status.duration_seconds is None
    return no_answer(name, f"the {status.name} driver gave no answer in time" if is_waiting else status.error)
