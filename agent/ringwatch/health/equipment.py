"""Remembers the node's GPUs, cards and ports across reboots, and reports those that do not come back.

The rules know only the present boot, so they cannot miss a part that failed during the reboot.
A part that was replaced or moved is no loss: parts are matched by identity, slot, name and finally count.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.collectors.base import TRAINING_SECONDS
from ringwatch.health.rule import Facts
from ringwatch.health.rules.links import Links
from ringwatch.model.catalogue import bus, gpu, network
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.gpu import GpuReading
from ringwatch.model.health import Item, ItemKind
from ringwatch.model.network import RdmaReading
from ringwatch.model.pci import CardState, PciReading
from ringwatch.model.snapshot import Readings, incidental_cards

# Seconds for which a part may be missing.
ENUMERATION = 30  # for a GPU after NVML's first answer, and for a card that is not on the bus
DRIVER_RELOAD = 300
DRIVER_INSTALL = 1800  # after a boot, the cards' driver may have to be built first

CAUSES = {
    ItemKind.GPU: gpu.GPU_LOST,
    ItemKind.CARD: bus.NIC_DEAD,
    ItemKind.PORT: network.IB_PORT_DOWN,
    ItemKind.INTERFACE: network.NETDEV_DOWN,
}
NOT_THE_HOSTS = (CardState.IN_POD, CardState.PASSED_THROUGH, CardState.EXCLUDED)


class _Absence(NamedTuple):
    """How long an item may be missing before it counts as lost, and the evidence to give then."""

    grace_period: float
    evidence: str


class _Inventory(NamedTuple):
    """What the readings show of one kind of item."""

    present: Sequence[Item]
    absence: Callable[[Item], _Absence | None]  # Judges an item that is not present. None means no loss.


class _Missing(NamedTuple):
    since: float
    absence: _Absence


class Equipment:
    """Every item that has worked on this node. The agent saves `items` in the state file.

    The health monitor calls `look` with each set of readings.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = tuple(items)
        self._missing: dict[Item, _Missing] = {}  # The keys have `lost` unset.
        self._card_names: set[str] = set()  # of the cards that are present

    def look(self, facts: Facts, others: Sequence[Finding], now: float) -> None:
        """Add the items that are present, and mark those as lost that have been missing for too long.

        `others` are the rules' findings. An item that they report is marked as lost at once, so that the loss
        outlasts a reboot.
        """
        reported = _critical(others)
        items: list[Item] = []
        missing: dict[Item, _Missing] = {}
        inventories = _inventories(facts)
        for kind, inventory in inventories.items():
            known = [item for item in self.items if item.kind is kind and not _is_incidental(item, facts)]
            if inventory is None:
                items += known
                continue
            items += inventory.present
            for item in _unmatched(known, inventory.present):
                key, is_lost = replace(item, lost=False), False
                if absence := inventory.absence(item):
                    # A hold restarts the grace period.
                    since = self._missing[key].since if key in self._missing and not facts.held else now
                    missing[key] = _Missing(since, absence)
                    is_overdue = now - since >= absence.grace_period
                    is_lost = item.lost or is_overdue or (CAUSES[kind].name, item.device) in reported
                items.append(replace(item, lost=is_lost))
        self.items, self._missing = tuple(items), missing
        cards = inventories[ItemKind.CARD]
        self._card_names = {item.device for item in cards.present} if cards else set()

    def start_afresh_if_moved(self, readings: Readings) -> bool:
        """Forget all items if this is a virtual machine with none of its earlier GPUs. Return whether it is.

        A cloud that moves or resizes a virtual machine keeps its identity, but gives it other hardware.
        """
        known = [item for item in self.items if item.kind is ItemKind.GPU]
        now = {each.uuid for each in readings.gpus}
        is_virtual = readings.pci is not None and readings.pci.virtual_machine
        knows_none = all(item.from_earlier_boot and item.device not in now for item in known)
        has_moved = is_virtual and bool(known and now) and knows_none
        if has_moved:
            self.items = ()
        return has_moved

    def findings(self, others: Sequence[Finding]) -> list[Finding]:
        """Report the lost items, except those that are among the rules' findings in `others`."""
        reported = _critical(others)
        found = (self._finding(item) for item in self.items if item.lost and _is_reported_here(item))
        return [each for each in found if (each.cause, each.device) not in reported]

    def awaited(self) -> list[str]:
        """Name the items that are missing, but still in their grace period."""
        return [
            self._name_of(item) for item in self.items if item in self._missing and _is_reported_here(item)
        ]

    def clear(self, finding: Finding) -> None:
        """Forget the item that the finding names. With a card, forget its ports too."""

        def is_named(item: Item) -> bool:
            same_place = finding.device == self._name_of(item) and finding.port in (None, item.port)
            return same_place and CAUSES[item.kind].name == finding.cause

        cards = {item.pci_address for item in self.items if item.kind is ItemKind.CARD and is_named(item)}
        self.items = tuple(item for item in self.items if not (is_named(item) or item.pci_address in cards))

    def _name_of(self, item: Item) -> str:
        """Name an item. A missing card goes by its PCI address if Linux has given its name to another."""
        is_taken = item.kind is ItemKind.CARD and item.device in self._card_names
        return item.pci_address if is_taken else item.device

    def _finding(self, item: Item) -> Finding:
        missing = self._missing.get(replace(item, lost=False))
        what = "the GPU" if item.kind is ItemKind.GPU else item.device
        if item.port is not None:
            what += f" port {item.port}"
        if item.kind in (ItemKind.GPU, ItemKind.CARD):
            what += f" at PCI {item.pci_address}" + (f", serial {item.serial}," if item.serial else "")
        when = "before the last reboot" if item.from_earlier_boot else "earlier in this boot"
        now = missing.absence.evidence if missing else "has not been seen since"
        evidence = f"{what} worked {when}, and {now}"
        return CAUSES[item.kind].found(evidence, self._name_of(item), port=item.port)


