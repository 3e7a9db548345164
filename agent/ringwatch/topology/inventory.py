"""Remembers the node's NICs and the identity of each device, also after they have gone.

A NIC that dies or moves into a pod must not rename the other rails, and a dead device can no longer give its
serial.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from ringwatch.model.findings import Component
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.network import Interface
from ringwatch.model.node import Nic, slot_of
from ringwatch.model.snapshot import Readings, incidental_cards
from ringwatch.topology.rails import parse_address

Key = tuple[str, int]  # a slot, and a count for the rare function that has several RDMA devices


def updated_nics(known: Iterable[Nic], readings: Readings, *, keep_virtual: bool) -> tuple[Nic, ...]:
    """Merge the NICs in the readings with those known from before.

    A field that is now empty keeps its last value.
    """
    present = _by_key(_present_nics(readings))
    nics = _without_moved(_by_key(nic for nic in known if not _is_absent_by_design(nic, readings)), present)
    names = {nic.device for nic in present.values()}
    for key, nic in nics.items():
        # Linux numbers the cards that it finds, so a missing card's name passes to the next one.
        if key not in present and nic.port and nic.pci_address and nic.device in names:
            nics[key] = replace(nic, device=nic.pci_address)
    for key, nic in present.items():
        nics[key] = _merged_nic(nics.get(key, nic), nic)
    if readings.netdev:
        enabled = {each.name: each.enabled for each in readings.netdev.interfaces}
        # Virtual interfaces come and go by design, so those that are gone are forgotten, unless a
        # rail may name them.
        nics = {
            key: _noting_absence(nic, enabled.get(nic.netdev))
            for key, nic in nics.items()
            if key in present or nic.port or nic.pci_address or (keep_virtual and nic.subnet)
        }
    return tuple(sorted(nics.values(), key=lambda nic: (nic.pci_address, nic.device, nic.port or 0)))


def _is_absent_by_design(nic: Nic, readings: Readings) -> bool:
    """Whether a known NIC is absent from the readings by design, and not because it is lost."""
    rdma, interfaces = readings.rdma, readings.netdev.interfaces if readings.netdev else None
    if nic.port is None:
        return nic.awaited and interfaces is not None and all(each.name != nic.device for each in interfaces)
    if rdma is None or any(
        slot_of(each.device, each.pci_address, each.port) == nic.slot for each in rdma.ports
    ):
        return False
    return (
        nic.device in rdma.skipped
        or (nic.awaited and not nic.pci_address)  # a software device
        # Its function has other ports, so this one is a representor's or a management device's.
        or any(port.pci_address == nic.pci_address for port in rdma.ports if port.pci_address)
        # A bond has one RDMA device for all of its members.
        or any(each.name == nic.netdev and each.bond_state for each in interfaces or ())
    )


def _by_key(nics: Iterable[Nic]) -> dict[Key, Nic]:
    keyed, count = {}, Counter[str]()
    for nic in sorted(nics, key=lambda nic: nic.device):
        keyed[nic.slot, count[nic.slot]] = nic
        count[nic.slot] += 1
    return keyed


def _without_moved(known: Mapping[Key, Nic], present: Mapping[Key, Nic]) -> dict[Key, Nic]:
    """For each NIC in a new slot, forget one that is missing since the reboot: it was moved or replaced."""
    gone = {key: nic for key, nic in known.items() if nic.awaited and key not in present}
    kept = dict(known)
    for new in (nic for key, nic in present.items() if key not in known):
        alike = [key for key, old in gone.items() if (old.port, old.link_layer) == (new.port, new.link_layer)]
        if alike and new.pci_address:
            moved = max(alike, key=lambda key: (gone[key].device == new.device, gone[key].model == new.model))
            del gone[moved], kept[moved]
    return kept


def _noting_absence(nic: Nic, enabled: bool | None) -> Nic:
    """Update `away`.

    `enabled` is None if the interface is absent. The kernel returns an interface from a pod switched off,
    which is not a dead link.
    """
    if enabled is None:
        # Without a subnet it was never seen here, as when `exclude_devices` hides it.
        return replace(nic, away=bool(nic.subnet) and nic.link_layer == "Ethernet")
    return replace(nic, away=nic.away and not enabled)


def _merged_nic(before: Nic, now: Nic) -> Nic:
    subnet = now.subnet or before.subnet
    return replace(
        now,
        netdev=now.netdev or before.netdev,
        link_layer=now.link_layer or before.link_layer,
        model=now.model or before.model,
        pci_id=now.pci_id or before.pci_id,
        subnet=subnet,
        subnet_prefix=now.subnet_prefix or before.subnet_prefix,
        pkey=now.pkey or before.pkey,
        seen_up=now.seen_up or before.seen_up,
        awaited=before.awaited and not now.seen_up,
        away=before.away,
        incidental=now.incidental or before.incidental,
        routed=before.routed,
        subnet_is_leaf=before.subnet_is_leaf and subnet == before.subnet,
    )


def _present_nics(readings: Readings) -> Iterator[Nic]:
    interfaces = {each.name: each for each in readings.interfaces}
    incidental = incidental_cards(readings)
    for port in readings.ports:
        yield Nic(
            device=port.device,
            port=port.port,
            netdev=port.netdev,
            link_layer=port.link_layer,
            model=port.model,
            pci_id=port.pci_id,
            pci_address=port.pci_address,
            subnet=_subnet(interfaces.get(port.netdev)),
            # A port that is down shows the defaults.
            subnet_prefix=port.subnet_prefix if port.up else "",
            pkey=port.pkey if port.up else "",
            seen_up=bool(port.up),
            incidental=port.pci_address in incidental,
        )
    for interface in interfaces.values():
        yield Nic(
            device=interface.name,
            netdev=interface.name,
            pci_address=interface.pci_address,
            subnet=_subnet(interface),
            seen_up=interface.up,
        )


def _subnet(interface: Interface | None) -> str:
    if interface is None or not interface.addresses:
        return ""
    return parse_address(interface.addresses[0]).subnet


def updated_parts(known: Iterable[DeviceIdentity], readings: Readings) -> tuple[DeviceIdentity, ...]:
    """Merge the identities of the devices in the readings with those known from before."""
    before = {(part.component, part.device): part for part in known}
    present = {(part.component, part.device): part for part in _present_parts(readings)}
    places = {(part.component, part.pci_address) for part in present.values()}
    # Another name at the same address is a rename, not a loss.
    gone = {
        key: part
        for key, part in before.items()
        if not part.pci_address or (part.component, part.pci_address) not in places
    }
    parts = gone | {key: _merged_part(before.get(key, part), part) for key, part in present.items()}
    return tuple(sorted(parts.values(), key=lambda part: (part.component, part.pci_address, part.device)))


def _merged_part(before: DeviceIdentity, now: DeviceIdentity) -> DeviceIdentity:
    if now.pci_address and now.pci_address != before.pci_address:
        return now
    return replace(before, model=now.model or before.model, serial=now.serial or before.serial)


def _present_parts(readings: Readings) -> Iterator[DeviceIdentity]:
    for gpu in readings.gpus:
        yield DeviceIdentity(
            device=gpu.uuid,
            component=Component.GPU,
            pci_address=gpu.pci_address,
            model=gpu.model,
            serial=gpu.serial,
        )
    for port in readings.ports:
        yield DeviceIdentity(
            device=port.device,
            component=Component.RDMA,
            pci_address=port.pci_address,
            model=port.model,
            serial=port.serial,
        )
    for interface in readings.interfaces:
        if interface.pci_address:
            yield DeviceIdentity(
                device=interface.name, component=Component.NETDEV, pci_address=interface.pci_address
            )
