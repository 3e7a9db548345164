"""The interface sensor. It asks only for the links that it reports, however many pods there are."""

import asyncio
import contextlib
import fnmatch
import re
import socket
import struct
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import GRACE_SHARE, CollectorError, HungReadGuard
from ringwatch.collectors.ethtool import read_qos, read_statistics
from ringwatch.collectors.links import (
    IFLA_LINKINFO,
    LINK_HEADER,
    LinkMessage,
    LinkTable,
    Message,
    attributes,
    get_link,
    peek_link,
    text,
)
from ringwatch.collectors.rdma_layout import REPRESENTOR
from ringwatch.collectors.sysfs import is_virtual_function, pci_address
from ringwatch.model.network import ALLOWED, BondState, Interface, NetdevReading, Qos

CARD_KINDS = frozenset({"", "ipoib"})
BOND_KINDS = frozenset({"bond", "team"})
NODE_KINDS = CARD_KINDS | BOND_KINDS | {"vlan"}
# These are a pod's link on a host, but the only network of a node that is itself a container.
CONTAINER_KINDS = frozenset({"veth", "netkit", "macvlan", "ipvlan"})
# Network plugins put the pods' gateway address on these, as a single host.
GATEWAY_NAMES = re.compile("veth|gke|cilium_")

# From linux/if_link.h, linux/if_bonding.h, linux/if_arp.h and linux/if.h.
IFLA_MTU, IFLA_LINK, IFLA_STATS64, IFLA_CARRIER_CHANGES = 4, 5, 23, 35
IFLA_LINK_NETNSID, IFLA_PHYS_PORT_NAME, IFLA_CARRIER_DOWN_COUNT = 37, 38, 48
IFLA_INFO_DATA, IFLA_INFO_SLAVE_DATA = 2, 5
IFLA_BOND_MODE, IFLA_BOND_SLAVE_STATE, IFLA_BOND_SLAVE_MII_STATUS = 1, 1, 2
BOND_MODE_8023AD, BOND_LINK_UP, BOND_STATE_ACTIVE = 4, 0, 0
ARPHRD_ETHER = 1
IFF_UP = 0x1
# With IFF_RUNNING and IFF_LOWER_UP. Running includes the state UNKNOWN, in which loopback stays;
# it can trail the carrier, which is the last flag, by a second.
CARRIES_TRAFFIC = IFF_UP | 0x40 | 0x10000

STACKED_KINDS = frozenset({"vlan", "ipoib", "macvlan", "ipvlan"})

STATISTICS = struct.Struct("=16x6Q32xQ16xQ")  # those fields of rtnl_link_stats64 that `_Statistics` names

READINGS_PER_QOS = 20  # It seldom changes, and reading it takes many firmware commands.


# MERGED: Decides which links are the node's own network, and which are plumbing for its containers.


class LinkSelection:
    def __init__(
        self, include: Sequence[str], exclude: Sequence[str], *, virtual_functions: bool = False
    ) -> None:
        self._virtual_functions = virtual_functions
        self._is_included = _matcher(include)
        self._is_excluded = _matcher(exclude)
        self._once_addressed: set[str] = set()

    def choose(
        self, links: Mapping[int, LinkMessage], global_addresses: Callable[[int], Sequence[str]]
    ) -> list[LinkMessage]:
        # A link that loses its address is broken, which is no time to stop reporting it.
        self._once_addressed &= {link.name for link in links.values()}
        self._once_addressed |= _with_own_address(links, global_addresses)
        masters_of_node_links = {link.master for link in links.values() if link.kind in NODE_KINDS}

        def belongs_to_node(link: LinkMessage) -> bool:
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

    def spares(self, interfaces: Sequence[Interface]) -> set[int]:
        """The indexes of the virtual functions that only wait for a pod. A host can have hundreds."""
        parents = {each.parent for each in interfaces}
        return {
            each.index
            for each in interfaces
            if each.virtual_function
            and not (self._virtual_functions or self._is_included(each.name))
            and not (each.addresses or each.bond_state or each.name in parents)
        }


