"""Finds the host's own entries in a RoCE port's GID table, which also lists the addresses of pods."""

import socket
from collections.abc import Iterable
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from ringwatch.config.nccl_variables import JobTraffic
from ringwatch.model.rdma import Gid
from ringwatch.sensors import netlink
from ringwatch.sensors.base import raise_if_shortage
from ringwatch.sensors.sysfs import FileReader

EMPTY_SLOT = "0000:0000:0000:0000:0000:0000:0000:0000"
IPV6_ADDRESSES = Path("/proc/net/if_inet6")

# A table has 255 slots, nearly all empty. The kernel fills the lowest free one, so between walks of
# the whole table it is enough to look a little beyond the last slot in use.
SPARE_SLOTS = 6
SHORT_WALKS = 20


class GidSummary(NamedTuple):
    gids: tuple[Gid, ...] = ()  # best first
    netdev: str = ""  # of the best GID, or else of the port's default one; may be a VLAN or a bond
    # None if the table, or a slot that may hold such a GID, could not be read.
    has_routable: bool | None = None
    has_link_local: bool | None = None


class GidTable:
    def __init__(self, port_folder: str, class_net: str, files: FileReader, traffic: JobTraffic) -> None:
        self._folder = port_folder
        self._class_net = class_net
        self._files = files
        self._traffic = traffic
        self._short_walk_slots = 0
        self._short_walks_left = 0
        # The kernel removes a GID with its address, so whose it is needs asking only once.
        self._on_host: dict[Gid, bool] = {}

    def read(self) -> GidSummary:
        errors_before = self._files.errors
        found = self._walk(range(self._short_walk_slots)) if self._short_walks_left else set()
        if found and found >= {gid for gid, is_own in self._on_host.items() if is_own}:
            self._short_walks_left -= 1
        elif slots := self._files.numbered(f"{self._folder}/gids"):  # A GID may have moved to any slot.
            found, self._short_walks_left = self._walk(slots), SHORT_WALKS
        else:
            return GidSummary()
        self._short_walk_slots = max((gid.index for gid in found), default=0) + SPARE_SLOTS
        known = self._on_host
        if not any(known.get(gid) for gid in found if not gid.is_link_local):
            # The default GID stays as its address comes and goes. That matters only if probes need it.
            known = {gid: is_own for gid, is_own in known.items() if not gid.is_link_local}
        self._on_host = {gid: known[gid] if gid in known else self._is_on_host(gid) for gid in found}

        own = sorted((gid for gid in found if self._on_host[gid]), key=self._rank)
        absent = None if self._files.errors > errors_before else False
        return GidSummary(
            tuple(own),
            own[0].netdev if own else self._default_netdev(found),
            has_routable=any(not gid.is_link_local for gid in own) or absent,
            has_link_local=any(gid.is_link_local for gid in own) or absent,
        )

    def _walk(self, slots: Iterable[int]) -> set[Gid]:
        return {
            Gid(index=slot, address=address, netdev=self._attribute("ndevs", slot))
            for slot in slots
            if (address := self._files.value(f"{self._folder}/gids/{slot}", _parse_address))
            and self._attribute("types", slot) == "RoCE v2"
        }

    def _rank(self, gid: Gid) -> tuple[int, ...]:
        """As NCCL chooses."""
        jobs = self._traffic
        return (
            gid.index != jobs.gid_index,
            gid.is_link_local,
            jobs.address_range is not None and ip_address(gid.address) not in jobs.address_range,
            (gid.family == "IPv6") != jobs.prefers_ipv6,
            gid.index,
        )

    def _attribute(self, name: str, slot: int) -> str:
        return self._files.text(f"{self._folder}/gid_attrs/{name}/{slot}")

    def _is_on_host(self, gid: Gid) -> bool:
        """The table gives only the interface's name, and a pod's `eth0` is not the host's."""
        if gid.netdev not in self._files.names(self._class_net):
            return False
        try:
            index = socket.if_nametoindex(gid.netdev)
            if index == self._files.value(f"{self._class_net}/{gid.netdev}/ifindex", int):
                # With IPv6 off the default GID is still listed, but it cannot find a neighbour.
                return gid.address in (_ipv6_addresses if ":" in gid.address else _ipv4_addresses)(index)
        except OSError as error:
            raise_if_shortage(error)
        return True  # A container with the host's /sys, but not its network, has only the name to go by.

    def _default_netdev(self, found: set[Gid]) -> str:
        """The first GID is made from the MAC address of the port's interface, wherever that is."""
        first = min(found, key=lambda gid: gid.index, default=None)
        if first is None or not first.is_link_local:
            return ""
        mac = self._files.text(f"{self._class_net}/{first.netdev}/address").replace(":", "")
        return first.netdev if mac and IPv6Address(first.address).packed.hex().endswith(mac[-6:]) else ""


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


def _ipv4_addresses(index: int) -> set[str]:
    return {
        netlink.decode_address(message).partition("/")[0]
        for message in netlink.dump_addresses(socket.AF_INET)
        if netlink.peek_address(message)[1] == index
    }


def _ipv6_addresses(index: int) -> set[str]:
    """Unlike netlink, this file does not wait for the kernel's network lock."""
    try:
        rows = map(str.split, IPV6_ADDRESSES.read_text(errors="replace").splitlines())
    except FileNotFoundError:  # The kernel has IPv6 off.
        return set()
    return {str(IPv6Address(int(row[0], 16))) for row in rows if int(row[1], 16) == index}
