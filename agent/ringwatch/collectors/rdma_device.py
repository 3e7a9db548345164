"""Reads the ports of one RDMA device. Any of these reads may be a firmware command, and block."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from ringwatch.blocking import Deadline
from ringwatch.collectors.base import HungReadGuard, Training, raise_if_shortage
from ringwatch.collectors.links import ipv4_addresses
from ringwatch.collectors.rdma_layout import REPRESENTOR, Uplinks, Vpd, parse_vpd
from ringwatch.collectors.sysfs import FileReader, is_virtual_function, link_name
from ringwatch.config.nccl import JobTraffic
from ringwatch.model.network import BYTES_PER_GIGABIT, Gid, RdmaPort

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
    """Finds the host's own GIDs in a RoCE port's table, which also lists pods' addresses.

    The DeviceReader keeps one for each port. It remembers the slots in use, and which GIDs are the host's.
    """

    def __init__(self, port_folder: str, class_net: str, files: FileReader, traffic: JobTraffic) -> None:
        self._folder = port_folder
        self._class_net = class_net
        self._files = files
        self._traffic = traffic
        self._short_walk_slots = 0
        self._short_walks_left = 0
        # The kernel removes a GID with its address, so each GID's owner is looked up only once.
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
            # The default GID stays while its address comes and goes. Look it up again when it is the only one
            # that probes could use.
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
        """Order the GIDs as NCCL does."""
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
        """Check that the GID is the host's. The table names only an interface; pods have an `eth0` too."""
        if gid.netdev not in self._files.names(self._class_net):
            return False
        try:
            index = socket.if_nametoindex(gid.netdev)
            if index == self._files.value(f"{self._class_net}/{gid.netdev}/ifindex", int):
                # With IPv6 off the default GID is still listed, but it cannot find a neighbour.
                return gid.address in (_ipv6_addresses if ":" in gid.address else ipv4_addresses)(index)
        except OSError as error:
            raise_if_shortage(error)
        return True  # In a container with the host's /sys but its own network, the name must do.

    def _default_netdev(self, found: set[Gid]) -> str:
        """Return the first GID's interface, if the host has it. That GID is made from its MAC address."""
        first = min(found, key=lambda gid: gid.index, default=None)
        if first is None or not first.is_link_local:
            return ""
        mac = self._files.text(f"{self._class_net}/{first.netdev}/address").replace(":", "")
        return first.netdev if mac and IPv6Address(first.address).packed.hex().endswith(mac[-6:]) else ""


def _parse_subnet_prefix(gid: str) -> str:
    """Return the upper half of an InfiniBand GID, as the kernel spells it, or "" for an empty slot."""
    groups = gid.split(":")
    if [len(group) for group in groups] != [4] * 8:
        raise ValueError(f"{gid} is not a GID")
    return "" if gid == EMPTY_SLOT else ":".join(groups[:4])


@lru_cache(maxsize=256)  # every reading finds the same few
def _parse_address(text: str) -> str:
    """Return a GID's IP address, or "" for an empty slot and for 169.254.0.0/16, a sign of failed DHCP."""
    if text == EMPTY_SLOT:
        return ""
    gid = IPv6Address(text)
    return "" if gid.ipv4_mapped and gid.ipv4_mapped.is_link_local else str(gid.ipv4_mapped or gid)


def _ipv6_addresses(index: int) -> set[str]:
    """Read a link's addresses from /proc, which unlike netlink does not wait for the network lock."""
    try:
        rows = map(str.split, IPV6_ADDRESSES.read_text(errors="replace").splitlines())
    except FileNotFoundError:  # The kernel has IPv6 off.
        return set()
    return {str(IPv6Address(int(row[0], 16))) for row in rows if int(row[1], 16) == index}


