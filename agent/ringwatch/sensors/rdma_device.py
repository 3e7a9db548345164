"""Reads the ports of one RDMA device. Any of these reads may be a firmware command, and block."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from ringwatch.config.nccl_variables import JobTraffic
from ringwatch.model.rdma import BYTES_PER_GIGABIT, RdmaPort
from ringwatch.sensors.base import raise_if_shortage
from ringwatch.sensors.detours import Detours
from ringwatch.sensors.rdma_gids import GidSummary, GidTable, parse_subnet_prefix
from ringwatch.sensors.rdma_layout import REPRESENTOR, Uplinks
from ringwatch.sensors.rdma_vpd import Vpd, parse_vpd
from ringwatch.sensors.sysfs import FileReader, is_virtual_function, link_name
from ringwatch.sensors.training import Training

STATE = re.compile(r"(?:\d+: )?(<unknown>|[A-Z][A-Za-z_ ]+[A-Za-z])(?: \(\))?")  # 4: ACTIVE
RATE = re.compile(r"(\d{1,6}(?:\.\d+)?) Gb/sec")  # 400 Gb/sec (4X NDR)
FORCED_CLASS = re.compile(r"Global tclass=(\d{1,3})")
PARTITION_BITS = 0x7FFF  # the top bit of a P_Key only tells full members from limited ones

# ACTIVE_DEFER is an active link in the moment of retraining.
UP_BY_STATE = {
    "NOP": False,
    "DOWN": False,
    "INIT": False,
    "ARMED": False,
    "ACTIVE": True,
    "ACTIVE_DEFER": True,
}
# Each counter may be a firmware command, so those that only break the traffic down are left alone.
UNREAD_COUNTERS = frozenset({
    "lifespan",  # It lies among the counters, but is a setting.
    "multicast_rcv_packets", "multicast_xmit_packets", "unicast_rcv_packets", "unicast_xmit_packets",
    "roce_slow_restart_cnps", "roce_slow_restart_trans",
    "rx_atomic_requests", "rx_dct_connect", "rx_read_requests", "rx_write_requests",
})  # fmt: skip


class DeviceReader:
    def __init__(
        self,
        name: str,
        folder: str,
        pci_address: str,
        inode: int,
        patience: float,
        traffic: JobTraffic,
        *,
        is_new: bool,
    ) -> None:
        self.name = name
        self.pci_address = pci_address
        self.inode = inode
        self.vpd: Vpd | None = None  # until it has been read
        self._folder = folder
        self._class_net = str(Path(folder).parents[1] / "net")
        self._traffic = traffic
        self._detours = Detours(f"read {name}", patience)
        self._files = FileReader(self._detours)
        self._port_names = FileReader(self._detours)  # Many drivers refuse that read, which is no error.
        self._uplinks = Uplinks(folder, self._class_net, self._port_names)
        self._gid_tables: dict[str, GidTable] = {}
        self._training: defaultdict[int, Training] = defaultdict(lambda: Training(is_new=is_new))

    @property
    def errors(self) -> int:
        return self._files.errors

    @property
    def blocked_files(self) -> tuple[str, ...]:
        return tuple(path.removeprefix(f"{self._folder}/") for path in self._detours.blocked)

    async def read(self, deadline: float) -> list[RdmaPort]:
        """Raises TimeoutError if the device as a whole does not answer."""
        return await self._detours.run(self._read_ports, deadline)

    def read_vpd(self) -> None:
        if self.vpd is not None:  # A sibling asked first.
            return
        try:
            self.vpd = parse_vpd(Path(self._folder, "device/vpd").read_bytes())
        except OSError as error:
            raise_if_shortage(error)
            # Many cards have none, and only root may read it. One that has just vanished is asked again.
            self.vpd = Vpd() if Path(self._folder).exists() else None

    def _read_ports(self) -> list[RdmaPort]:
        numbers = self._files.numbered(f"{self._folder}/ports")
        uplinks = self._uplinks.read(len(numbers)) if self._is_switchdev(numbers) else {}
        cabled = sorted(uplinks) or numbers
        return [self._read_port(number, cabled, uplinks.get(number)) for number in cabled]

    def _is_switchdev(self, numbers: list[int]) -> bool:
        """In that mode mlx5 has a port for each function that the card can have, and no table of GIDs."""
        if len(numbers) < 2 or link_name(f"{self._folder}/device/driver") != "mlx5_core":
            return False
        first = f"{self._folder}/ports/{numbers[0]}"
        return (
            not self._files.names(f"{first}/gids") and self._files.text(f"{first}/link_layer") == "Ethernet"
        )

    def _read_port(self, number: int, cabled: list[int], uplink: str | None) -> RdmaPort:
        """`uplink` is the port's interface if the device is in switchdev mode."""
        files, folder = self._files, f"{self._folder}/ports/{number}"
        link_layer = files.text(f"{folder}/link_layer")
        state = files.value(f"{folder}/state", _parse_port_state) or ""
        if uplink is not None:
            gids, netdev = GidSummary(has_routable=False, has_link_local=False), uplink
        else:
            gids = self._gid_table(folder).read() if link_layer == "Ethernet" else GidSummary()
            netdev = gids.netdev or self._own_netdev(number, link_layer, only_port=len(cabled) == 1)
        prefix = files.value(f"{folder}/gids/0", parse_subnet_prefix) if link_layer == "InfiniBand" else ""
        # The device's own counters go to its first port alone, so that sums stay right.
        device_counters = self._counters(f"{self._folder}/hw_counters") if number == cabled[0] else {}
        pci_id = self._pci_id()
        return RdmaPort(
            device=self.name,
            port=number,
            link_layer=link_layer,
            up=UP_BY_STATE.get(state),
            training=self._training[number].goes_on(up=UP_BY_STATE.get(state, False)),
            state=state,
            physical_state=files.value(f"{folder}/phys_state", _parse_state) or "",
            rate_bytes_per_second=files.value(f"{folder}/rate", _parse_rate),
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
        """NVIDIA's own driver can force one class on all of a port's traffic."""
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
        """The port's interface on the same PCI function."""
        folder = f"{self._folder}/device/net"
        # Shortest first: an IPoIB partition (ib0.8001) lies beside its parent, and extends its name.
        names = sorted(self._files.names(folder), key=len)
        if link_layer == "Ethernet" and len(names) > 1:
            read = self._port_names.text
            names = [
                name for name in names if not REPRESENTOR.fullmatch(read(f"{folder}/{name}/phys_port_name"))
            ]
        for name in names:
            if only_port or self._files.value(f"{folder}/{name}/dev_port", int) == port - 1:
                return name
        return ""


def _parse_state(text: str) -> str:
    if not (match := STATE.fullmatch(text)):
        raise ValueError(f"{text} is not a state")
    return match[1]


def _parse_port_state(text: str) -> str:
    if (state := _parse_state(text)) not in UP_BY_STATE:
        raise ValueError(f"{text} is not a port's state")
    return state


def _parse_rate(text: str) -> float:
    if not (match := RATE.match(text)):
        raise ValueError(f"{text} is not a rate")
    return float(match[1]) * BYTES_PER_GIGABIT