def _critical(findings: Iterable[Finding]) -> set[tuple[str, str]]:
    return {(each.cause, each.device) for each in findings if each.severity is Severity.CRITICAL}


def _is_reported_here(item: Item) -> bool:
    """Whether `Equipment` reports the item's loss. The rules report GPUs and ports seen in this boot."""
    return item.from_earlier_boot or item.kind in (ItemKind.CARD, ItemKind.INTERFACE)


def _is_incidental(item: Item, facts: Facts) -> bool:
    """Detect a cloud's front-end card, which vanishes when the host is serviced and returns in any slot."""
    if item.kind is not ItemKind.CARD or not facts.readings.rdma:
        return False
    cards = incidental_cards(facts.readings)
    names = {port.device for port in facts.readings.rdma.ports if port.pci_address in cards}
    return item.pci_address in cards or (item.device in names and item.from_earlier_boot)


def _unmatched(known: Sequence[Item], present: Sequence[Item]) -> list[Item]:
    """Pair each known item with the present one that it is, or that replaced it. Return those left over."""
    # From the surest match to the weakest. Across a reboot, cards can move and be renamed.
    matches: list[Callable[[Item, Item], bool]] = [
        lambda old, new: _identity(old) == _identity(new) and _slot(old) == _slot(new),  # unchanged
        # moved
        lambda old, new: old.from_earlier_boot and _identity(old) == _identity(new) != ("", old.port),
        lambda old, new: _slot(old) == _slot(new),  # replaced in its slot
        lambda old, new: (
            old.device == new.device and (old.from_earlier_boot or old.kind is ItemKind.INTERFACE)
        ),
        lambda old, _new: old.from_earlier_boot,  # replaced by any new item of its kind
    ]
    unmatched, unpaired = list(known), list(present)
    for is_match in matches:
        for old in list(unmatched):
            if new := next((each for each in unpaired if is_match(old, each)), None):
                unmatched.remove(old)
                unpaired.remove(new)
    return unmatched


def _identity(item: Item) -> tuple[str, int | None]:
    """Return a GPU's UUID or a card's serial number, which may be empty, with the port."""
    return item.device if item.kind is ItemKind.GPU else item.serial, item.port


def _slot(item: Item) -> tuple[str, int | None]:
    return item.pci_address or item.device, item.port