STATE = re.compile(r"(?:\d+: )?(<unknown>|[A-Z][A-Za-z_ ]+[A-Za-z])(?: \(\))?")  # 4: ACTIVE
RATE = re.compile(r"(\d{1,6}(?:\.\d+)?) Gb/sec")  # 400 Gb/sec (4X NDR)
FORCED_CLASS = re.compile(r"Global tclass=(\d{1,3})")
PARTITION_BITS = 0x7FFF  # The top bit of a P_Key only marks full membership.
# ACTIVE_DEFER is an active link in the moment of retraining.
UP_STATES = frozenset({"ACTIVE", "ACTIVE_DEFER"})
STATES = UP_STATES | {"NOP", "DOWN", "INIT", "ARMED"}
# Each counter may cost a firmware command, so those that only break traffic down by type are skipped.
UNREAD_COUNTERS = frozenset({
    "lifespan",  # a setting, although its file is among the counters
    "multicast_rcv_packets", "multicast_xmit_packets", "unicast_rcv_packets", "unicast_xmit_packets",
    "roce_slow_restart_cnps", "roce_slow_restart_trans",
    "rx_atomic_requests", "rx_dct_connect", "rx_read_requests", "rx_write_requests",
})  # fmt: skip


class DeviceReader:
    """Reads one device's ports from sysfs. The RDMA collector keeps it for as long as the device exists."""

    def __init__(
        self,
        entry: os.DirEntry[str],
        pci_address: str,
        grace_period: float,
        traffic: JobTraffic,
        *,
        is_new: bool,
    ) -> None:
        self.name = entry.name
        self.pci_address = pci_address
        self.inode = entry.inode()
        self.vpd: Vpd | None = None  # until it has been read
        self._folder = entry.path
        self._class_net = str(Path(entry).parents[1] / "net")
        self._traffic = traffic
        self._guard = HungReadGuard(f"read {entry.name}", grace_period)
        self._files = FileReader(self._guard)
        self._port_names = FileReader(self._guard)  # Many drivers refuse that read, which is no error.
        self._uplinks = Uplinks(self._folder, self._class_net, self._port_names)
        self._gid_tables: dict[str, GidTable] = {}
        self._training: defaultdict[int, Training] = defaultdict(lambda: Training(is_new=is_new))

    @property
    def errors(self) -> int:
        return self._files.errors

    @property
    def blocked_files(self) -> tuple[str, ...]:
        return tuple(path.removeprefix(f"{self._folder}/") for path in self._guard.blocked)

    async def read(self, deadline: Deadline) -> list[RdmaPort]:
        """Read all cabled ports. Raises TimeoutError if the device as a whole does not answer."""
        return await self._guard.run(self._read_ports, deadline)

    def read_vpd(self) -> None:
        if self.vpd is not None:  # It was read for another PCI function of the same card.
            return
        try:
            self.vpd = parse_vpd(Path(self._folder, "device/vpd").read_bytes())
        except OSError as error:
            raise_if_shortage(error)
            # Many cards have no VPD, and only root may read it. If the device has just vanished, try again
            # later.
            self.vpd = Vpd() if Path(self._folder).exists() else None

    def _read_ports(self) -> list[RdmaPort]:
        numbers = self._files.numbered(f"{self._folder}/ports")
        uplinks = self._uplinks.read(len(numbers)) if self._is_switchdev(numbers) else {}
        cabled = sorted(uplinks) or numbers
        return [self._read_port(number, cabled, uplinks.get(number)) for number in cabled]

    def _is_switchdev(self, numbers: list[int]) -> bool:
        """Detect switchdev mode, in which mlx5 has a port for each possible function, and no GID table."""
        if len(numbers) < 2 or link_name(f"{self._folder}/device/driver") != "mlx5_core":
            return False
        first = f"{self._folder}/ports/{numbers[0]}"
        return (
            not self._files.names(f"{first}/gids") and self._files.text(f"{first}/link_layer") == "Ethernet"
        )

    def _read_port(self, number: int, cabled: list[int], uplink: str | None) -> RdmaPort:
        """Read one port. `uplink` is its interface if the device is in switchdev mode."""
        files, folder = self._files, f"{self._folder}/ports/{number}"
        link_layer = files.text(f"{folder}/link_layer")
        state = files.value(f"{folder}/state", _parse_port_state) or ""
        if uplink is not None:
            gids, netdev = GidSummary(has_routable=False, has_link_local=False), uplink
        else:
            gids = self._gid_table(folder).read() if link_layer == "Ethernet" else GidSummary()
            netdev = gids.netdev or self._own_netdev(number, link_layer, only_port=len(cabled) == 1)
        prefix = files.value(f"{folder}/gids/0", _parse_subnet_prefix) if link_layer == "InfiniBand" else ""
        # The device's own counters go to its first port alone, so that sums stay right.
        device_counters = self._counters(f"{self._folder}/hw_counters") if number == cabled[0] else {}
        pci_id = self._pci_id()
        return RdmaPort(
            device=self.name,
            port=number,
            link_layer=link_layer,
            up=state in UP_STATES if state else None,
            training=self._training[number].goes_on(up=state in UP_STATES),
            state=state,
            physical_state=files.value(f"{folder}/phys_state", _parse_state) or "",
            rate_bytes_per_second=files.value(f"{folder}/rate", _parse_rate),
            rated_bytes_per_second=self.vpd.rated_bytes_per_second(link_layer) if self.vpd else None,
            netdev=netdev,
            pci_address=self.pci_address,
            pci_id=pci_id,
            virtual_function=is_virtual_function(self._folder),
            model=files.text(f"{self._folder}/board_id") or pci_id,  # not every driver names its board
            serial=self.vpd.serial if self.vpd else "",
            driver=link_name(f"{self._folder}/device/driver"),
            firmware=files.text(f"{self._folder}/fw_ver"),
            subnet_prefix=prefix or "",
            pkey=self._pkey(folder) if link_layer == "InfiniBand" else "",
            roce_v2_gid=gids.has_routable,
            link_local_gid=gids.has_link_local,
            gids=gids.gids,
            switchdev=uplink is not None,
            traffic_class=self._traffic_class(number),
            service_level=self._traffic.service_level,
            counters=self._counters(f"{folder}/counters"),
            hw_counters=device_counters | self._counters(f"{folder}/hw_counters"),
        )

    def _gid_table(self, port_folder: str) -> GidTable:
        table = GidTable(port_folder, self._class_net, self._files, self._traffic)
        return self._gid_tables.setdefault(port_folder, table)

    def _traffic_class(self, port: int) -> int:
        """Return the jobs' traffic class, unless NVIDIA's own driver forces one on the whole port."""
        forced = FORCED_CLASS.match(self._files.text(f"{self._folder}/tc/{port}/traffic_class"))
        return int(forced[1]) if forced else self._traffic.traffic_class

    def _pkey(self, port_folder: str) -> str:
        pkey = self._traffic.pkey
        if pkey is None:
            pkey = self._files.value(f"{port_folder}/pkeys/{self._traffic.pkey_index}", partial(int, base=16))
        partition = (pkey or 0) & PARTITION_BITS
        return f"{partition:#06x}" if partition else ""

    def _counters(self, folder: str) -> dict[str, int]:
        return {
            name: value
            for name in self._files.names(folder)
            if name not in UNREAD_COUNTERS and (value := self._files.counter(f"{folder}/{name}")) is not None
        }

    def _pci_id(self) -> str:
        # A subfunction's parent is an auxiliary device, which lies in the PCI function's folder.
        for folder in (f"{self._folder}/device", f"{self._folder}/device/.."):
            if vendor := self._files.text(f"{folder}/vendor"):
                return f"{vendor}:{self._files.text(f'{folder}/device')}"
        return ""

    def _own_netdev(self, port: int, link_layer: str, *, only_port: bool) -> str:
        """Find the port's interface on the same PCI function."""
        folder = f"{self._folder}/device/net"
        # Shortest first: an IPoIB partition (ib0.8001) lies beside its parent, and extends its name.
        names = sorted(self._files.names(folder), key=len)
        if link_layer == "Ethernet" and len(names) > 1:
            port_names = {name: self._port_names.text(f"{folder}/{name}/phys_port_name") for name in names}
            names = [name for name in names if not REPRESENTOR.fullmatch(port_names[name])]
        for name in names:
            if only_port or self._files.value(f"{folder}/{name}/dev_port", int) == port - 1:
                return name
        return ""


def _parse_state(text: str) -> str:
    if not (match := STATE.fullmatch(text)):
        raise ValueError(f"{text} is not a state")
    return match[1]


def _parse_port_state(text: str) -> str:
    if (state := _parse_state(text)) not in STATES:
        raise ValueError(f"{text} is not a port's state")
    return state


def _parse_rate(text: str) -> float:
    if not (match := RATE.match(text)):
        raise ValueError(f"{text} is not a rate")
    return float(match[1]) * BYTES_PER_GIGABIT
