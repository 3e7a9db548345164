"""The rules on the kernel log."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.health.rule import Facts, Key, Rule, RuleHistory, Values, Verdicts
from ringwatch.model.catalogue import kernel as causes
from ringwatch.model.catalogue.kernel import WARNING_SECONDS
from ringwatch.model.findings import Cause, Component, Finding, Severity
from ringwatch.model.health import component_of, device_names
from ringwatch.model.kernel import (
    RECOVERY_ACTION_CHANGED,
    XID_MEANINGS,
    EventCount,
    Gravity,
    KernelReading,
    Remedy,
    Source,
    Unattributed,
    XidCount,
)
from ringwatch.model.network import Interface, RdmaPort
from ringwatch.model.text import first_few

MAX_QUOTED = 3

NVIDIA_TITLES = {
    "fallen_off_bus": "the GPU fell off the bus",
    "init_failed": "the driver could not start the GPU",
    "gsp_unresponsive": "the GSP firmware has stopped answering",
    "no_power": "a power cable is missing",
    "bar_invalid": "the GPU has no valid PCI address range",
}

UNATTRIBUTED_TITLES = {
    Unattributed.NVLINK_FAILED: "the driver logged an NVLink failure",
    Unattributed.FABRIC_OUT_OF_SYNC: "the driver and the fabric manager are out of sync",
    Unattributed.DRIVER_FAILED: "the driver logged a failure that needs a reset or a reboot",
}
FIX = (
    "The line names no GPU. Run `ringwatch doctor` on the idle node, and read the kernel log around it. "
    "If jobs fail or the line returns, drain the node and reboot it."
)

# Yields the UUID of each GPU in which NVML shows the failure, and what it shows.
Witness = Callable[[Facts], Iterator[tuple[str, str]]]

COMMAND_TIMED_OUT = "a firmware command timed out"
BAD_MODULE = "transceiver or cable error"
FIRMWARE = {"firmware_fault": "the firmware failed", "command_timeout": COMMAND_TIMED_OUT}
DELAYS = {"command_delayed": "a firmware command waited too long for its turn"}
MODULE = {"module_error": BAD_MODULE, "high_temperature": "the card is too hot"}
TX_TIMEOUT = {"tx_timeout": "a send queue was stuck"}

REPEAT_SECONDS, REPEATS = 600, 2

WINDOW_SECONDS, MAX_CORRECTED = 600, 100
AER_TITLES = {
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


# MERGED: Makes a rule whose findings outlast the log lines that raised them.
# MERGED:
# MERGED: The log is a ring, so after a restart a line may be gone. The rule's peaks therefore keep the number of each
# MERGED: event's latest record, and of each repair. An event holds while its number is above that of its repair, and
# MERGED: above the one that `ringwatch clear` dismissed.


class Incident(NamedTuple):
    device: str
    title: str
    event: EventCount

    @property
    def subject(self) -> str:
        """What it is known by, since a device's name can come late, or change."""
        return f"{self.event.pci_address}: {self.title}" if self.event.pci_address else self.title


class LatchPoint(NamedTuple):
    sequence: float
    device: str
    subject: str
    time: float


