"""The rules on the PCI bus: dead RDMA cards, degraded PCIe links, and obstacles to GPUDirect RDMA."""

from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.health.rule import Facts, Findings, Key, RuleHistory, Undecided, Values, rule
from ringwatch.model.catalogue import bus as causes
from ringwatch.model.findings import Component, Severity
from ringwatch.model.health import component_of, device_names
from ringwatch.model.network import RdmaReading
from ringwatch.model.pci import CardState, PciCard, PciDevice, PciReading
from ringwatch.model.snapshot import incidental_cards

DEAD_STATES = {
    CardState.SILENT: "does not answer on the bus",
    CardState.NOT_STARTED: "has its driver, but no RDMA device or interface",
}
RDMA_DEVICE = "RDMA device"


def _cards_seen(facts: Facts) -> Values:
    """Record the cards of this boot, except virtual functions: a cloud may take one away for a while."""
    names = device_names(facts.parts_of(Component.RDMA))
    with_ports = {port.pci_address for port in facts.readings.ports}
    for card in facts.readings.pci.cards if facts.readings.pci else ():
        if card.address in names and not card.virtual_function:
            yield (names[card.address], card.address), 1
            yield (names[card.address], RDMA_DEVICE), 1 if card.address in with_ports else None


@rule(causes.NIC_DEAD, peaks=_cards_seen)
def nic_dead(facts: Facts, history: RuleHistory) -> Findings:
    if (pci := facts.readings.pci) is None or facts.held:
        yield Undecided()
        return
    names = device_names(facts.parts_of(Component.RDMA))
    for card in pci.cards:
        device = names.get(card.address, "")
        if card.state is None:
            yield Undecided(device)
        elif card.state in DEAD_STATES:
            yield causes.NIC_DEAD.found(f"the card {card.address} {DEAD_STATES[card.state]}", device)
        elif _was_left_without_a_driver(card, pci):
            evidence = f"the card {card.address} has no driver, though others of its model work"
            yield causes.NIC_DEAD.found(evidence, device, severity=Severity.WARNING)
        elif card.state is CardState.PRESENT and (device, RDMA_DEVICE) in history.peaks:
            yield from _lost_rdma_device(card, device, pci, facts.readings.rdma)
    on_the_bus = {card.address for card in pci.cards}
    for address, device in names.items():
        if address not in on_the_bus and (device, address) in history.peaks:
            yield causes.NIC_DEAD.found(f"the card {address} has left the bus", device)


def _was_left_without_a_driver(card: PciCard, pci: PciReading) -> bool:
    """Detect a card that its driver gave up on. If none of its model works, no driver is loaded."""
    return card.state is CardState.NO_DRIVER and any(
        other.model == card.model and other.state is CardState.PRESENT for other in pci.cards
    )


def _lost_rdma_device(card: PciCard, device: str, pci: PciReading, rdma: RdmaReading | None) -> Findings:
    """Report a card without an RDMA device, unless a bond or a driver reload explains it.

    A bond leaves one RDMA device for all functions of a card, and a reload leaves none on any card.
    """
    if rdma is None or rdma.stalled:
        yield Undecided(device)
        return
    alike = {other.address for other in pci.cards if other.model == card.model}
    slots = {port.pci_address.partition(".")[0] for port in rdma.ports if port.pci_address in alike}
    if slots and card.address.partition(".")[0] not in slots:
        yield causes.NIC_DEAD.found(f"the card {card.address} has lost its RDMA device", device)


class _Measure(NamedTuple):
    """The width or the speed of one hop on the way to a device."""

    name: str
    device: PciDevice
    hop: int
    form: str
    value: float | None
    maximum: float | None

    @property
    def address(self) -> str:
        return self.device.links[self.hop].address

    @property
    def key(self) -> Key:
        return self.name, f"{self.address} {self.form.format('N')}"


def _link_values(facts: Facts) -> Values:
    return ((measure.key, measure.value) for measure in _measures(facts))


