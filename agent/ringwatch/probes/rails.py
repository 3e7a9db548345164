"""Gives each card the name of its rail, which must come out the same on every node. See docs/rings.md."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.model.netdev import Interface
from ringwatch.model.nics import Nic
from ringwatch.model.rdma import RdmaPort
from ringwatch.model.snapshot import Readings
from ringwatch.probes.addresses import parse, within

POINT_TO_POINT_ADDRESSES = 4  # a /30 or /31 joins a card to its switch, and to no peer
PREFIXES = {"InfiniBand": "ib", "Ethernet": "roce"}


class Rail(Struct, frozen=True, kw_only=True):
    name: str
    matched_by: str  # setting, management, subnet, position or name
    nic: Nic
    fabric: str = ""  # what else must be equal on a peer
    subnet: str | None = None  # the operator's, which picks among several addresses
    # The latest readings, if the card is there.
    port: RdmaPort | None = None
    interface: Interface | None = None
    readable: bool = True  # False while a sensor that should see the card, or its interface, is failing

    @property
    def is_rdma(self) -> bool:
        return self.nic.port is not None

    @property
    def is_missing(self) -> bool:
        return self.readable and (self.port if self.is_rdma else self.interface) is None

    def address(self, preferred: str) -> str | None:
        """The IP address to probe from."""
        own = [parse(each).ip for each in (self.interface.addresses if self.interface else ())]
        if self.subnet:
            return next((ip for ip in own if within(ip, self.subnet)), None)
        if self.interface and _answers_for(self.interface, preferred):
            return preferred
        return own[0] if own else None


def find_rails(
    named: Mapping[str, str], nics: Sequence[Nic], readings: Readings, own_address: str
) -> list[Rail]:
    """The operator's rails; or else the RDMA ports that have been up; or else the plain interfaces."""
    if named:
        rails = [_named(name, device, nics, readings) for name, device in named.items()]
    else:
        rails = [rail for rail in _rdma_rails(nics) if rail.nic.seen_up]
        rails = rails or list(_ethernet_rails(nics, readings, own_address))
    return [_with_readings(rail, readings) for rail in rails]


def management_interface(readings: Readings, own_address: str) -> Interface | None:
    """The interface that peers reach this agent on."""
    interfaces = readings.netdev.interfaces if readings.netdev else ()
    return next((each for each in interfaces if _answers_for(each, own_address)), None)


def _answers_for(interface: Interface, address: str) -> bool:
    """Loopback answers for all of its subnet, and agents that share a machine each have an address there."""
    return any(
        each.ip == address or (each.is_loopback and within(address, each.subnet))
        for each in map(parse, interface.addresses)
    )


def _named(name: str, device: str, nics: Sequence[Nic], readings: Readings) -> Rail:
    subnet = device if "/" in device else None

    def matches(nic: Nic) -> bool:
        if not subnet:
            return device in (nic.device, f"{nic.device}:{nic.port}", nic.netdev, nic.pci_address)
        interface = _interface(readings, nic.netdev)
        addresses = (*(interface.addresses if interface else ()), nic.subnet)
        return any(within(each.partition("/")[0], subnet) for each in addresses if each)

    # An interface stands for the RDMA port behind it, if it has one.
    found = sorted(filter(matches, nics), key=lambda nic: (nic.port is None, nic.away))
    nic = found[0] if found else Nic(device=device)
    return Rail(name=name, matched_by="setting", nic=nic, subnet=subnet)


def _rdma_rails(nics: Sequence[Nic]) -> Iterator[Rail]:
    kinds: dict[tuple[str, str], list[Nic]] = defaultdict(list)
    for nic in nics:
        if nic.port is not None:
            kinds[nic.link_layer, nic.model].append(nic)
    every_subnet = [nic.subnet for alike in kinds.values() for nic in alike]
    for (link_layer, model), alike in kinds.items():
        addressed = [nic for nic in alike if nic.subnet]
        own_subnets = all(_is_shared(nic.subnet) and every_subnet.count(nic.subnet) == 1 for nic in addressed)
        if link_layer == "Ethernet" and addressed and own_subnets:
            yield from (Rail(name=nic.subnet, matched_by="subnet", nic=nic) for nic in addressed)
            continue
        # Ports that are down are ranked too, or one failure would shift the rest.
        for rank, nic in enumerate(alike):
            name = "-".join(filter(None, [PREFIXES.get(link_layer, "rdma"), model, str(rank)]))
            fabric = f"one of {len(alike)} cards {nic.subnet_prefix}".strip()
            yield Rail(name=name, matched_by="position", nic=nic, fabric=fabric)


def _ethernet_rails(nics: Sequence[Nic], readings: Readings, own_address: str) -> Iterator[Rail]:
    addressed = [nic for nic in nics if nic.port is None and nic.subnet and nic.seen_up]
    if interface := management_interface(readings, own_address):
        management = next((nic for nic in addressed if nic.device == interface.name), None)
    else:
        management = next((nic for nic in addressed if within(own_address, nic.subnet)), None)
    if management:
        yield Rail(name="management", matched_by="management", nic=management)
    if ipaddress.ip_address(own_address).is_loopback:
        return  # the peers are on this machine, so no other interface leads to them
    subnets = [nic.subnet for nic in addressed]
    for nic in addressed:
        if nic is management or nic.device == "lo":
            continue
        if _is_shared(nic.subnet) and subnets.count(nic.subnet) == 1:
            yield Rail(name=nic.subnet, matched_by="subnet", nic=nic)
        else:
            yield Rail(name=nic.device, matched_by="name", nic=nic)


def _with_readings(rail: Rail, readings: Readings) -> Rail:
    nic, rdma = rail.nic, readings.rdma
    port = (
        next((p for p in rdma.ports if (p.device, p.port) == (nic.device, nic.port)), None) if rdma else None
    )
    interface = _interface(readings, nic.netdev)
    all_read = rdma is not None and not rdma.stalled and readings.netdev is not None
    is_seen = (port if rail.is_rdma else interface) is not None and readings.netdev is not None
    return replace(rail, port=port, interface=interface, readable=all_read or is_seen)


def _interface(readings: Readings, name: str) -> Interface | None:
    interfaces = readings.netdev.interfaces if readings.netdev else ()
    return next((each for each in interfaces if each.name == name), None)


def _is_shared(subnet: str) -> bool:
    return ipaddress.ip_network(subnet).num_addresses > POINT_TO_POINT_ADDRESSES