def _inventories(facts: Facts) -> dict[ItemKind, _Inventory | None]:
    """Take stock of each kind. It is None without a reading, as while a driver is being installed."""
    readings, pci = facts.readings, facts.readings.pci
    rdma = readings.rdma if readings.rdma and not readings.rdma.stalled else None
    return {
        ItemKind.GPU: _gpus(readings.gpu) if readings.gpu else None,
        ItemKind.CARD: _cards(rdma, pci, incidental_cards(readings)) if rdma and pci else None,
        ItemKind.PORT: _ports(facts) if rdma else None,
        ItemKind.INTERFACE: _interfaces(facts) if readings.netdev else None,
    }


def _gpus(reading: GpuReading) -> _Inventory:
    present = [
        Item(kind=ItemKind.GPU, device=each.uuid, pci_address=each.pci_address, serial=each.serial)
        for each in reading.gpus
    ]
    # A GPU whose UUID cannot be read may be any of the missing ones. The rules report it.
    has_nameless = any(not each.uuid for each in reading.unreadable)

    def absence(item: Item) -> _Absence | None:
        if has_nameless or item.pci_address in reading.passed_through:
            return None
        return _Absence(ENUMERATION, f"NVML now finds {len(reading.gpus)} GPUs without it")

    return _Inventory(present, absence)


def _cards(rdma: RdmaReading, pci: PciReading, incidental: Collection[str]) -> _Inventory:
    cards = {card.address: card for card in pci.cards}
    ports = [port for port in rdma.ports if port.pci_address in cards and port.pci_address not in incidental]
    present = {
        port.pci_address: Item(
            kind=ItemKind.CARD, device=port.device, pci_address=port.pci_address, serial=port.serial
        )
        for port in ports
    }
    # A bond leaves one RDMA device for all functions of a card.
    working = {port.pci_address.partition(".")[0] for port in rdma.ports}

    def absence(item: Item) -> _Absence | None:
        card = cards.get(item.pci_address)
        if card is None:
            return _Absence(DRIVER_RELOAD if pci.virtual_machine else ENUMERATION, "is no longer on the bus")
        is_bonded = card.state is CardState.PRESENT and item.pci_address.partition(".")[0] in working
        if card.state in NOT_THE_HOSTS or is_bonded or item.device in rdma.skipped:
            return None
        is_installing = item.from_earlier_boot and not present
        return _Absence(DRIVER_INSTALL if is_installing else DRIVER_RELOAD, "now has no RDMA device")

    return _Inventory(list(present.values()), absence)


def _ports(facts: Facts) -> _Inventory:
    ports = (link.port for link in Links(facts).port_links() if link.port)
    states = [
        (Item(kind=ItemKind.PORT, device=each.device, pci_address=each.pci_address, port=each.port), each.up)
        for each in ports
    ]
    return _links(states)


def _interfaces(facts: Facts) -> _Inventory:
    links, pci = Links(facts), facts.readings.pci
    cards = pci.network_functions if pci else ()
    states = []
    for link in links.interface_links():
        if (each := link.interface) and not links.is_member(each):  # a bond has a rule of its own
            address = each.pci_address if each.pci_address in cards else ""
            states.append((Item(kind=ItemKind.INTERFACE, device=each.name, pci_address=address), each.up))
    inventory = _links(states)

    def absence(item: Item) -> _Absence | None:
        # A card that a pod has stays on the bus. A virtual machine's cards come and go by design.
        if pci and not pci.virtual_machine and item.pci_address and item.pci_address not in cards:
            return _Absence(ENUMERATION, "its card is no longer on the bus")
        return inventory.absence(item)

    return _Inventory(inventory.present, absence)


def _links(states: Sequence[tuple[Item, bool | None]]) -> _Inventory:
    """Count only links that are down as missing. An absent link is in a pod, excluded or on a lost card."""
    present = [item for item, up in states if up]
    slots_down = {_slot(item) for item, up in states if up is False}
    absence = _Absence(TRAINING_SECONDS, "has not come up since")
    return _Inventory(present, lambda item: absence if _slot(item) in slots_down else None)
