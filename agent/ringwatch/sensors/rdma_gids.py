"""Finds the host's own entries in a RoCE port's GID table, which also lists the addresses of pods."""

import socket
from ipaddress import IPv6Address
from typing import NamedTuple

from ringwatch.model.rdma import Gid
from ringwatch.sensors import netlink
from ringwatch.sensors.base import raise_if_shortage
from ringwatch.sensors.sysfs import FileReader

EMPTY_SLOT = "0000:0000:0000:0000:0000:0000:0000:0000"
FAMILIES = ("IPv4", "IPv6", "link-local")  # best first

# A table has 255 slots, nearly all empty. The kernel fills the lowest free one, so between walks of
# the whole table it is enough to look a little beyond the last slot in use.
SPARE_SLOTS = 16
SHORT_WALKS = 20


class GidSummary(NamedTuple):
    gids: tuple[Gid, ...] = ()  # best first
    # None if the table, or a slot that may hold such a GID, could not be read.
    has_routable: bool | None = None
    has_link_local: bool | None = None


class GidTable:
    def __init__(self, port_folder: str, class_net: str, files: FileReader, jobs_index: int | None) -> None:
        self._folder = port_folder
        self._class_net = class_net
        self._files = files
        self._jobs_index = jobs_index
        self._short_walk_slots = 0
        self._short_walks_left = 0
        # The kernel removes a GID with its address, so whose it is needs asking only once.
        self._on_host: dict[Gid, bool] = {}

    def read(self) -> GidSummary:
        errors_before = self._files.errors
        slots = self._files.numbered(f"{self._folder}/gids")
        if not slots:
            return GidSummary()
        found = self._walk(slots[: self._short_walk_slots]) if self._short_walks_left else set()
        if self._short_walks_left and found >= {gid for gid, is_own in self._on_host.items() if is_own}:
            self._short_walks_left -= 1
        else:  # A GID that has gone may have moved to any slot.
            found, self._short_walks_left = self._walk(slots), SHORT_WALKS
        self._short_walk_slots = max((gid.index for gid in found), default=0) + SPARE_SLOTS
        known = self._on_host
        self._on_host = {gid: known[gid] if gid in known else self._is_on_host(gid) for gid in found}

        own = sorted((gid for gid in found if self._on_host[gid]), key=self._rank)
        absent = None if self._files.errors > errors_before else False
        return GidSummary(
            tuple(own),
            has_routable=any(not gid.is_link_local for gid in own) or absent,
            has_link_local=any(gid.is_link_local for gid in own) or absent,
        )

    def _walk(self, slots: list[int]) -> set[Gid]:
        return {
            Gid(index=slot, address=address, netdev=self._attribute("ndevs", slot))
            for slot in slots
            if (address := self._files.value(f"{self._folder}/gids/{slot}", _parse_address))
            and self._attribute("types", slot) == "RoCE v2"
        }

    def _rank(self, gid: Gid) -> tuple[bool, int, int]:
        return gid.index != self._jobs_index, FAMILIES.index(gid.family), gid.index

    def _attribute(self, name: str, slot: int) -> str:
        return self._files.text(f"{self._folder}/gid_attrs/{name}/{slot}")

    def _is_on_host(self, gid: Gid) -> bool:
        """The table gives only the interface's name, and a pod's `eth0` is not the host's."""
        if gid.netdev not in self._files.names(self._class_net):
            return False
        folder = f"{self._class_net}/{gid.netdev}"
        if gid.is_link_local:
            # The port's default GID is made from the MAC address, and is there even with IPv6 off.
            mac = self._files.text(f"{folder}/address").replace(":", "")
            return not mac or IPv6Address(gid.address).packed.hex().endswith(mac[-6:])
        addresses = _addresses_of(gid.netdev, self._files.value(f"{folder}/ifindex", int))
        return addresses is None or gid.address in addresses


def parse_subnet_prefix(gid: str) -> str:
    """The upper half of an InfiniBand GID, spelled as the kernel does. Empty for an empty slot."""
    groups = gid.split(":")
    if [len(group) for group in groups] != [4] * 8:
        raise ValueError(f"{gid} is not a GID")
    return "" if gid == EMPTY_SLOT else ":".join(groups[:4])


def _parse_address(text: str) -> str:
    """Empty for an empty slot, and for 169.254.0.0/16, which hosts give themselves when DHCP fails."""
    if text == EMPTY_SLOT:
        return ""
    gid = IPv6Address(text)
    return "" if gid.ipv4_mapped and gid.ipv4_mapped.is_link_local else str(gid.ipv4_mapped or gid)


def _addresses_of(name: str, index: int | None) -> set[str] | None:
    """None if the kernel cannot be asked, as in a container that has the host's /sys but not its network."""
    try:
        if socket.if_nametoindex(name) != index:
            return None
        return {
            netlink.decode_address(message).partition("/")[0]
            for message in netlink.dump_addresses()
            if netlink.peek_address(message)[1] == index and message.family in netlink.IP_FAMILIES
        }
    except OSError as error:
        raise_if_shortage(error)
        return None
