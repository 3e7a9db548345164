"""Remembers the node's GPUs, cards and ports across reboots, and reports those that do not come back.

The other rules know only the present boot, in which a part that failed during the reboot was never there.
Parts are matched by name, then by slot, then by count, so one that was replaced or moved is no loss.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.collectors.base import TRAINING_SECONDS
from ringwatch.health.rule import Facts
from ringwatch.health.rules.links import Links
from ringwatch.model.catalogue import bus, gpu, network
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.health import Item, ItemKind
from ringwatch.model.pci import CardState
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
LENT = (CardState.IN_POD, CardState.PASSED_THROUGH, CardState.EXCLUDED)


class Absence(NamedTuple):
    grace: float
    why: str


class Presence(NamedTuple):
    """What the readings show of one kind."""

    present: Sequence[Item]
    absence: Callable[[Item], Absence | None]  # for an item that is not present; None if that is no loss


class Equipment:
    """The health monitor calls `look` with each set of readings. `items` go into the state file."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = tuple(items)
        self._missing: dict[Item, tuple[float, Absence]] = {}  # since when; by item, without `lost`
        self._names: Collection[str] = ()

    def look(self, facts: Facts, others: Sequence[Finding], now: float) -> None:
        """`others` are the rules' findings. What they report as lost counts as lost after a reboot too."""
        reported = {(each.cause, each.device) for each in others if each.severity is Severity.CRITICAL}
        items, missing, names = list[Item](), {}, set[str]()
        for kind, survey in _surveys(facts).items():
            known = [item for item in self.items if item.kind is kind and not _is_incidental(item, facts)]
            if survey is None:
                items += known
                continue
            items += survey.present
            names |= {item.device for item in survey.present if kind is ItemKind.CARD}
            for item in _unmatched(known, survey.present):
                key = replace(item, lost=False)
                if absence := survey.absence(item):
                    since = now if facts.held else self._missing.get(key, (now,))[0]
                    missing[key] = since, absence
                    is_reported = (CAUSES[kind].name, item.device) in reported
                    items.append(replace(item, lost=item.lost or is_reported or now - since >= absence.grace))
                else:
                    items.append(key)
        self.items, self._missing, self._names = tuple(items), missing, names

    def start_afresh_if_moved(self, readings: Readings) -> bool:
        """A virtual machine keeps its identity when it is moved or resized, but none of its GPUs."""
        known = [item for item in self.items if item.kind is ItemKind.GPU]
        now = {each.uuid for each in readings.gpu.gpus} if readings.gpu else set()
        is_virtual = readings.pci is not None and readings.pci.virtual_machine
        knows_none = all(item.from_earlier_boot and item.device not in now for item in known)
        has_moved = is_virtual and bool(known and now) and knows_none
        if has_moved:
            self.items = ()
        return has_moved

    def findings(self, others: Sequence[Finding]) -> list[Finding]:
        """Without those that the rules report already."""
        reported = {(each.cause, each.device) for each in others if each.severity is Severity.CRITICAL}
        found = (self._finding(item) for item in self.items if item.lost and _is_mine(item))
        return [each for each in found if (each.cause, each.device) not in reported]

    def awaited(self) -> list[str]:
        """The parts that are missing, and still have time to come back."""
        return [self._name_of(item) for item in self.items if item in self._missing and _is_mine(item)]

    def clear(self, finding: Finding) -> None:
        """Accept the loss. A card takes its ports with it."""

        def is_named(item: Item) -> bool:
            same_place = finding.device == self._name_of(item) and finding.port in (None, item.port)
            return same_place and CAUSES[item.kind].name == finding.cause

        cards = {item.pci_address for item in self.items if item.kind is ItemKind.CARD and is_named(item)}
        self.items = tuple(item for item in self.items if not (is_named(item) or item.pci_address in cards))

    def _name_of(self, item: Item) -> str:
        """Linux numbers the cards that it finds, so a missing card's name may be another's by now."""
        is_taken = item.kind is ItemKind.CARD and item.device in self._names
        return item.pci_address if is_taken else item.device

    def _finding(self, item: Item) -> Finding:
        _, absence = self._missing.get(replace(item, lost=False), (0, None))
        what = "the GPU" if item.kind is ItemKind.GPU else item.device
        if item.port is not None:
            what += f" port {item.port}"
        if item.kind in (ItemKind.GPU, ItemKind.CARD):
            what += f" at PCI {item.pci_address}" + (f", serial {item.serial}," if item.serial else "")
        when = "before the last reboot" if item.from_earlier_boot else "earlier in this boot"
        evidence = f"{what} worked {when}, and {absence.why if absence else 'has not been seen since'}"
        return CAUSES[item.kind].found(evidence, self._name_of(item), port=item.port)


def _is_mine(item: Item) -> bool:
    """Within a boot the rules judge GPUs and ports. They miss cards and interfaces that vanish."""
    return item.from_earlier_boot or item.kind in (ItemKind.CARD, ItemKind.INTERFACE)


def _is_incidental(item: Item, facts: Facts) -> bool:
    """A cloud takes such a card away whenever it services the host, and gives it back anywhere."""
    if item.kind is not ItemKind.CARD or not facts.readings.rdma:
        return False
    cards = incidental_cards(facts.readings)
    names = {port.device for port in facts.readings.rdma.ports if port.pci_address in cards}
    return item.pci_address in cards or (item.device in names and item.from_earlier_boot)


