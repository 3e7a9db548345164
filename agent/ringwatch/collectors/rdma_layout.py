"""What a card's vital product data (VPD) says. It takes the card long to give, and never changes."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ringwatch.collectors.base import raise_if_shortage
from ringwatch.collectors.links import NLM_F_DUMP, attribute, attributes, request, text
from ringwatch.collectors.sysfs import FileReader

# An interface's `phys_port_name`, as net/devlink/port.c spells it.
UPLINK = re.compile(r"p\d+(s\d+)?")
REPRESENTOR = re.compile(r"(c\d+)?pf\d+([vs]f\d+)?")

# From rdma/rdma_netlink.h.
NETLINK_RDMA = 20
NLDEV_GET, NLDEV_PORT_GET = 5 << 10 | 1, 5 << 10 | 5
ATTR_DEV_INDEX, ATTR_DEV_NAME, ATTR_PORT_INDEX, ATTR_NDEV_NAME = 1, 2, 3, 51
NUMBER = struct.Struct("=I")

READINGS_PER_SEARCH = 20  # a search costs a firmware command for each port, and there can be hundreds

# HGX B200 and B300 manage their NVSwitches through a ConnectX card with this mark. It is not on the
# fabric, and reading its counters fills the kernel log.
MANAGEMENT_MARK = b"SMDL=SW_MNG"
LARGE_RESOURCE, READ_ONLY_RESOURCE = 0x80, 0x90
HEADER_BYTES = 3  # a resource has a tag and two bytes of length; a field has two letters and one


# MERGED: Tells the RDMA devices and ports that have a cable from those that only look as if they had.


def is_sub_device(class_device: str) -> bool:
    """Whether it is an SMI device, through which a subnet manager reaches the planes of another's port.

    It shares that device's PCI function and has no verbs. Until ib_uverbs is loaded neither has, but
    it has a port for each plane.
    """
    files, function = FileReader(), f"{class_device}/device"
    name = class_device.rpartition("/")[2]
    others = [each for each in files.names(f"{function}/infiniband") if each != name]
    if not others:
        return False
    verbs = f"{function}/infiniband_verbs"
    if with_verbs := {files.text(f"{verbs}/{each}/ibdev") for each in files.names(verbs)}:
        return name not in with_verbs
    ports = len(files.numbered(f"{class_device}/ports"))
    return any(0 < len(files.numbered(f"{function}/infiniband/{each}/ports")) < ports for each in others)


class Uplinks:
    """The cabled ports of an mlx5 device in switchdev mode. Its other ports represent functions."""

    def __init__(self, class_device: str, class_net: str, files: FileReader) -> None:
        self._folder = class_device
        self._class_net = class_net
        self._files = files
        self._found: dict[int, str] = {}
        self._readings_left = 0

    def read(self, ports: int) -> dict[int, str]:
        """Each uplink's interface by port number. `ports` is how many the device has in all."""
        is_renamed = not all(Path(self._class_net, name).exists() for name in self._found.values())
        if is_renamed or not self._readings_left:
            self._found = self._from_netlink() or self._from_sysfs(ports)
            self._readings_left = READINGS_PER_SEARCH
        self._readings_left -= 1
        return self._found

    def _from_netlink(self) -> dict[int, str]:
        """Empty in a container that has the host's /sys but not its network."""
        try:
            netdevs = netdevs_by_port(self._folder.rpartition("/")[2])
        except OSError as error:
            raise_if_shortage(error)
            return {}
        return {port: name for port, name in netdevs.items() if self._is_uplink(f"{self._class_net}/{name}")}

    def _from_sysfs(self, ports: int) -> dict[int, str]:
        """Each function's ports end with its uplink. This takes all functions to have equally many."""
        uplinks = list(self._uplink_folders())
        if not uplinks:
            return {ports: ""}
        if Path(uplinks[0], "bonding_slave").exists():  # The first function's uplink stands for all.
            return {(ports + len(uplinks) - 1) // len(uplinks): uplinks[0].name}
        return {ports // len(uplinks) * place: each.name for place, each in enumerate(uplinks, start=1)}

    def _uplink_folders(self) -> Iterator[Path]:
        """On this device's function, and on those of the card that have given their ports to it."""
        own = Path(self._folder, "device").resolve()
        card = own.name.partition(".")[0]
        for function in (own.with_name(name) for name in self._files.names(str(own.parent))):
            if function != own and (not function.name.startswith(card) or (function / "infiniband").exists()):
                continue
            interfaces = (function / "net" / name for name in self._files.names(f"{function}/net"))
            yield from (each for each in interfaces if self._is_uplink(str(each)))

    def _is_uplink(self, interface_folder: str) -> bool:
        return bool(UPLINK.fullmatch(self._files.text(f"{interface_folder}/phys_port_name")))


def netdevs_by_port(device: str) -> dict[int, str]:
    """As `rdma link show` gives them. A port whose interface is in another namespace is left out."""
    netdevs = {}
    for each in _dump(NLDEV_GET, b""):
        if text(each[ATTR_DEV_NAME]) == device:
            for port in _dump(NLDEV_PORT_GET, attribute(ATTR_DEV_INDEX, each[ATTR_DEV_INDEX])):
                if ATTR_NDEV_NAME in port:
                    netdevs[NUMBER.unpack(port[ATTR_PORT_INDEX])[0]] = text(port[ATTR_NDEV_NAME])
    return netdevs


def _dump(command: int, payload: bytes) -> list[dict[int, bytes]]:
    answers = request(command, NLM_F_DUMP, payload, NETLINK_RDMA)
    return [attributes(each.payload) for each in answers]


class Vpd(NamedTuple):
    serial: str = ""
    management: bool = False


def parse_vpd(data: bytes) -> Vpd:
    """What is torn or missing stays empty."""
    serial = dict(_fields(_read_only_resource(data))).get(b"SN", b"").decode(errors="replace").strip(" \0")
    return Vpd(serial if serial.isascii() and serial.isprintable() else "", MANAGEMENT_MARK in data)


def _read_only_resource(data: bytes) -> bytes:
    while data and data[0] & LARGE_RESOURCE:
        end = HEADER_BYTES + int.from_bytes(data[1:HEADER_BYTES], "little")
        if data[0] == READ_ONLY_RESOURCE:
            return data[HEADER_BYTES:end]
        data = data[end:]
    return b""


def _fields(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while len(data) >= HEADER_BYTES and (end := HEADER_BYTES + data[2]) <= len(data):
        yield data[:2], data[HEADER_BYTES:end]
        data = data[end:]
