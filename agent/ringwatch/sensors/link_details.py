"""Turns the kernel's description of one link into an Interface."""

import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ringwatch.model.netdev import BondState, Interface
from ringwatch.sensors import netlink
from ringwatch.sensors.link_selection import CARD_KINDS
from ringwatch.sensors.link_table import LinkTable
from ringwatch.sensors.rdma_layout import REPRESENTOR
from ringwatch.sensors.sysfs import is_virtual_function, pci_address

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
    def __init__(self, message: netlink.Message) -> None:
        self.link = netlink.peek_link(message)
        hardware, _, flags = netlink.LINK_HEADER.unpack_from(message.payload)
        self.is_ethernet: bool = hardware == ARPHRD_ETHER
        self._enabled = bool(flags & IFF_UP)
        self._up: bool = flags & CARRIES_TRAFFIC == CARRIES_TRAFFIC
        self._attributes = netlink.attributes(message.payload[netlink.LINK_HEADER.size :])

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
        return bool(REPRESENTOR.fullmatch(netlink.text(self._attributes.get(IFLA_PHYS_PORT_NAME, b""))))

    def _bond_state(self, bond: "LinkDetails | None") -> BondState:
        as_member = netlink.IFLA_LINKINFO, IFLA_INFO_SLAVE_DATA
        # The carrier counts too, since a bond without `miimon` never notices its loss.
        if not self._up or self._number(*as_member, IFLA_BOND_SLAVE_MII_STATUS) != BOND_LINK_UP:
            return "down"
        if self._number(*as_member, IFLA_BOND_SLAVE_STATE) == BOND_STATE_ACTIVE:
            return "active"
        mode = bond._number(netlink.IFLA_LINKINFO, IFLA_INFO_DATA, IFLA_BOND_MODE) if bond else None
        return "unaggregated" if mode == BOND_MODE_8023AD else "standby"

    def _number(self, attribute: int, *nested: int) -> int | None:
        value = self._attributes.get(attribute, b"")
        for inner in nested:
            value = netlink.attributes(value).get(inner, b"")
        return int.from_bytes(value, sys.byteorder) if value else None
