"""Lists the links that the network rules judge, and joins an RDMA port and its interface into one cable."""

from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.health.rule import Facts, Key, Undecided
from ringwatch.model.findings import Cause, Component, Finding, Severity, place_of
from ringwatch.model.network import BOND_KINDS, Interface, RdmaPort

CABLELESS_KINDS = frozenset({"bridge", "loopback", "vlan"})


class Link(NamedTuple):
    """One cable, seen as an RDMA port, as an interface or as both. Findings name the port if there is one."""

    device: str
    title: str  # for evidence
    port: RdmaPort | None
    interface: Interface | None

    @property
    def place(self) -> str:
        """The link's name in findings."""
        return place_of(self.device, self.port.port if self.port else None)

    @property
    def up(self) -> bool | None:
        view = self.port or self.interface
        return view.up if view else None

    @property
    def ethtool(self) -> dict[str, int]:
        return self.interface.ethtool if self.interface else {}

    @property
    def is_bond(self) -> bool:
        return _is_bond(self.interface)

    @property
    def training(self) -> bool:
        """Whether it may still be coming up. A RoCE port follows its interface; InfiniBand needs none."""
        is_ethernet = self.port is None or self.port.link_layer == "Ethernet"
        view = self.interface if self.interface and is_ethernet else self.port
        return view is not None and view.training

    def key(self, name: str) -> Key:
        """Make a history key. It includes the PCI address, since a name can pass to another card."""
        if self.port:
            return self.device, f"{self.port.pci_address}/{self.port.port} {name}"
        assert self.interface
        return self.device, f"{self.interface.pci_address or self.interface.index} {name}"

    def interface_key(self, name: str) -> Key:
        """Make a key for an interface's counter. It changes when the interface returns from a pod."""
        assert self.interface
        return self.key(f"{name} {self.interface.arrived}")

    def found(self, cause: Cause, what: str, *, severity: Severity | None = None, fix: str = "") -> Finding:
        component = Component.RDMA if self.port else Component.NETDEV
        port = self.port.port if self.port else None
        return cause.found(
            f"{self.title} {what}", self.device, port=port, component=component, severity=severity, fix=fix
        )


class Links:
    """The node's own links in one set of facts, without spare cards and those that pods have."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._rdma, self._netdev = facts.readings.rdma, facts.readings.netdev
        self._ports = facts.readings.ports
        self.interfaces = {each.name: each for each in facts.readings.interfaces}
        self._named = {rail.device for rail in facts.rails if rail.matched_by == "setting"}
        self._nics = {(nic.device, nic.port): nic for nic in facts.nics}

    def port_links(self) -> Iterator[Link]:
        for port in self._ports:
            if (not port.virtual_function or port.device in self._named) and not self._is_lent(port):
                yield Link(port.device, f"{port.device} port {port.port}", port, self._card_of(port))

    def interface_links(self) -> Iterator[Link]:
        """Yield the interfaces in use that belong to no RDMA port. Of stacked ones, yield the lowest."""
        unread = (nic.netdev for nic in self._facts.nics if nic.port and self._is_unread(nic.device))
        lowest = filter(None, [*map(self._card_of, self._ports), *map(self._beneath, unread)])
        of_ports = {name for each in lowest for name in (each.name, each.master)}
        for each in self.interfaces.values():
            is_lowest = each.kind not in CABLELESS_KINDS and each.parent not in self.interfaces
            is_wanted = not each.virtual_function or each.name in self._named
            if is_lowest and is_wanted and each.name not in of_ports and self._is_in_use(each):
                yield Link(each.name, each.name, None, each)

    def cables(self) -> Iterator[Link]:
        """Yield all links but bonds, whose counters repeat their members'."""
        return (link for link in (*self.port_links(), *self.interface_links()) if not link.is_bond)

    def cards_of(self, link: Link) -> list[Interface]:
        """Return the link's interface, or its members if it is a bond."""
        if not link.interface or not link.is_bond:
            return [link.interface] if link.interface else []
        return [each for each in self.interfaces.values() if each.master == link.interface.name]

    def unread_ports(self) -> Iterator[Undecided]:
        devices = {part.device for part in self._facts.parts_of(Component.RDMA)}
        return (Undecided(device) for device in devices if self._is_unread(device))

    def unread(self) -> Iterator[Undecided]:
        """Yield Undecided for what the RDMA or the netdev collector could not read."""
        if self._netdev is None:
            yield Undecided()
        yield from self.unread_ports()

    def is_member(self, interface: Interface) -> bool:
        return interface.bond_state is not None or _is_bond(self.interfaces.get(interface.master))

    def _is_unread(self, device: str) -> bool:
        return self._rdma is None or device in self._rdma.stalled

    def _card_of(self, port: RdmaPort) -> Interface | None:
        """Find the interface that has the port's counters, beneath any VLAN or bridge with its address."""
        interface = self._beneath(port.netdev)
        if interface and interface.kind == "bridge":
            members = (each.name for each in self.interfaces.values() if each.master == interface.name)
            lower = filter(None, map(self._beneath, members))
            own = (each for each in lower if _is_bond(each) or each.pci_address == port.pci_address)
            return next((each for each in own if not each.virtual_function), interface)
        return interface

    def _beneath(self, name: str) -> Interface | None:
        interface = self.interfaces.get(name)
        while interface and interface.parent in self.interfaces:
            interface = self.interfaces[interface.parent]
        return interface

    def _is_in_use(self, interface: Interface) -> bool:
        """Return whether the node uses the interface. An idle one is a spare, or waits for a pod."""
        nic = self._nics.get((interface.name, None))
        if nic and nic.away:
            return False
        return bool(
            interface.addresses
            or (nic and nic.subnet)
            or interface.name in self._named
            or self.is_member(interface)
            or (interface.master and interface.pci_address)
            or any(
                self._is_in_use(each) for each in self.interfaces.values() if each.parent == interface.name
            )
        )

    def _is_lent(self, port: RdmaPort) -> bool:
        """Return whether a pod has this RoCE port's interface, and so may bring the port down at will."""
        if port.link_layer != "Ethernet":
            return False
        if (nic := self._nics.get((port.device, port.port))) and nic.away:
            return True
        if interface := self._beneath(port.netdev):
            return not interface.enabled and not self._is_in_use(interface)
        if not port.netdev and port.roce_v2_gid is False:
            return True
        return self._has_lost_interface(port.pci_address)

    def _has_lost_interface(self, pci_address: str) -> bool:
        once = {part.pci_address for part in self._facts.parts_of(Component.NETDEV)}
        now = {each.pci_address for each in self.interfaces.values()}
        return self._netdev is not None and pci_address in once - now


def _is_bond(interface: Interface | None) -> bool:
    return interface is not None and interface.kind in BOND_KINDS
