"""PCIe errors on the way to a GPU or an RDMA card. Those of disks and other devices are only counted."""

from collections.abc import Iterator
from functools import partial

from ringwatch.health.rule import Facts, Past, Rule, Values, Verdicts
from ringwatch.health.rules.kernel.latch import Incident, Latch
from ringwatch.model.catalogue import kernel as causes
from ringwatch.model.device_names import component_of, device_names
from ringwatch.model.findings import Component, Severity
from ringwatch.model.kernel import Gravity, KernelReading, Source

WINDOW_SECONDS, MOST_CORRECTED = 600, 100
TITLES = {
    Gravity.FATAL: "fatal PCIe error",
    Gravity.WARNING: "uncorrected PCIe error",
    Gravity.HARMLESS: "corrected PCIe errors",
}
EVENT_TITLES = {
    "contained": "the PCIe port took its link down to contain an error",
    "reset_failed": "the PCIe link did not come back from a reset",
    "recovery_failed": "the kernel could not recover from a PCIe error",
    "not_ready": "the device did not come back from a reset",
}


def _paths(facts: Facts) -> list[tuple[str, ...]]:
    pci = facts.readings.pci
    return [(*device.bridges, device.address) for device in pci.devices] if pci else []


def _incidents(gravity: Gravity, facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    """An error of a bridge belongs to the device below it, or to the node if there are several."""
    events = [event for event in kernel.events_of(Source.AER) if event.gravity is gravity]
    if not events:
        return
    names = device_names(part for part in facts.parts if part.component is not Component.NETDEV)
    paths = _paths(facts)
    for event in events:
        title = EVENT_TITLES.get(event.event, TITLES[gravity])
        below = {names.get(path[-1], "") for path in paths if event.pci_address in path}
        if event.pci_address in names:
            yield Incident(names[event.pci_address], title, event)
        elif below:
            yield Incident(below.pop() if len(below) == 1 else "", title, event)


def _recoveries(facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    """The kernel logs a recovery under the bridge that it reset."""
    for repair in kernel.repairs_of(Source.AER):
        for path in _paths(facts):
            if repair.pci_address in path:
                yield from ((address, repair.sequence) for address in path[path.index(repair.pci_address) :])


_FATAL = Latch(
    causes.PCIE_ERRORS, partial(_incidents, Gravity.FATAL), _recoveries, severity=Severity.CRITICAL
)
_UNCORRECTED = Latch(causes.PCIE_ERRORS, partial(_incidents, Gravity.WARNING), lasts=causes.WARNING_SECONDS)


def _peaks(facts: Facts) -> Values:
    yield from _FATAL.peaks(facts)
    yield from _UNCORRECTED.peaks(facts)


def _count_corrected(facts: Facts) -> Values:
    for incident in _incidents(Gravity.HARMLESS, facts, facts.readings.kmsg) if facts.readings.kmsg else ():
        yield (incident.device, incident.event.pci_address), incident.event.count


def _check(facts: Facts, past: Past) -> Verdicts:
    yield from _FATAL.check(facts, past)
    yield from _UNCORRECTED.check(facts, past)
    for (device, address), rise in past.rises.items():
        if rise.amount >= MOST_CORRECTED:
            yield causes.PCIE_ERRORS.found(
                f"{address}: {rise.amount:.0f} {TITLES[Gravity.HARMLESS]} in {rise.seconds:.0f} s",
                device,
                component=component_of(facts.parts, device),
            )


RULE = Rule(causes.PCIE_ERRORS, _check, _peaks, _count_corrected, WINDOW_SECONDS, "kmsg")
