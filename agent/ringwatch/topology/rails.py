"""Decides which cards are rails, and names each so that it comes out the same on every node.

A name is only a guess at who can reach whom. The rings confirm it. docs/rings.md has the rules.
"""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.model.network import Gid, Interface, RdmaPort
from ringwatch.model.node import Layouts, Nic
from ringwatch.model.snapshot import Readings

MAX_REMEMBERED = 1024  # parsed addresses; every snapshot asks about the same few
POINT_TO_POINT_ADDRESSES = 4  # a /30 or /31 joins a card to its switch, and to no peer
PREFIXES = {"InfiniBand": "ib", "Ethernet": "roce"}


class InterfaceAddress(NamedTuple):
    ip: str
    subnet: str
    is_loopback: bool


@lru_cache(MAX_REMEMBERED)
def parse_address(with_prefix: str) -> InterfaceAddress:
    parsed = ipaddress.ip_interface(with_prefix)
    return InterfaceAddress(str(parsed.ip), str(parsed.network), parsed.ip.is_loopback)


@lru_cache(MAX_REMEMBERED)
def within(address: str, subnet: str) -> bool:
    return ipaddress.ip_address(address) in ipaddress.ip_network(subnet, strict=False)


class Rail(Struct, frozen=True, kw_only=True):
    """One of this node's NICs, under the name by which peers know the same rail."""

    name: str
    matched_by: str  # setting, management, subnet, position or name
    nic: Nic
    position: str = ""  # equal on peers whatever their subnets are
    fabric: str = ""  # what else must be equal on a peer
    subnet: str | None = None  # the operator's, which picks among several addresses
    optional: bool = False  # probably not meant for RDMA, so it is no fault if RDMA has never passed on it
    fallback: bool = False  # a plain interface that is a rail only because RDMA works on no port
    without_rdma: bool = False  # RDMA has been tried on it, and has passed for no node
    # The latest readings, if the card is there.
    port: RdmaPort | None = None
    interface: Interface | None = None
    readable: bool = True  # False while a collector that should see the NIC or its interface is failing

    @property
    def is_rdma(self) -> bool:
        return self.nic.port is not None

    @property
    def is_missing(self) -> bool:
        return self.readable and (self.port if self.is_rdma else self.interface) is None

    @property
    def is_link_local(self) -> bool:
        """Whether probes use the link-local GID, as where only pods have addresses on the card."""
        port, had_address = self.port, self.nic.subnet or self.subnet
        return port is not None and bool(port.link_local_gid) and not (port.roce_v2_gid or had_address)

    @property
    def is_tcp_only(self) -> bool:
        """Whether this is an uplink in switchdev mode. It has no RoCE, so only `tcp` can probe it."""
        return self.port is not None and self.port.switchdev and bool(self.nic.subnet)

    def address(self, preferred: str) -> str | None:
        """Return the IP address to probe from."""
        own = [parse_address(each).ip for each in (self.interface.addresses if self.interface else ())]
        if self.subnet:
            return next((ip for ip in own if within(ip, self.subnet)), None)
        if self.interface and _answers_for(self.interface, preferred):
            return preferred
        return own[0] if own else None


def find_rails(
    named: Mapping[str, str],
    nics: Sequence[Nic],
    readings: Readings,
    own_address: str,
    *,
    layouts: Layouts | None = None,
    is_for_jobs: Callable[[Nic], bool] = lambda nic: not nic.incidental,
    without_rdma: Collection[str] = (),
) -> list[Rail]:
    """Return the operator's rails, or else the RDMA ports that have been up, or else the plain interfaces.

    `without_rdma` has the slots of the ports on which RDMA has passed for no node. If that is all of
    them, the plain interfaces are rails too.
    """
    if named:
        return [
            _with_readings(_named(name, device, nics, readings), readings) for name, device in named.items()
        ]
    every = _rdma_rails(nics, layouts or own_layouts(nics))
    ports = [rail for rail in every if rail.nic.seen_up and is_for_jobs(rail.nic)]
    ports = _with_optional([_with_readings(rail, readings) for rail in ports], own_address)
    ports = [replace(rail, without_rdma=rail.nic.slot in without_rdma) for rail in ports]
    if not all(rail.without_rdma for rail in ports):
        return ports
    taken = {rail.nic.netdev for rail in ports}
    plain = (rail for rail in _ethernet_rails(nics, readings, own_address) if rail.nic.device not in taken)
    return ports + [replace(_with_readings(rail, readings), fallback=bool(ports)) for rail in plain]


def own_layouts(nics: Sequence[Nic]) -> Layouts:
    """Return the slots of each kind of RDMA port.

    Ports that are down or gone count too, or one failure would rename the rest.
    """
    slots = defaultdict(list)
    for nic in nics:
        if nic.port is not None:
            slots[_kind(nic)].append(nic.slot)
    return {kind: tuple(dict.fromkeys(each)) for kind, each in slots.items()}


def management_interface(readings: Readings, own_address: str) -> Interface | None:
    """Return the interface on which peers reach this agent."""
    return next((each for each in readings.interfaces if _answers_for(each, own_address)), None)


def _answers_for(interface: Interface, address: str) -> bool:
    """Whether the interface has the address.

    Loopback has every address of its subnet. Agents that share a machine each take one of those.
    """
    return any(
        each.ip == address or (each.is_loopback and within(address, each.subnet))
        for each in map(parse_address, interface.addresses)
    )


