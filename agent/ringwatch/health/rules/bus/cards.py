"""An RDMA card that is dead on the bus, or gone from it."""

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.model.catalogue import bus as causes
from ringwatch.model.device_names import device_names
from ringwatch.model.findings import Component, Severity
from ringwatch.model.pci import CardState, PciCard, PciReading
from ringwatch.model.rdma import RdmaReading

DEATHS = {
    CardState.SILENT: "does not answer on the bus",
    CardState.NOT_STARTED: "has its driver, but no RDMA device or interface",
}
RDMA_DEVICE = "RDMA device"


def cards_seen(facts: Facts) -> Values:
    """A cloud may take a guest's virtual function away for a while, so those are not missed."""
    names = device_names(facts.parts_of(Component.RDMA))
    with_ports = {port.pci_address for port in facts.readings.rdma.ports} if facts.readings.rdma else set()
    for card in facts.readings.pci.cards if facts.readings.pci else ():
        if card.address in names and not card.virtual_function:
            yield (names[card.address], card.address), 1
            yield (names[card.address], RDMA_DEVICE), 1 if card.address in with_ports else None


def nic_dead(facts: Facts, past: Past) -> Verdicts:
    if (pci := facts.readings.pci) is None or facts.held:
        yield Undecided()
        return
    names = device_names(facts.parts_of(Component.RDMA))
    for card in pci.cards:
        device = names.get(card.address, "")
        if card.state is None:
            yield Undecided(device)
        elif card.state in DEATHS:
            yield causes.NIC_DEAD.found(f"the card {card.address} {DEATHS[card.state]}", device)
        elif _was_left_without_a_driver(card, pci):
            evidence = f"the card {card.address} has no driver, though others of its model work"
            yield causes.NIC_DEAD.found(evidence, device, severity=Severity.WARNING)
        elif card.state is CardState.PRESENT and (device, RDMA_DEVICE) in past.peaks:
            yield from _lost_rdma_device(card, device, pci, facts.readings.rdma)
    on_the_bus = {card.address for card in pci.cards}
    for address, device in names.items():
        if address not in on_the_bus and (device, address) in past.peaks:
            yield causes.NIC_DEAD.found(f"the card {address} has left the bus", device)


def _was_left_without_a_driver(card: PciCard, pci: PciReading) -> bool:
    """So it is after the driver has given up on it. With none at work, the driver is just not loaded."""
    return card.state is CardState.NO_DRIVER and any(
        other.model == card.model and other.state is CardState.PRESENT for other in pci.cards
    )


def _lost_rdma_device(card: PciCard, device: str, pci: PciReading, rdma: RdmaReading | None) -> Verdicts:
    """A bond leaves one RDMA device for all functions of a card, and a driver reload none on any card."""
    if rdma is None or rdma.stalled:
        yield Undecided(device)
        return
    alike = {other.address for other in pci.cards if other.model == card.model}
    slots = {port.pci_address.partition(".")[0] for port in rdma.ports if port.pci_address in alike}
    if slots and card.address.partition(".")[0] not in slots:
        yield causes.NIC_DEAD.found(f"the card {card.address} has lost its RDMA device", device)
