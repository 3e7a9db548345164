"""The metrics of the PCI bus."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family
from ringwatch.model.health import DeviceIdentity, device_names
from ringwatch.model.pci import CardState, PciCard, PciReading

CARD = ("device", "pci_bus_id")

CARD_INFO = Family(
    "pci_card_info",
    f"An RDMA card on the PCI bus. The label state is one of {', '.join(CardState)}.",
    (*CARD, "state"),
)
LINK_RATIO = Family(
    "pci_card_link_ratio",
    "Lanes times speed on the worst PCIe hop between the card and the CPU, over what both ends of that hop "
    "can do. Absent in a virtual machine.",
    CARD,
)
REDIRECTING_BRIDGES = Family(
    "pci_acs_redirecting_bridges", "Switch ports between a GPU and a card that have ACS redirection on."
)
GPUDIRECT = Family(
    "pci_gpudirect_available", "Whether a peer memory module or DMA-BUF lets a card reach a GPU's memory."
)


def pci_metrics(pci: PciReading, parts: Sequence[DeviceIdentity]) -> Iterable[Metric]:
    names = device_names(parts)
    cards = {
        (names.get(card.address, ""), card.address): card
        for card in pci.cards
        if card.state is not CardState.EXCLUDED
    }
    yield CARD_INFO.of(((*labels, card.state.value), 1) for labels, card in cards.items() if card.state)
    if not pci.virtual_machine:
        yield LINK_RATIO.of((labels, _link_ratio(card)) for labels, card in cards.items())
    known = [card.redirecting_bridges for card in cards.values() if card.redirecting_bridges is not None]
    yield REDIRECTING_BRIDGES.of([((), len(set().union(*known)) if known else None)])
    yield GPUDIRECT.of([((), pci.gpudirect)])


def _link_ratio(card: PciCard) -> float | None:
    ratios = (
        min(1, link.width * link.speed / (link.max_width * link.max_speed))
        for link in card.links
        if link.width and link.speed and link.max_width and link.max_speed
    )
    return min(ratios, default=None)