@dataclass(frozen=True)
class Latch:
    cause: Cause
    incidents: Callable[[Facts, KernelReading], Iterable[Incident]]
    # Each is a record's number, and how the subjects start that were over by then.
    repairs: Callable[[Facts, KernelReading], Iterable[tuple[str, int]]] = lambda *_: ()
    lasts: float = math.inf  # seconds after the latest record
    severity: Severity | None = None  # a rule may have a latch for each

    def rule(self) -> Rule:
        return Rule(self.cause, self.check, self.peaks)

    def peaks(self, facts: Facts) -> Values:
        if (kernel := facts.readings.kmsg) is None:
            return
        for incident in self.incidents(facts, kernel):
            yield (incident.device, self._name("record", incident.subject)), incident.event.sequence
            yield (incident.device, self._name("time", incident.subject)), incident.event.last_seen
        for start, sequence in self.repairs(facts, kernel):
            yield ("", self._name("repair", start)), sequence

    def check(self, facts: Facts, history: RuleHistory) -> Verdicts:
        kernel = facts.readings.kmsg
        logged = {each.subject: each for each in self.incidents(facts, kernel)} if kernel else {}
        names = {(each.device, subject) for subject, each in logged.items() if each.device}
        by_device = defaultdict(list)
        for mark in self._open(facts, history, names):
            by_device[mark.device].append(mark)
        for device, marks in by_device.items():
            yield self._finding(facts, device, sorted(marks), logged)

    def _name(self, kind: str, subject: str = "") -> str:
        return f"{self.severity or self.cause.severity} {kind} {subject}"

    def _open(self, facts: Facts, history: RuleHistory, names: set[Key]) -> Iterator[LatchPoint]:
        record = self._name("record")
        dismissed = _highest(record, history.dismissed)
        times = _highest(self._name("time"), history.peaks)
        repairs = _highest(self._name("repair"), history.dismissed, history.peaks)
        marks = [
            LatchPoint(sequence, device, subject, times.get(subject, 0))
            for (device, name), sequence in history.peaks.items()
            if (subject := name.removeprefix(record)) != name
        ]
        # One for each subject: the latest, under the device's present name, or else under any name.
        marks.sort(key=lambda mark: (mark.sequence, (mark.device, mark.subject) in names, mark.device))
        for subject, mark in {mark.subject: mark for mark in marks}.items():
            ends = [sequence for start, sequence in repairs.items() if subject.startswith(start)]
            is_over = mark.sequence <= max([dismissed.get(subject, -1), *ends])
            if not is_over and facts.time - mark.time < self.lasts:
                yield mark

    def _finding(
        self, facts: Facts, device: str, marks: list[LatchPoint], logged: Mapping[str, Incident]
    ) -> Finding:
        """The earliest come first: the rest tend to follow from them."""
        quotes = [_quote(mark, logged.get(mark.subject)) for mark in marks]
        return self.cause.found(
            first_few(quotes, MAX_QUOTED, sentences=True),
            device,
            severity=self.severity,
            component=component_of(facts.parts, device),
        )


def _highest(kind: str, *peaks: Mapping[Key, float]) -> dict[str, float]:
    """The peaks of one kind by subject, under whichever device."""
    highest: dict[str, float] = {}
    for (_, name), value in (item for each in peaks for item in each.items()):
        if name.startswith(kind):
            subject = name.removeprefix(kind)
            highest[subject] = max(value, highest.get(subject, value))
    return highest


def _quote(mark: LatchPoint, incident: Incident | None) -> str:
    when = f"at {datetime.fromtimestamp(mark.time, UTC):%F %T} UTC"
    if incident is None:
        return f"{mark.subject}, {when}"
    times = "" if incident.event.count == 1 else f"{incident.event.count} times, last "
    return f'{mark.subject}, {times}{when}: "{incident.event.text}"'


# MERGED: Xids, which the GPUs' driver logs, and SXids, which the NVSwitches' driver logs.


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
        return NVIDIA_TITLES[event.event]
    meaning = XID_MEANINGS.get(event.code)
    return f"Xid {event.code} ({meaning})" if meaning else f"Xid {event.code}"


NVIDIA_RULES = [
    Latch(causes.XID_FATAL, partial(_xids, Gravity.FATAL), _gpu_resets).rule(),
    Latch(
        causes.XID_WARNING, partial(_xids, Gravity.WARNING), _ends_of_warnings, causes.WARNING_SECONDS
    ).rule(),
    Latch(causes.SXID_FATAL, partial(_sxids, Gravity.FATAL), board_resets).rule(),
    Latch(causes.SXID_WARNING, partial(_sxids, Gravity.WARNING), board_resets, causes.WARNING_SECONDS).rule(),
]


# MERGED: Failures that the NVIDIA driver logs without saying on which GPU.
# MERGED:
# MERGED: Each is a warning about the node. It becomes critical, and names a GPU, when NVML shows which one it is.


