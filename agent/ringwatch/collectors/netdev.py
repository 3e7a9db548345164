"""The netdev collector: the node's own network interfaces, with their counters and their drivers' statistics.

It asks the kernel only for the links that it reports, one by one, however many pods there are.
"""

import contextlib
import fnmatch
import re
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from pyroute2.arp import ARPHRD_ETHER
from pyroute2.netlink.rtnl.ifinfmsg import IFF_LOWER_UP, IFF_RUNNING, IFF_UP

from ringwatch.blocking import Deadline, ThreadRunner
from ringwatch.collectors.base import GRACE_SHARE, CollectorError, HungReadGuard
from ringwatch.collectors.ethtool import read_qos, read_statistics
from ringwatch.collectors.links import LinkSummary, LinkTable, get_link, summarize
from ringwatch.collectors.netlink import Message, text
from ringwatch.collectors.rdma_layout import REPRESENTOR
from ringwatch.collectors.sysfs import is_virtual_function, pci_address
from ringwatch.model.network import (
    BOND_KINDS,
    BYTES_PER_GIGABIT,
    KEPT_STATISTICS,
    BondState,
    Interface,
    NetdevReading,
    Qos,
)

CARD_KINDS = frozenset({"", "ipoib"})
NODE_KINDS = CARD_KINDS | BOND_KINDS | {"vlan"}
# On a host these are pods' links. On a node that is itself a container, they are its only network.
CONTAINER_KINDS = frozenset({"veth", "netkit", "macvlan", "ipvlan"})
# Network plugins give these links the pods' gateway address, with a single-host prefix.
GATEWAY_NAMES = re.compile("veth|gke|cilium_")

STACKED_KINDS = frozenset({"vlan", "ipoib", "macvlan", "ipvlan"})


class LinkSelection:
    """Decides for the netdev collector which links are the node's own, and which only serve containers."""

    def __init__(
        self, include: Sequence[str], exclude: Sequence[str], *, virtual_functions: bool = False
    ) -> None:
        self._virtual_functions = virtual_functions
        self._is_included = _matcher(include)
        self._is_excluded = _matcher(exclude)
        self._once_addressed: set[str] = set()

    def choose(
        self, links: Mapping[int, LinkSummary], global_addresses: Callable[[int], Sequence[str]]
    ) -> list[LinkSummary]:
        # A link that loses its address is broken, so it must stay in the report.
        self._once_addressed &= {link.name for link in links.values()}
        self._once_addressed |= _with_own_address(links, global_addresses)
        masters_of_node_links = {link.master for link in links.values() if link.kind in NODE_KINDS}

        def belongs_to_node(link: LinkSummary) -> bool:
            master = links.get(link.master)
            return (
                link.kind in NODE_KINDS
                or (link.kind in CONTAINER_KINDS and link.name in self._once_addressed)
                or (link.kind == "bridge" and link.number in masters_of_node_links)
                or (master is not None and master.kind in BOND_KINDS)
            )

        return [
            link
            for link in links.values()
            if self._is_included(link.name) or (belongs_to_node(link) and not self._is_excluded(link.name))
        ]

    def ignores(self, link: LinkSummary, table: LinkTable) -> bool:
        """Return whether this is a pod's link, whose coming or going cannot change the choice."""
        master = table.links.get(link.master)
        return (
            link.kind in CONTAINER_KINDS
            and not (self._is_included(link.name) or link.name in self._once_addressed)
            and not (table.addresses(link.number) or (master and master.kind in BOND_KINDS))
        )

    def spares(self, interfaces: Sequence[Interface]) -> set[int]:
        """Return the indexes of the idle virtual functions, kept for pods. A host can have hundreds."""
        parents = {each.parent for each in interfaces}
        return {
            each.index
            for each in interfaces
            if each.virtual_function
            and not (self._virtual_functions or self._is_included(each.name))
            and not (each.addresses or each.bond_state or each.name in parents)
        }


def _with_own_address(
    links: Mapping[int, LinkSummary], global_addresses: Callable[[int], Sequence[str]]
) -> set[str]:
    held = [
        (link, address)
        for link in links.values()
        if link.kind in CONTAINER_KINDS
        for address in global_addresses(link.number)
    ]
    holders = Counter(address for _, address in held)
    return {link.name for link, address in held if holders[address] == 1 and not _is_gateway(link, address)}


