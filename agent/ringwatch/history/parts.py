"""Tracks parts by serial number: which were changed, how often each failed, and when to replace one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from ringwatch.model.catalogue import CATALOGUE, bus, gpu, kernel, network, ring
from ringwatch.model.findings import Component, Finding
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.history import Event, EventKind, PartFaults
from ringwatch.model.kernel import NVLINK_5_ERRORS
from ringwatch.model.snapshot import Snapshot

NOUNS = {Component.GPU: "GPU", Component.RDMA: "card"}


def serial_of(part: DeviceIdentity) -> str:
    """Return the ID of the part on any node: its serial number, or for a cloud's GPU without one its UUID."""
    has_serial = part.serial.strip("0 ") not in ("", "N/A")
    return part.serial if has_serial else part.device if part.component is Component.GPU else ""


def serial_at(parts: Sequence[DeviceIdentity], device: str) -> str:
    """Return the serial number behind a device's name or PCI address. An interface has its card's."""
    addresses = {each.pci_address for each in parts if device in (each.device, each.pci_address)} - {""}
    return next(filter(None, (serial_of(each) for each in parts if each.pci_address in addresses)), "")


def changed_parts(
    known: Sequence[DeviceIdentity], present: Iterable[DeviceIdentity]
) -> tuple[tuple[DeviceIdentity, ...], list[Event]]:
    """Return the latest part in each slot, and an event for each that is new there."""
    before = {each.pci_address: each for each in known}
    now = {each.pci_address: each for each in present if each.pci_address and serial_of(each)}
    kept, events = before | now, []
    for address, part in now.items():
        old = before.get(address)
        if old and _is_same(old, part):
            continue
        origins = [each.pci_address for each in known if _is_same(each, part)]
        if left := [each for each in origins if each not in now or not _is_same(now[each], part)]:
            how = f"has moved from {left[0]} to {address}"
            if left[0] not in now:
                kept.pop(left[0], None)
        elif old:
            how = f"has replaced {serial_of(old)} at {address}"
        elif not origins and any(each.component is part.component for each in known):
            how = f"is new at {address}"
        else:
            continue
        text = f"the {NOUNS.get(part.component, 'part')} {serial_of(part)} {how}"
        events.append(Event(kind=EventKind.PART, text=text, device=part.device, serial=serial_of(part)))
    return tuple(kept.values()), events


def _is_same(one: DeviceIdentity, other: DeviceIdentity) -> bool:
    if one.component is not other.component:
        return False
    return one.device == other.device if one.component is Component.GPU else one.serial == other.serial


# What counts against a part. Settings, heat, switches and jobs do not.
PART_FAULTS = {
    cause.name
    for cause in (
        *(kernel.XID_FATAL, kernel.PCIE_ERRORS, kernel.NIC_FIRMWARE_FAULT, kernel.NIC_MODULE_FAULT),
        *(gpu.GPU_LOST, gpu.GPU_ECC_UNCORRECTABLE, gpu.GPU_ECC_STORM, gpu.GPU_REMAP_FAILED),
        *(gpu.GPU_RESET_REQUIRED, gpu.GPU_PCIE_REPLAYS, gpu.NVLINK_DOWN, gpu.NVLINK_ERRORS),
        *(bus.NIC_DEAD, network.NIC_HEALTH_ERROR, network.PORT_ERRORS),
        *(ring.LINK_DOWN, ring.LINK_CORRUPT, ring.LINK_FLAKY, ring.LOCAL_RING_FAILED),
    )
}


def part_faults(events: Iterable[Event]) -> list[PartFaults]:
    """Count each part's faults. Findings that overlap in time are one fault."""
    by_serial = defaultdict(list)
    for event in events:
        if event.kind == EventKind.FINDING and event.serial and event.cause in PART_FAULTS:
            is_the_leafs = event.shared and CATALOGUE[event.cause].component is not Component.GPU
            if not is_the_leafs:
                by_serial[event.serial].append(event)
    return [
        PartFaults(
            serial=serial,
            device=starts[-1].device,
            faults=sum(_fault_counts(starts)),
            causes=tuple(dict.fromkeys(each.cause for each in starts)),
            last=max(each.since or each.time for each in starts),
        )
        for serial, starts in by_serial.items()
    ]


def _fault_counts(starts: Iterable[Event]) -> list[int]:
    """Group the findings that overlap, and return how often each group flapped."""
    counts: list[int] = []
    end = -math.inf
    for start in sorted(starts, key=lambda each: each.time):
        if start.time > end:
            counts.append(0)
        counts[-1] = max(counts[-1], start.count)
        end = max(end, math.inf if start.until is None else start.until)
    return counts