def with_kernel_lines(rule: Rule, kind: Unattributed, witness: Witness = lambda _: iter(())) -> Rule:
    """Extend a rule on NVML's readings with the kernel lines of one kind."""
    recent = Latch(
        rule.cause, partial(_unattributed_incidents, kind), board_resets, WARNING_SECONDS, Severity.WARNING
    )
    unrepaired = dataclasses.replace(recent, lasts=inf)

    def peaks(facts: Facts) -> Values:
        yield from rule.peaks(facts)
        yield from recent.peaks(facts)
        # `ringwatch clear` dismisses one device's peaks, so a GPU that is named must have the line's too.
        for uuid, _ in witness(facts):
            yield from (((uuid, name), value) for (_, name), value in recent.peaks(facts))

    def check(facts: Facts, history: RuleHistory) -> Verdicts:
        yield from rule.check(facts, history)
        lines = "; ".join(each.evidence for each in _findings(unrepaired, facts, history))
        is_recent = any(_findings(recent, facts, history))
        confirmed = [
            rule.cause.found(f"{shown}, and {lines}", uuid)
            for uuid, shown in (witness(facts) if lines else ())
            if is_recent or (uuid and uuid in history.standing)
        ]
        yield from confirmed
        if is_recent and not confirmed:
            yield rule.cause.found(lines, severity=Severity.WARNING, fix=FIX)

    return dataclasses.replace(rule, check=check, peaks=peaks)


def _findings(latch: Latch, facts: Facts, history: RuleHistory) -> Iterator[Finding]:
    return (each for each in latch.check(facts, history) if isinstance(each, Finding))