def _is_gateway(link: LinkSummary, address: str) -> bool:
    return address.endswith("/128" if ":" in address else "/32") and bool(GATEWAY_NAMES.match(link.name))


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """Compile all patterns into one expression, since thousands of links may be matched."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


BOND_MODE_8023AD, BOND_LINK_UP, BOND_STATE_ACTIVE = 4, 0, 0  # from linux/if_bonding.h
# IFF_RUNNING includes the state UNKNOWN, in which loopback stays. It can trail the carrier, IFF_LOWER_UP,
# by a second.
CARRIES_TRAFFIC = IFF_UP | IFF_RUNNING | IFF_LOWER_UP


def _interface(link: Message, table: LinkTable, others: Mapping[int, Message], class_net: Path) -> Interface:
    """Convert the kernel's description of a link. `others` are the reported links, by index."""
    index, name, kind, master_index = summarize(link)
    master, arrival, counters = table.links.get(master_index), table.arrivals.get(index), link.get("stats64")
    up, enabled = link["flags"] & CARRIES_TRAFFIC == CARRIES_TRAFFIC, bool(link["flags"] & IFF_UP)
    is_member = master is not None and master.kind == "bond"
    # Read sysfs for NICs only: with the host's /sys mounted, a container's eth0 would get the host's address.
    is_card, folder = kind in CARD_KINDS, f"{class_net}/{name}"
    return Interface(
        name=name,
        index=index,
        up=up,
        enabled=enabled,
        mtu_bytes=link.get("mtu", 0),
        kind=kind,
        master=master.name if master else "",
        bond_state=_bond_state(link, others.get(master_index), up=up) if is_member else None,
        parent=_parent(link, table) if kind in STACKED_KINDS else "",
        pci_address=pci_address(folder) if is_card else "",
        virtual_function=is_card and (is_virtual_function(folder) or _is_representor(link)),
        arrived=arrival.time if arrival else 0,
        training=arrival is not None and arrival.training.goes_on(up=up, enabled=enabled),
        addresses=table.addresses(index),
        receive_bytes=counters["rx_bytes"],
        transmit_bytes=counters["tx_bytes"],
        receive_errors=counters["rx_errors"],
        transmit_errors=counters["tx_errors"],
        receive_drops=counters["rx_dropped"] + counters["rx_missed_errors"],  # as in /proc/net/dev
        transmit_drops=counters["tx_dropped"],
        carrier_changes=link.get("carrier_changes"),
        carrier_drops=link.get("carrier_down_count"),
        crc_errors=counters["rx_crc_errors"] if is_card and _is_ethernet(link) else None,
    )


def _is_ethernet(link: Message) -> bool:
    return bool(link["ifi_type"] == ARPHRD_ETHER)


def _is_representor(link: Message) -> bool:
    return bool(REPRESENTOR.fullmatch(text(link.get("phys_port_name"))))


def _parent(link: Message, table: LinkTable) -> str:
    if link.get("link_netnsid") is not None:
        return ""  # The parent's index belongs to another namespace.
    parent = table.links.get(link.get("link", 0))
    return parent.name if parent and parent.number != link["index"] else ""


def _bond_state(member: Message, bond: Message | None, *, up: bool) -> BondState:
    # The carrier counts too, since a bond without `miimon` never notices its loss.
    if not up or member.get(("linkinfo", "slave_data", "ifla_bond_slave_mii_status")) != BOND_LINK_UP:
        return "down"
    if member.get(("linkinfo", "slave_data", "ifla_bond_slave_state")) == BOND_STATE_ACTIVE:
        return "active"
    mode = bond.get(("linkinfo", "data", "ifla_bond_mode")) if bond else None
    return "unaggregated" if mode == BOND_MODE_8023AD else "standby"


READINGS_PER_QOS = 20  # QoS seldom changes, and reading it takes many firmware commands.


