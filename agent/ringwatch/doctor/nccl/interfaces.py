"""The interfaces as getifaddrs lists them, and NCCL's choice among them, which follows that order."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface
from typing import NamedTuple

from ringwatch.config.nccl import NameList
from ringwatch.doctor.nccl.variables import Variables

Ip = IPv4Address | IPv6Address

IFNAME = "NCCL_SOCKET_IFNAME"
MAX_INTERFACES = 16
IFF_RUNNING = 0x40
ADDRESS_BYTES = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}  # offset and length in a sockaddr
IP_VERSIONS = {"AF_INET": 4, "AF_INET6": 6}


class SocketAddress(NamedTuple):
    interface: str
    address: IPv4Interface | IPv6Interface
    running: bool = True

    def __str__(self) -> str:
        return f"{self.interface} ({self.address.ip})"


class _IfAddrs(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def read_addresses() -> list[SocketAddress]:
    """This waits for the kernel's lock on the network: keep it off the event loop."""
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), f"getifaddrs: {os.strerror(ctypes.get_errno())}")
    try:
        return list(_walk(first.value))
    finally:
        libc.freeifaddrs(first)


def _walk(pointer: int | None) -> Iterator[SocketAddress]:
    while pointer:
        entry = _IfAddrs.from_address(pointer)
        pointer = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else None
        if family in ADDRESS_BYTES:
            offset, length = ADDRESS_BYTES[socket.AddressFamily(family)]
            packed, mask = (
                ctypes.string_at(each + offset, length) for each in (entry.address, entry.netmask)
            )
            address = ipaddress.ip_interface((packed, int.from_bytes(mask).bit_count()))
            yield SocketAddress(entry.name.decode(errors="replace"), address, bool(entry.flags & IFF_RUNNING))


def is_named(variables: Variables) -> bool:
    """NCCL takes a value of one character for none."""
    return len(variables.text(IFNAME)) > 1


def socket_interfaces(
    variables: Variables, addresses: Sequence[SocketAddress], root: Ip | None
) -> list[SocketAddress]:
    """Those that sockets carry data on. `root` is the address in NCCL_COMM_ID."""
    if is_named(variables):
        return _selected(variables.text(IFNAME), variables, addresses)
    last_resorts = ["docker", "lo", *(["virbr"] if variables.version >= (2, 28) else [])]
    choices = [
        _selected("ib", variables, addresses),
        _in_subnet_of(root, addresses),
        *(_selected(names, variables, addresses) for names in ("^" + ",".join(last_resorts), *last_resorts)),
    ]
    return next(filter(None, choices), [])


def bootstrap_interface(
    variables: Variables, addresses: Sequence[SocketAddress], root: Ip | None
) -> SocketAddress | None:
    """NCCL_COMM_ID beats NCCL_SOCKET_IFNAME here."""
    if "NCCL_COMM_ID" in variables:
        return next(iter(_in_subnet_of(root, addresses)), None)
    return next(iter(socket_interfaces(variables, addresses, root)), None)


def _selected(names: str, variables: Variables, addresses: Sequence[SocketAddress]) -> list[SocketAddress]:
    wanted = NameList.parse(names, MAX_INTERFACES)
    ip_version = IP_VERSIONS.get(variables.text("NCCL_SOCKET_FAMILY"))
    first_of_each: dict[str, SocketAddress] = {}
    for each in addresses:
        usable = (each.running or variables.version < (2, 28)) and each.address.ip != IPv6Address("::1")
        if usable and ip_version in (None, each.address.version) and wanted.selects(each.interface):
            first_of_each.setdefault(each.interface, each)
    return list(first_of_each.values())[:MAX_INTERFACES]


def _in_subnet_of(root: Ip | None, addresses: Sequence[SocketAddress]) -> list[SocketAddress]:
    return [each for each in addresses if root and root in each.address.network][:1]
