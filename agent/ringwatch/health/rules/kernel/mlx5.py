"""What the driver of ConnectX cards logs."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain

from msgspec.structs import replace

from ringwatch.health.rule import Facts, Past, Rule, Values, Verdicts
from ringwatch.health.rules.kernel.latch import Incident, Latch
from ringwatch.model.catalogue import kernel as causes
from ringwatch.model.device_names import device_names
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.kernel import KernelReading, Remedy, Source
from ringwatch.model.netdev import Interface
from ringwatch.model.rdma import RdmaPort

COMMAND_TIMED_OUT = "a firmware command timed out"
BAD_MODULE = "transceiver or cable error"
FIRMWARE = {"firmware_fault": "the firmware failed", "command_timeout": COMMAND_TIMED_OUT}
DELAYS = {"command_delayed": "a firmware command waited too long for its turn"}
MODULE = {"module_error": BAD_MODULE, "high_temperature": "the card is too hot"}
TX_TIMEOUT = {"tx_timeout": "a send queue was stuck"}

REPEAT_SECONDS, REPEATS = 600, 2


def _incidents(titles: Mapping[str, str], facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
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
    for incident in _incidents(TX_TIMEOUT, facts, kernel):
        yield incident._replace(device=interfaces.get(incident.event.pci_address, incident.device))


def _count_stuck_queues(facts: Facts) -> Values:
    for incident in _stuck_queues(facts, facts.readings.kmsg) if facts.readings.kmsg else ():
        yield (incident.device, incident.subject), incident.event.count


_TX_TIMEOUTS = Latch(causes.NIC_TX_TIMEOUT, _stuck_queues, lasts=causes.WARNING_SECONDS)


def _tx_timeout(facts: Facts, past: Past) -> Verdicts:
    repeating = {device for (device, _), rise in past.rises.items() if rise.amount >= REPEATS}
    for verdict in _TX_TIMEOUTS.check(facts, past):
        is_critical = isinstance(verdict, Finding) and verdict.device in repeating
        yield replace(verdict, severity=Severity.CRITICAL) if is_critical else verdict


_FAILURES = Latch(causes.NIC_FIRMWARE_FAULT, partial(_incidents, FIRMWARE), _firmware_repairs)
_DELAYS = Latch(
    causes.NIC_FIRMWARE_FAULT,
    partial(_incidents, DELAYS),
    _firmware_repairs,
    causes.WARNING_SECONDS,
    Severity.WARNING,
)


def _firmware_peaks(facts: Facts) -> Values:
    return chain(_FAILURES.peaks(facts), _DELAYS.peaks(facts))


def _firmware_fault(facts: Facts, past: Past) -> Verdicts:
    return chain(_FAILURES.check(facts, past), _DELAYS.check(facts, past))


RULES = [
    Rule(causes.NIC_FIRMWARE_FAULT, _firmware_fault, _firmware_peaks),
    Latch(
        causes.NIC_MODULE_FAULT, partial(_incidents, MODULE), _module_repairs, causes.WARNING_SECONDS
    ).rule(),
    Rule(causes.NIC_TX_TIMEOUT, _tx_timeout, _TX_TIMEOUTS.peaks, _count_stuck_queues, REPEAT_SECONDS, "kmsg"),
]