class NetdevCollector:
    """Reads the interfaces on one thread, and then asks their drivers on another, which may hang."""

    def __init__(
        self,
        sysfs: Path,
        timeout: float,
        *,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        virtual_functions: bool = False,
    ) -> None:
        self._folder = sysfs / "class/net"
        self._timeout = timeout
        self._threads = ThreadRunner()
        self._guard = HungReadGuard("read drivers' statistics", timeout * GRACE_SHARE)
        self._selection = LinkSelection(include, exclude, virtual_functions=virtual_functions)
        self._table: LinkTable | None = None
        self._chosen: list[LinkSummary] = []
        self._qos: dict[int, Qos | None] = {}  # by index
        self._rates: dict[int, float | None] = {}  # by index, and read with the QoS
        self._qos_due: dict[int, int] = {}  # by index: the readings until the next QoS request

    async def read(self) -> NetdevReading:
        deadline = Deadline(self._timeout)
        interfaces, to_ask = await self._read_links(deadline)
        statistics: dict[int, dict[str, int]] = {}
        self._qos = {each.index: self._qos.get(each.index) for each in to_ask}
        self._rates = {each.index: self._rates.get(each.index) for each in to_ask if each.up}
        # Read QoS again when a port comes up, since a script may configure it only then.
        self._qos_due = {each.index: self._qos_due.get(each.index, 0) - 1 for each in to_ask if each.up}
        with contextlib.suppress(TimeoutError):
            await self._guard.run(partial(self._ask_drivers, to_ask, statistics), deadline)
        return NetdevReading(
            interfaces=tuple(
                replace(
                    each,
                    ethtool=statistics.get(each.index, {}),
                    qos=self._qos.get(each.index),
                    rate_bytes_per_second=self._rates.get(each.index),
                )
                for each in interfaces
            ),
            # Name only the oldest: it may hold the kernel's network lock, which blocks the others.
            stalled=next(iter(self._guard.blocked), ""),
        )

    async def close(self) -> None:
        if self._table:
            self._table.close()
            self._table = None

    async def _read_links(self, deadline: Deadline) -> tuple[list[Interface], list[Interface]]:
        try:
            self._table = self._table or LinkTable()
            ask = partial(self._ask_kernel, self._table)
            return await self._threads.run("read interfaces", ask, deadline)
        except TimeoutError:
            raise CollectorError(
                f"the kernel did not list its interfaces within {self._timeout:g} s"
            ) from None
        except OSError as error:
            await self.close()  # The table may have missed events, so the next reading starts afresh.
            raise CollectorError(f"cannot read interfaces through netlink: {error.strerror}") from error

    def _ask_kernel(self, table: LinkTable) -> tuple[list[Interface], list[Interface]]:
        """Return all reported interfaces, and those whose drivers have statistics worth reading."""
        changed = table.refresh()
        if changed is None or not all(self._selection.ignores(link, table) for link in changed):
            global_addresses = partial(table.addresses, global_only=True)
            self._chosen = sorted(self._selection.choose(table.links, global_addresses))
        links = {each.number: link for each in self._chosen if (link := get_link(each.number))}
        interfaces = [_interface(link, table, links, self._folder) for link in links.values()]
        if spares := self._selection.spares(interfaces):
            self._chosen = [link for link in self._chosen if link.number not in spares]
            interfaces = [each for each in interfaces if each.index not in spares]
        # InfiniBand has its counters in sysfs, and a virtual function has none of the physical port's.
        return interfaces, [
            each for each in interfaces if _is_ethernet(links[each.index]) and not each.virtual_function
        ]

    def _ask_drivers(self, interfaces: list[Interface], statistics: dict[int, dict[str, int]]) -> None:
        """Fill in `statistics` one by one, so that a timeout keeps what was read before it."""
        for interface in interfaces:
            with contextlib.suppress(OSError):  # Many drivers have none, and the link may be gone by now.
                values = self._guard.call(interface.name, partial(read_statistics, wanted=KEPT_STATISTICS))
                # Drivers are asked by name, which may have passed to another link.
                if socket.if_nametoindex(interface.name) == interface.index:
                    statistics[interface.index] = values
            if interface.pci_address and self._qos_due.get(interface.index, 1) <= 0:
                self._qos_due[interface.index] = READINGS_PER_QOS
                with contextlib.suppress(OSError):
                    self._qos[interface.index] = self._guard.call(interface.name, read_qos)
                with contextlib.suppress(OSError, ValueError):
                    self._rates[interface.index] = self._guard.call(interface.name, self._read_rate)

    def _read_rate(self, name: str) -> float | None:
        megabits = int((self._folder / name / "speed").read_text())  # -1 if the driver does not know
        return megabits / 1000 * BYTES_PER_GIGABIT if megabits > 0 else None