@rule(causes.PCIE_DEGRADED, peaks=_link_values)
def pcie_degraded(facts: Facts, history: RuleHistory) -> Findings:
    """Report a link that is narrower or slower than it could be. A GPU's own link has another rule."""
    if (pci := facts.readings.pci) is None:
        yield Undecided()
        return
    names = device_names(facts.parts)
    yield from (Undecided(names.get(each.address, "")) for each in pci.devices if not each.links)
    measures = list(_measures(facts))
    for measure in measures:
        if measure.value is None:
            yield Undecided(measure.name)
        elif shortfall := _shortfall(measure, measure.value, pci, history):
            is_best = measure.value == history.peaks[measure.key]
            by_design = is_best and _is_like_its_siblings(measure, measures)
            yield causes.PCIE_DEGRADED.found(
                f"the link above {measure.address} runs at {measure.form.format(f'{measure.value:g}')}, "
                f"but {shortfall}",
                measure.name,
                severity=Severity.INFO if by_design else None,
                component=component_of(facts.parts, measure.name),
            )


def _measures(facts: Facts) -> Iterator[_Measure]:
    """Yield the links of the devices that other collectors report, which leaves out management ports."""
    names = device_names(part for part in facts.parts if part.component is not Component.NETDEV)
    for device in facts.readings.pci.devices if facts.readings.pci else ():
        if name := names.get(device.address):
            for hop, link in enumerate(device.links):
                yield _Measure(name, device, hop, "x{}", link.width, link.max_width)
                if isinstance(device, PciCard):  # a switch that serves only GPUs may slow down with them
                    yield _Measure(name, device, hop, "{} GT/s", link.speed, link.max_speed)


def _shortfall(measure: _Measure, value: float, pci: PciReading, history: RuleHistory) -> str:
    if value < (best := history.peaks[measure.key]):
        return f"ran at {measure.form.format(f'{best:g}')} earlier"
    # A virtual machine's bridges are emulated, so their maximum means nothing.
    if pci.virtual_machine or measure.key in history.dismissed or value >= (measure.maximum or 0):
        return ""
    return f"both ends can do {measure.form.format(f'{measure.maximum:g}')}"


def _is_like_its_siblings(measure: _Measure, measures: list[_Measure]) -> bool:
    """Compare with other cards of the model. Functions of the same card share the link, so skip them."""
    siblings = {
        other.value
        for other in measures
        if (other.device.model, other.hop, other.form) == (measure.device.model, measure.hop, measure.form)
        and other.address.partition(".")[0] != measure.address.partition(".")[0]
    }
    return siblings == {measure.value}


@rule(causes.GPUDIRECT_MISSING)
def gpudirect_missing(facts: Facts, _history: RuleHistory) -> Findings:
    pci = facts.readings.pci
    if pci is None or facts.readings.rdma is None:
        yield Undecided()
    elif pci.gpudirect is False and _could_use_gpudirect(facts):
        yield causes.GPUDIRECT_MISSING.found(
            "nvidia_peermem is not loaded, and the proprietary GPU driver has no DMA-BUF"
        )


@rule(causes.ACS_ENABLED)
def acs_enabled(facts: Facts, _history: RuleHistory) -> Findings:
    pci = facts.readings.pci
    if pci is None or facts.readings.rdma is None:
        yield Undecided()
        return
    if pci.virtual_machine or any(device.passed_through for device in pci.devices):
        return
    active = _active_cards(facts) if _could_use_gpudirect(facts) else set()
    answers = [card.redirecting_bridges for card in pci.cards if card.address in active]
    if bridges := sorted({bridge for answer in answers for bridge in answer or ()}):
        yield causes.ACS_ENABLED.found(f"ACS redirects peer traffic at {', '.join(bridges)}")
    elif None in answers:
        yield Undecided()


CONSUMER_BRANDS = ("GeForce", "TITAN")  # which have no GPUDirect RDMA


def _could_use_gpudirect(facts: Facts) -> bool:
    models = (part.model for part in facts.parts_of(Component.GPU))
    has_gpus = any(not any(brand in model for brand in CONSUMER_BRANDS) for model in models)
    return has_gpus and bool(_active_cards(facts))


def _active_cards(facts: Facts) -> set[str]:
    pci = facts.readings.pci
    active = {port.pci_address for port in facts.readings.ports if port.up}
    return (active - {""} - incidental_cards(facts.readings)) | (pci.cards_in_pods if pci else set())