def _named(name: str, device: str, nics: Sequence[Nic], readings: Readings) -> Rail:
    subnet = device if "/" in device else None

    def matches(nic: Nic) -> bool:
        if not subnet:
            return device in (nic.device, f"{nic.device}:{nic.port}", nic.netdev, nic.pci_address)
        interface = _interface(readings, nic.netdev)
        addresses = (*(interface.addresses if interface else ()), nic.subnet)
        return any(within(each.partition("/")[0], subnet) for each in addresses if each)

    # An interface's name selects the RDMA port behind it, if it has one.
    found = sorted(filter(matches, nics), key=lambda nic: (nic.port is None, nic.away, nic.awaited))
    nic = found[0] if found else Nic(device=device)
    return Rail(name=name, matched_by="setting", nic=nic, position=name, fabric=nic.pkey, subnet=subnet)


def _kind(nic: Nic) -> str:
    """Name the NIC's kind by its chip, since each server maker gives the same NIC its own board ID."""
    chip = nic.pci_id.replace("0x", "") or nic.model
    return "-".join(filter(None, [PREFIXES.get(nic.link_layer, "rdma"), chip]))


def _rdma_rails(nics: Sequence[Nic], layouts: Layouts) -> Iterator[Rail]:
    ports = [nic for nic in nics if nic.port is not None]
    subnets, seen = Counter(nic.subnet for nic in ports), Counter[str]()
    for nic in ports:
        layout = layouts[_kind(nic)]
        if nic.slot in layout and not seen[nic.slot]:
            name, count = f"{_kind(nic)}-{layout.index(nic.slot)}", f"one of {len(layout)} cards"
        else:  # most peers have no card there
            name, count = f"{_kind(nic)}-{nic.device if seen[nic.slot] else nic.slot}", ""
        seen[nic.slot] += 1
        position = f"{name} {count}".strip()
        if nic.link_layer == "Ethernet" and _is_named_by_subnet(nic, subnets):
            yield Rail(name=nic.subnet, matched_by="subnet", nic=nic, position=position)
        else:
            fabric = ", ".join(filter(None, [count, nic.subnet_prefix, nic.pkey and f"P_Key {nic.pkey}"]))
            yield Rail(name=name, matched_by="position", nic=nic, position=position, fabric=fabric)


def _with_optional(rails: Sequence[Rail], own_address: str) -> list[Rail]:
    """Mark the front-end port, and ports without an address among many that have one."""
    roce = [rail for rail in rails if rail.nic.link_layer == "Ethernet"]
    bare = [rail for rail in roce if not rail.nic.subnet]
    optional = {rail.name for rail in bare} if 2 * len(bare) < len(roce) else set()
    optional |= {rail.name for rail in roce if rail.interface and _answers_for(rail.interface, own_address)}
    return [replace(rail, optional=rail.name in optional) for rail in rails]


def _ethernet_rails(nics: Sequence[Nic], readings: Readings, own_address: str) -> Iterator[Rail]:
    addressed = [nic for nic in nics if nic.port is None and nic.subnet and nic.seen_up]
    if interface := management_interface(readings, own_address):
        management = next((nic for nic in addressed if nic.device == interface.name), None)
    else:
        management = next((nic for nic in addressed if within(own_address, nic.subnet)), None)
    if management:
        yield Rail(name="management", matched_by="management", nic=management, position="management")
    if ipaddress.ip_address(own_address).is_loopback:
        return  # the peers are on this machine, so no other interface leads to them
    subnets = Counter(nic.subnet for nic in addressed)
    for nic in addressed:
        if nic is management or nic.device == "lo":
            continue
        if _is_named_by_subnet(nic, subnets):
            yield Rail(name=nic.subnet, matched_by="subnet", nic=nic, position=nic.device)
        else:
            yield Rail(name=nic.device, matched_by="name", nic=nic, position=nic.device)


def _is_named_by_subnet(nic: Nic, subnets: Mapping[str, int]) -> bool:
    """Whether the subnet is this NIC's alone on the node, and may span the whole rail."""
    if not nic.subnet or nic.routed or subnets[nic.subnet] > 1:
        return False
    return ipaddress.ip_network(nic.subnet).num_addresses > POINT_TO_POINT_ADDRESSES


def _with_readings(rail: Rail, readings: Readings) -> Rail:
    nic, rdma = rail.nic, readings.rdma
    port = next((p for p in readings.ports if (p.device, p.port) == (nic.device, nic.port)), None)
    interface = _interface(readings, nic.netdev)
    all_read = rdma is not None and not rdma.stalled and readings.netdev is not None
    is_seen = (port if rail.is_rdma else interface) is not None and readings.netdev is not None
    return replace(rail, port=port, interface=interface, readable=all_read or is_seen)


def _interface(readings: Readings, name: str) -> Interface | None:
    return next((each for each in readings.interfaces if each.name == name), None)


def probe_gid(rail: Rail) -> Gid | None:
    """Return the GID that probes on a RoCE rail send from."""
    gids = rail.port.gids if rail.port else ()
    return next((gid for gid in gids if not rail.subnet or within(gid.address, rail.subnet)), None)


def gid_family(rail: Rail) -> str:
    """Return the address family for a lane's `fabric`. It is empty for IPv4 and for InfiniBand."""
    # A port that has lost its address stays on its fabric, where peers can see that it is missing.
    has_lost_address = rail.nic.subnet and not (rail.port and rail.port.roce_v2_gid)
    if not has_lost_address and (gid := probe_gid(rail)):
        return "" if gid.family == "IPv4" else gid.family
    return "IPv6" if ":" in rail.nic.subnet and rail.nic.link_layer == "Ethernet" else ""