RELAPSE_WINDOW = 90 * 86400
MAX_PARTS_AT_ONCE = 2  # If more fail alike, the cause is what they share: the board, the power or the driver.
REPORT = "Drain the node, run `nvidia-bug-report.sh` for the vendor, and have"
REPLACE_GPU = f"{REPORT} the GPU {{}} replaced."
REPLACE_GPU_OR_BOARD = f"{REPORT} the GPU {{}}, its NVLink bridge or its baseboard replaced."
REPLACE_UNLESS_DRIVER = (
    "A driver can cause this too, so check that other nodes run the same one without it. If they do, run "
    "`nvidia-bug-report.sh` for the vendor, and have the GPU {} replaced. Keep the node drained."
)
REPLACE_CARD = "Drain the node. If the card has its peers' firmware, have the card {} replaced."
UNLESS_POWER_CYCLED = "If the reboot did not cut the power, do that first. Otherwise "
# The advice for a fault that is back after a reboot, by its cause.
ESCALATIONS = {
    gpu.GPU_ECC_UNCORRECTABLE.name: REPLACE_GPU,
    gpu.GPU_ECC_STORM.name: REPLACE_GPU.replace("Drain the node", "When the job ends, drain the node"),
    gpu.GPU_LOST.name: f"{UNLESS_POWER_CYCLED}keep the node drained, and have the GPU {{}} replaced.",
    gpu.NVLINK_DOWN.name: REPLACE_GPU_OR_BOARD,
    gpu.NVLINK_ERRORS.name: REPLACE_GPU_OR_BOARD,
    bus.NIC_DEAD.name: f"{UNLESS_POWER_CYCLED}keep the node drained, and have the card {{}} replaced.",
    kernel.NIC_FIRMWARE_FAULT.name: REPLACE_CARD,
}
# For `xid_fatal`, the same Xid must be back. Four fatal Xids are left out. In NVIDIA's catalogue, 54 is a
# power cable, 155 is software, 156 needs only a reset, and 154 follows from other Xids.
XID_ESCALATIONS = {
    **dict.fromkeys((48, 64, 79, 95, 140, 143, 171, 172), REPLACE_GPU),
    **dict.fromkeys((74, 136, *NVLINK_5_ERRORS), REPLACE_GPU_OR_BOARD),
    **dict.fromkeys((46, 62, 110, 119, 120, 151, 158, 167, 169, 173), REPLACE_UNLESS_DRIVER),
}


def can_escalate(finding: Finding) -> bool:
    is_listed = finding.cause in ESCALATIONS or finding.cause == kernel.XID_FATAL.name
    return is_listed and finding.severity is CATALOGUE[finding.cause].severity


def escalated_fixes(
    snapshot: Snapshot, parts: Sequence[DeviceIdentity], events: Sequence[Event], boot: str
) -> dict[tuple[str, str], str]:
    """Return the advice to replace each part whose fault a reboot has not cured, by cause and place."""
    fixes: dict[tuple[str, str], str] = {}
    serials = defaultdict(set)
    for finding in filter(can_escalate, snapshot.findings):
        serial = serial_at(parts, finding.device)
        # Until its collector has read, a part that was lost before the reboot may well be back.
        is_read = snapshot.readings.gpu if finding.component is Component.GPU else snapshot.readings.rdma
        if not serial or (not is_read and finding.cause in (gpu.GPU_LOST.name, bus.NIC_DEAD.name)):
            continue
        of_part = [each for each in events if each.serial == serial and each.severity is finding.severity]
        for earlier, advice in _relapses(finding, of_part, boot):
            is_recent = earlier.is_open or snapshot.time - (earlier.until or earlier.time) < RELAPSE_WINDOW
            if is_recent and (advice == REPLACE_GPU or finding not in snapshot.fitness.shared):
                day = f"{datetime.fromtimestamp(earlier.time, UTC):%F}"
                history = f"This part had the same fault on {day}, and a reboot has not cured it."
                fixes.setdefault((finding.cause, finding.place), f"{history} {advice.format(serial)}")
                serials[finding.cause].add(serial)
    return {key: fix for key, fix in fixes.items() if len(serials[key[0]]) <= MAX_PARTS_AT_ONCE}


def _relapses(finding: Finding, of_part: Sequence[Event], boot: str) -> Iterator[tuple[Event, str]]:
    """Yield each time that the part had this fault in an earlier boot, with the advice."""
    earlier = [each for each in of_part if each.boot != boot]
    if finding.cause != kernel.XID_FATAL.name:
        starts = (each for each in earlier if (each.kind, each.cause) == (EventKind.FINDING, finding.cause))
        yield from ((each, ESCALATIONS[finding.cause]) for each in starts)
        return
    again = {each.cause for each in of_part if each.boot == boot}
    for code, advice in XID_ESCALATIONS.items():
        if f"xid_{code}" in again:
            yield from ((each, advice) for each in earlier if each.cause == f"xid_{code}")