def _unattributed_incidents(kind: Unattributed, _facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    return (
        Incident("", UNATTRIBUTED_TITLES[kind], each)
        for each in kernel.events_of(Source.NVIDIA)
        if each.event == kind
    )


# MERGED: What the driver of ConnectX cards logs.


def _mlx5_incidents(titles: Mapping[str, str], facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    names = device_names(facts.parts)
    for event in kernel.events_of(Source.MLX5):
        if event.event in titles and _is_watched(facts, event.pci_address):
            yield Incident(names.get(event.pci_address, ""), titles[event.event], event)


def _is_watched(facts: Facts, address: str) -> bool:
    """Not so a pod's virtual function, whose driver logs the same faults when it is torn down."""
    pci, rdma, netdev = facts.readings.pci, facts.readings.rdma, facts.readings.netdev
    if pci and pci.cards:
        return any(device.address == address for device in pci.devices)
    links: tuple[RdmaPort | Interface, ...] = (
        *(rdma.ports if rdma else ()),
        *(netdev.interfaces if netdev else ()),
    )
    is_virtual = {link.pci_address: link.virtual_function for link in links}
    # A bus that lists no card is hidden, or has lost its only one. One that is yet to be read will tell.
    return not is_virtual[address] if address in is_virtual else pci is not None


def _repairs(
    facts: Facts, kernel: KernelReading, remedy: Remedy, title: str = ""
) -> Iterator[tuple[str, int]]:
    for repair in kernel.repairs_of(Source.MLX5, remedy):
        if _is_watched(facts, repair.pci_address):
            yield f"{repair.pci_address}: {title}", repair.sequence


def _firmware_repairs(facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    yield from _repairs(facts, kernel, Remedy.RESET)
    yield from _repairs(facts, kernel, Remedy.LATE_ANSWER, COMMAND_TIMED_OUT)


def _module_repairs(facts: Facts, kernel: KernelReading) -> Iterator[tuple[str, int]]:
    return _repairs(facts, kernel, Remedy.CABLE_PLUGGED, BAD_MODULE)


def _stuck_queues(facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    interfaces = device_names(facts.parts_of(Component.NETDEV))
    for incident in _mlx5_incidents(TX_TIMEOUT, facts, kernel):
        yield incident._replace(device=interfaces.get(incident.event.pci_address, incident.device))


def _count_stuck_queues(facts: Facts) -> Values:
    for incident in _stuck_queues(facts, facts.readings.kmsg) if facts.readings.kmsg else ():
        yield (incident.device, incident.subject), incident.event.count


_TX_TIMEOUTS = Latch(causes.NIC_TX_TIMEOUT, _stuck_queues, lasts=causes.WARNING_SECONDS)


def _tx_timeout(facts: Facts, history: RuleHistory) -> Verdicts:
    repeating = {device for (device, _), increase in history.increases.items() if increase.amount >= REPEATS}
    for verdict in _TX_TIMEOUTS.check(facts, history):
        is_critical = isinstance(verdict, Finding) and verdict.device in repeating
        yield replace(verdict, severity=Severity.CRITICAL) if is_critical else verdict


_FAILURES = Latch(causes.NIC_FIRMWARE_FAULT, partial(_mlx5_incidents, FIRMWARE), _firmware_repairs)
_DELAYS = Latch(
    causes.NIC_FIRMWARE_FAULT,
    partial(_mlx5_incidents, DELAYS),
    _firmware_repairs,
    causes.WARNING_SECONDS,
    Severity.WARNING,
)


def _firmware_peaks(facts: Facts) -> Values:
    return chain(_FAILURES.peaks(facts), _DELAYS.peaks(facts))


def _firmware_fault(facts: Facts, history: RuleHistory) -> Verdicts:
    return chain(_FAILURES.check(facts, history), _DELAYS.check(facts, history))


MLX5_RULES = [
    Rule(causes.NIC_FIRMWARE_FAULT, _firmware_fault, _firmware_peaks),
    Latch(
        causes.NIC_MODULE_FAULT, partial(_mlx5_incidents, MODULE), _module_repairs, causes.WARNING_SECONDS
    ).rule(),
    Rule(causes.NIC_TX_TIMEOUT, _tx_timeout, _TX_TIMEOUTS.peaks, _count_stuck_queues, REPEAT_SECONDS, "kmsg"),
]


# MERGED: PCIe errors on the way to a GPU or an RDMA card. Those of disks and other devices are only counted.


def _paths(facts: Facts) -> list[tuple[str, ...]]:
    pci = facts.readings.pci
    return [(*device.bridges, device.address) for device in pci.devices] if pci else []


def _aer_incidents(gravity: Gravity, facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    """An error of a bridge belongs to the device below it, or to the node if there are several."""
    events = [event for event in kernel.events_of(Source.AER) if event.gravity is gravity]
    if not events:
        return
    names = device_names(part for part in facts.parts if part.component is not Component.NETDEV)
    paths = _paths(facts)
    for event in events:
        title = EVENT_TITLES.get(event.event, AER_TITLES[gravity])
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
    causes.PCIE_ERRORS, partial(_aer_incidents, Gravity.FATAL), _recoveries, severity=Severity.CRITICAL
)
_UNCORRECTED = Latch(
    causes.PCIE_ERRORS, partial(_aer_incidents, Gravity.WARNING), lasts=causes.WARNING_SECONDS
)


def _peaks(facts: Facts) -> Values:
    yield from _FATAL.peaks(facts)
    yield from _UNCORRECTED.peaks(facts)


def _count_corrected(facts: Facts) -> Values:
    for incident in (
        _aer_incidents(Gravity.HARMLESS, facts, facts.readings.kmsg) if facts.readings.kmsg else ()
    ):
        yield (incident.device, incident.event.pci_address), incident.event.count


def _check(facts: Facts, history: RuleHistory) -> Verdicts:
    yield from _FATAL.check(facts, history)
    yield from _UNCORRECTED.check(facts, history)
    for (device, address), increase in history.increases.items():
        if increase.amount >= MAX_CORRECTED:
            yield causes.PCIE_ERRORS.found(
                f"{address}: {increase.amount:.0f} {AER_TITLES[Gravity.HARMLESS]} in {increase.seconds:.0f} s",
                device,
                component=component_of(facts.parts, device),
            )


AER_RULE = Rule(causes.PCIE_ERRORS, _check, _peaks, _count_corrected, WINDOW_SECONDS, "kmsg")


KMSG_RULES = [*NVIDIA_RULES, *MLX5_RULES, AER_RULE]
