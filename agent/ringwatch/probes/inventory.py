"""Remembers the node's cards, so that one that dies or moves into a pod does not rename the other rails."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ringwatch.model.netdev import Interface
from ringwatch.model.nics import Nic
from ringwatch.model.snapshot import Readings
from ringwatch.probes.addresses import parse


def updated(known: Iterable[Nic], readings: Readings, *, keep_virtual: bool) -> tuple[Nic, ...]:
    """The cards in the readings, and those known from before. What a card has lost keeps its last value."""
    nics = {_key(nic): nic for nic in known}
    present = {_key(nic): nic for nic in _present(readings)}
    for key, nic in present.items():
        nics[key] = _merged(nics.get(key, nic), nic)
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


def _noting_absence(nic: Nic, enabled: bool | None) -> Nic:
    """The kernel hands a card back from a pod switched off, which is no dead link. None is "not here"."""
    if enabled is None:
        # Without a subnet it was never seen here, as when `exclude_devices` hides it.
        return replace(nic, away=bool(nic.subnet) and nic.link_layer == "Ethernet")
    return replace(nic, away=nic.away and not enabled)


def _key(nic: Nic) -> tuple[str, int | None]:
    # udev can rename an RDMA device, but not move it on the bus.
    return (nic.pci_address if nic.port and nic.pci_address else nic.device, nic.port)


def _merged(before: Nic, now: Nic) -> Nic:
    return replace(
        now,
        netdev=now.netdev or before.netdev,
        link_layer=now.link_layer or before.link_layer,
        model=now.model or before.model,
        subnet=now.subnet or before.subnet,
        subnet_prefix=now.subnet_prefix or before.subnet_prefix,
        seen_up=now.seen_up or before.seen_up,
        away=before.away,
    )


def _present(readings: Readings) -> Iterator[Nic]:
    interfaces = {each.name: each for each in readings.netdev.interfaces} if readings.netdev else {}
    for port in readings.rdma.ports if readings.rdma else ():
        yield Nic(
            device=port.device,
            port=port.port,
            netdev=port.netdev,
            link_layer=port.link_layer,
            model=port.model,
            pci_address=port.pci_address,
            subnet=_subnet(interfaces.get(port.netdev)),
            subnet_prefix=port.subnet_prefix if port.up else "",  # a down port shows the default
            seen_up=bool(port.up),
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
    return parse(interface.addresses[0]).subnet
