"""Xids, which the GPUs' driver logs, and SXids, which the NVSwitches' driver logs."""

from collections.abc import Iterator
from functools import partial

from ringwatch.health.rule import Facts
from ringwatch.health.rules.kernel.latch import Incident, Latch
from ringwatch.model.catalogue import kernel as causes
from ringwatch.model.device_names import device_names
from ringwatch.model.findings import Component
from ringwatch.model.kernel import EventCount, Gravity, KernelReading, Remedy, Source, XidCount
from ringwatch.model.xid_codes import RECOVERY_ACTION_CHANGED, XID_MEANINGS

TITLES = {
    "fallen_off_bus": "the GPU fell off the bus",
    "init_failed": "the driver could not start the GPU",
    "gsp_unresponsive": "the GSP firmware has stopped answering",
    "no_power": "a power cable is missing",
    "bar_invalid": "the GPU has no valid PCI address range",
}


def _xids(gravity: Gravity, facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    names = {xid.pci_address: xid.uuid for xid in kernel.xids} | device_names(facts.parts)
    for event in kernel.events_of(Source.NVIDIA):
        if event.gravity is gravity and event.pci_address:
            yield Incident(names.get(event.pci_address, ""), _title(event), event)


def _gpu_resets(_facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    return ((repair.pci_address, repair.sequence) for repair in kernel.repairs_of(Source.NVIDIA))


def _ends_of_warnings(facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    yield from _gpu_resets(facts, kernel)
    for repair in kernel.repairs_of(Source.NVIDIA, Remedy.ACTION_ENDED):
        yield f"{repair.pci_address}: Xid {RECOVERY_ACTION_CHANGED} ", repair.sequence


def _sxids(gravity: Gravity, _facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    for event in kernel.events_of(Source.NVSWITCH):
        if event.gravity is gravity:
            yield Incident("", f"SXid {event.event}", event)


def board_resets(facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    """The switches are reset only together with all of the GPUs."""
    resets = dict(_gpu_resets(facts, kernel))
    if "" in resets:
        yield "", resets[""]
    gpus = [part.pci_address for part in facts.parts_of(Component.GPU)]
    if gpus and all(gpu in resets for gpu in gpus):
        yield "", min(resets[gpu] for gpu in gpus)


def _title(event: EventCount) -> str:
    if not isinstance(event, XidCount):
        return TITLES[event.event]
    meaning = XID_MEANINGS.get(event.code)
    return f"Xid {event.code} ({meaning})" if meaning else f"Xid {event.code}"


RULES = [
    Latch(causes.XID_FATAL, partial(_xids, Gravity.FATAL), _gpu_resets).rule(),
    Latch(
        causes.XID_WARNING, partial(_xids, Gravity.WARNING), _ends_of_warnings, causes.WARNING_SECONDS
    ).rule(),
    Latch(causes.SXID_FATAL, partial(_sxids, Gravity.FATAL), board_resets).rule(),
    Latch(causes.SXID_WARNING, partial(_sxids, Gravity.WARNING), board_resets, causes.WARNING_SECONDS).rule(),
]