def _with_own_address(
    links: Mapping[int, LinkMessage], global_addresses: Callable[[int], Sequence[str]]
) -> set[str]:
    held = [
        (link, address)
        for link in links.values()
        if link.kind in CONTAINER_KINDS
        for address in global_addresses(link.number)
    ]
    holders = Counter(address for _, address in held)
    return {link.name for link, address in held if holders[address] == 1 and not _is_gateway(link, address)}


def _is_gateway(link: LinkMessage, address: str) -> bool:
    return address.endswith("/128" if ":" in address else "/32") and bool(GATEWAY_NAMES.match(link.name))


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """One expression for all the patterns, since each pod's link is tried whenever one comes or goes."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


# MERGED: Turns the kernel's description of one link into an Interface.


class _Statistics(NamedTuple):
    rx_bytes: int
    tx_bytes: int
    rx_errors: int
    tx_errors: int
    rx_dropped: int
    tx_dropped: int
    rx_crc_errors: int
    rx_missed_errors: int


class LinkDetails:
    def __init__(self, message: Message) -> None:
        self.link = peek_link(message)
        hardware, _, flags = LINK_HEADER.unpack_from(message.payload)
        self.is_ethernet: bool = hardware == ARPHRD_ETHER
        self._enabled = bool(flags & IFF_UP)
        self._up: bool = flags & CARRIES_TRAFFIC == CARRIES_TRAFFIC
        self._attributes = attributes(message.payload[LINK_HEADER.size :])

    def interface(self, table: LinkTable, others: Mapping[int, "LinkDetails"], class_net: Path) -> Interface:
        link, master = self.link, table.links.get(self.link.master)
        is_member = master is not None and master.kind == "bond"
        counted = _Statistics(*STATISTICS.unpack_from(self._attributes[IFLA_STATS64]))
        # Cards only: with the host's /sys mounted, a container's eth0 would borrow the host's address.
        is_card, folder = link.kind in CARD_KINDS, f"{class_net}/{link.name}"
        arrival = table.arrivals.get(link.number)
        return Interface(
            name=link.name,
            index=link.number,
            up=self._up,
            enabled=self._enabled,
            mtu_bytes=self._number(IFLA_MTU) or 0,
            kind=link.kind,
            master=master.name if master else "",
            bond_state=self._bond_state(others.get(link.master)) if is_member else None,
            parent=self._parent(table),
            pci_address=pci_address(folder) if is_card else "",
            virtual_function=is_card and (is_virtual_function(folder) or self._is_representor()),
            arrived=arrival.time if arrival else 0,
            training=arrival is not None and arrival.training.goes_on(up=self._up, enabled=self._enabled),
            addresses=table.addresses(link.number),
            receive_bytes=counted.rx_bytes,
            transmit_bytes=counted.tx_bytes,
            receive_errors=counted.rx_errors,
            transmit_errors=counted.tx_errors,
            receive_drops=counted.rx_dropped + counted.rx_missed_errors,  # the same sum as in /proc/net/dev
            transmit_drops=counted.tx_dropped,
            carrier_changes=self._number(IFLA_CARRIER_CHANGES),
            carrier_drops=self._number(IFLA_CARRIER_DOWN_COUNT),
            crc_errors=counted.rx_crc_errors if is_card and self.is_ethernet else None,
        )

    def _parent(self, table: LinkTable) -> str:
        if self.link.kind not in STACKED_KINDS or IFLA_LINK_NETNSID in self._attributes:
            return ""  # An index of another namespace means nothing here.
        parent = table.links.get(self._number(IFLA_LINK) or 0)
        return parent.name if parent and parent.number != self.link.number else ""

    def _is_representor(self) -> bool:
        return bool(REPRESENTOR.fullmatch(text(self._attributes.get(IFLA_PHYS_PORT_NAME, b""))))

    def _bond_state(self, bond: "LinkDetails | None") -> BondState:
        as_member = IFLA_LINKINFO, IFLA_INFO_SLAVE_DATA
        # The carrier counts too, since a bond without `miimon` never notices its loss.
        if not self._up or self._number(*as_member, IFLA_BOND_SLAVE_MII_STATUS) != BOND_LINK_UP:
            return "down"
        if self._number(*as_member, IFLA_BOND_SLAVE_STATE) == BOND_STATE_ACTIVE:
            return "active"
        mode = bond._number(IFLA_LINKINFO, IFLA_INFO_DATA, IFLA_BOND_MODE) if bond else None
        return "unaggregated" if mode == BOND_MODE_8023AD else "standby"

    def _number(self, attribute: int, *nested: int) -> int | None:
        value = self._attributes.get(attribute, b"")
        for inner in nested:
            value = attributes(value).get(inner, b"")
        return int.from_bytes(value, sys.byteorder) if value else None


class NetdevCollector:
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
        self._chosen: list[LinkMessage] = []
        self._qos: dict[int, Qos | None] = {}  # by index
        self._qos_due: dict[int, int] = {}  # in how many readings

    async def read(self) -> NetdevReading:
        deadline = asyncio.get_running_loop().time() + self._timeout
        interfaces, to_ask = await self._read_links()
        statistics: dict[int, dict[str, int]] = {}
        self._qos = {each.index: self._qos.get(each.index) for each in to_ask}
        # A port may be set up only as it comes up.
        self._qos_due = {each.index: self._qos_due.get(each.index, 0) - 1 for each in to_ask if each.up}
        with contextlib.suppress(TimeoutError):
            await self._guard.run(partial(self._ask_drivers, to_ask, statistics), deadline)
        return NetdevReading(
            interfaces=tuple(
                replace(each, ethtool=statistics.get(each.index, {}), qos=self._qos.get(each.index))
                for each in interfaces
            ),
            # The oldest alone: it may hold the kernel's network lock, and the others then wait for that.
            stalled=next(iter(self._guard.blocked), ""),
        )

    async def close(self) -> None:
        if self._table:
            self._table.close()
            self._table = None

    async def _read_links(self) -> tuple[list[Interface], list[Interface]]:
        try:
            self._table = self._table or LinkTable()
            return await self._threads.run(
                "read interfaces", partial(self._ask_kernel, self._table), self._timeout
            )
        except TimeoutError:
            raise CollectorError(
                f"the kernel did not list its interfaces within {self._timeout:g} s"
            ) from None
        except OSError as error:
            await self.close()  # The table may have missed events, so the next reading starts afresh.
            raise CollectorError(f"cannot read interfaces through netlink: {error.strerror}") from error

    def _ask_kernel(self, table: LinkTable) -> tuple[list[Interface], list[Interface]]:
        """The interfaces, and those of them whose drivers are worth asking for more."""
        if table.refresh():
            global_addresses = partial(table.addresses, global_only=True)
            self._chosen = sorted(self._selection.choose(table.links, global_addresses))
        messages = filter(None, (get_link(link.number) for link in self._chosen))
        details = {each.link.number: each for each in map(LinkDetails, messages)}
        interfaces = [each.interface(table, details, self._folder) for each in details.values()]
        if spares := self._selection.spares(interfaces):
            self._chosen = [link for link in self._chosen if link.number not in spares]
            interfaces = [each for each in interfaces if each.index not in spares]
        # InfiniBand has its counters in sysfs, and a virtual function has none of the physical port's.
        return interfaces, [
            each for each in interfaces if details[each.index].is_ethernet and not each.virtual_function
        ]

    def _ask_drivers(self, interfaces: list[Interface], statistics: dict[int, dict[str, int]]) -> None:
        """Fills in `statistics` as it goes, so that what came before a timeout is kept."""
        for interface in interfaces:
            with contextlib.suppress(OSError):  # Many drivers have none, and the link may be gone by now.
                values = self._guard.call(interface.name, partial(read_statistics, wanted=ALLOWED))
                # Drivers are asked by name, which may have passed to another link.
                if socket.if_nametoindex(interface.name) == interface.index:
                    statistics[interface.index] = values
            if interface.pci_address and self._qos_due.get(interface.index, 1) <= 0:
                self._qos_due[interface.index] = READINGS_PER_QOS
                with contextlib.suppress(OSError):
                    self._qos[interface.index] = self._guard.call(interface.name, read_qos)