def _unmatched(known: Sequence[Item], present: Sequence[Item]) -> list[Item]:
    """The known items that no present one is, or has replaced."""

    def identity(item: Item) -> object:
        return (item.device if item.kind is ItemKind.GPU else item.serial) or None, item.port

    def slot(item: Item) -> object:
        return item.pci_address or item.device, item.port

    tests: list[Callable[[Item, Item], bool]] = [
        lambda old, new: (identity(old), slot(old)) == (identity(new), slot(new)),
        lambda old, new: identity(old) == identity(new) != (None, old.port) and old.from_earlier_boot,
        lambda old, new: slot(old) == slot(new),
        lambda old, new: (
            old.device == new.device and (old.from_earlier_boot or old.kind is ItemKind.INTERFACE)
        ),
        lambda old, _new: old.from_earlier_boot,
    ]
    left, spare = list(known), list(present)
    for is_same in tests:
        for old in list(left):
            if new := next((each for each in spare if is_same(old, each)), None):
                left.remove(old)
                spare.remove(new)
    return left


def _surveys(facts: Facts) -> dict[ItemKind, Presence | None]:
    """None where a sensor gives no reading, as while a driver is being installed."""
    readings = facts.readings
    has_ports = readings.rdma is not None and not readings.rdma.stalled
    return {
        ItemKind.GPU: _gpus(facts) if readings.gpu else None,
        ItemKind.CARD: _cards(facts) if has_ports and readings.pci else None,
        ItemKind.PORT: _ports(facts) if has_ports else None,
        ItemKind.INTERFACE: _interfaces(facts) if readings.netdev else None,
    }


def _gpus(facts: Facts) -> Presence:
    reading = facts.readings.gpu
    assert reading
    present = [
        Item(kind=ItemKind.GPU, device=each.uuid, pci_address=each.pci_address, serial=each.serial)
        for each in reading.gpus
    ]
    # One that NVML counts and cannot name may be any of the missing ones. The rules report it.
    has_nameless = any(not each.uuid for each in reading.unreadable)

    def absence(item: Item) -> Absence | None:
        if has_nameless or item.pci_address in reading.passed_through:
            return None
        return Absence(ENUMERATION, f"NVML now finds {len(reading.gpus)} GPUs without it")

    return Presence(present, absence)


def _cards(facts: Facts) -> Presence:
    rdma, pci = facts.readings.rdma, facts.readings.pci
    assert rdma
    assert pci
    cards = {card.address: card for card in pci.cards}
    ports = [
        port for port in rdma.ports if port.pci_address in cards.keys() - incidental_cards(facts.readings)
    ]
    present = {
        port.pci_address: Item(
            kind=ItemKind.CARD, device=port.device, pci_address=port.pci_address, serial=port.serial
        )
        for port in ports
    }
    # A bond leaves one RDMA device for all functions of a card.
    working = {port.pci_address.partition(".")[0] for port in rdma.ports}

    def absence(item: Item) -> Absence | None:
        card = cards.get(item.pci_address)
        if card is None:
            return Absence(DRIVER_RELOAD if pci.virtual_machine else ENUMERATION, "is no longer on the bus")
        is_bonded = card.state is CardState.PRESENT and item.pci_address.partition(".")[0] in working
        if card.state in LENT or is_bonded or item.device in rdma.skipped:
            return None
        is_installing = item.from_earlier_boot and not present
        return Absence(DRIVER_INSTALL if is_installing else DRIVER_RELOAD, "now has no RDMA device")

    return Presence(list(present.values()), absence)


def _ports(facts: Facts) -> Presence:
    def items(*, up: bool) -> Iterator[Item]:
        for port in (link.port for link in Links(facts).port_links() if link.port and link.up is up):
            yield Item(kind=ItemKind.PORT, device=port.device, pci_address=port.pci_address, port=port.port)

    return _links(list(items(up=True)), list(items(up=False)))


def _interfaces(facts: Facts) -> Presence:
    links, pci = Links(facts), facts.readings.pci
    cards = pci.network_functions if pci else ()
    interfaces = [link.interface for link in links.interface_links() if link.interface]

    def items(*, up: bool) -> Iterator[Item]:
        for each in interfaces:
            if each.up is up and not links.is_member(each):  # a bond has a rule of its own
                address = each.pci_address if each.pci_address in cards else ""
                yield Item(kind=ItemKind.INTERFACE, device=each.name, pci_address=address)

    survey = _links(list(items(up=True)), list(items(up=False)))

    def absence(item: Item) -> Absence | None:
        # A card that a pod has stays on the bus. A virtual machine's cards come and go by design.
        if pci and not pci.virtual_machine and item.pci_address and item.pci_address not in cards:
            return Absence(ENUMERATION, "its card is no longer on the bus")
        return survey.absence(item)

    return Presence(survey.present, absence)


def _links(up: Sequence[Item], down: Sequence[Item]) -> Presence:
    """A link that is neither up nor down is in a pod, is excluded, or has gone with its card."""
    slots = {(item.pci_address or item.device, item.port) for item in down}
    absence = Absence(TRAINING_SECONDS, "has not come up since")
    return Presence(
        up, lambda item: absence if (item.pci_address or item.device, item.port) in slots else None
    )
