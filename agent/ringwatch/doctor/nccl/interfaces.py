"""The network interfaces: which of them NCCL chooses for its sockets, and whether other nodes can reach it.

NCCL's choice follows the order in which getifaddrs lists the interfaces, so this module calls it too.
"""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface
from typing import NamedTuple

from ringwatch.config.nccl import NameList
from ringwatch.doctor.check import CheckResult, judged, with_commands
from ringwatch.doctor.nccl.variables import IFNAME, Variables
from ringwatch.model.catalogue.job import NO_SOCKET_INTERFACE, PEER_UNREACHABLE
from ringwatch.model.findings import Finding, Severity

Ip = IPv4Address | IPv6Address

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
    """List every interface's addresses. This takes a kernel lock, so keep it off the event loop."""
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


def _is_ifname_set(variables: Variables) -> bool:
    """Whether NCCL_SOCKET_IFNAME is in effect. NCCL ignores a value of one character."""
    return len(variables.text(IFNAME)) > 1


def socket_interfaces(
    variables: Variables, addresses: Sequence[SocketAddress], root: Ip | None
) -> list[SocketAddress]:
    """Return the interfaces on which NCCL's sockets carry data. `root` is the address in NCCL_COMM_ID."""
    if _is_ifname_set(variables):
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
    """Return the interface on which ranks first connect. NCCL_COMM_ID overrides NCCL_SOCKET_IFNAME."""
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


INTERFACE = "NCCL interface"
GLOO_IFNAME = "GLOO_SOCKET_IFNAME"
# Container runtimes and cluster networks give these names to devices that do not leave the machine.
HOST_ONLY_PREFIXES = (
    "docker",
    "br-",
    "virbr",
    "veth",
    "cni",
    "podman",
    "lxcbr",
    "lxdbr",
    "kube-",
    "nodelocaldns",
)


def interface_check(
    variables: Variables,
    addresses: Sequence[SocketAddress],
    bootstrap: SocketAddress | None,
    interfaces: Sequence[SocketAddress],
    *,
    multi_node: bool,
    toward_peers: set[str],
) -> CheckResult:
    """Check the interface on which NCCL's ranks find each other, and Gloo's.

    `toward_peers` are the addresses from which this machine reaches the job's other nodes.
    """
    outward = [each for each in addresses if not _why_unreachable(each)]
    best = min(outward, key=lambda each: str(each.address.ip) not in toward_peers, default=None)
    findings = list(_gloo_findings(variables.text(GLOO_IFNAME), addresses, best))
    if not bootstrap or not interfaces:
        return judged(INTERFACE, "none", [_none_found(variables, addresses, bootstrap, best), *findings])
    flaw = _why_unreachable(bootstrap)
    if flaw and (multi_node or (best and not _is_ifname_set(variables))):
        findings.append(
            PEER_UNREACHABLE.found(
                f"NCCL will tell other nodes to reach it on {bootstrap}, which {flaw}",
                bootstrap.interface,
                severity=Severity.WARNING if multi_node else Severity.INFO,
                fix=_ifname_fix(variables, best),
            )
        )
    return judged(INTERFACE, f"ranks meet on {bootstrap}", findings)


def _why_unreachable(each: SocketAddress) -> str:
    if not each.running:
        return "is down"
    if each.address.ip.is_loopback or each.interface.startswith(HOST_ONLY_PREFIXES):
        return "leads no further than this machine"
    return "has only a link-local address" if each.address.ip.is_link_local else ""


def _none_found(
    variables: Variables,
    addresses: Sequence[SocketAddress],
    bootstrap: SocketAddress | None,
    best: SocketAddress | None,
) -> Finding:
    if not bootstrap and "NCCL_COMM_ID" in variables:
        return NO_SOCKET_INTERFACE.found(
            f"no interface is in the subnet of {variables['NCCL_COMM_ID']}; {_available(addresses)}",
            fix=variables.fix("Frameworks hand out NCCL's ID themselves.", "NCCL_COMM_ID", None),
        )
    settings = " with ".join(
        str(variables[name]) for name in (IFNAME, "NCCL_SOCKET_FAMILY") if name in variables
    )
    return NO_SOCKET_INTERFACE.found(
        f"{settings or 'NCCL'} finds no interface that is up and has an address; {_available(addresses)}",
        fix=_ifname_fix(variables, best)
        or (variables.fix("Let NCCL choose.", IFNAME, None) if settings else ""),
    )


def _gloo_findings(
    names: str, addresses: Sequence[SocketAddress], best: SocketAddress | None
) -> Iterator[Finding]:
    """Check GLOO_SOCKET_IFNAME. Gloo has no patterns, so each name must be a whole interface's."""
    known = {each.interface for each in addresses}
    if names and not known.issuperset(names.split(",")):
        command = f"export {GLOO_IFNAME}={best.interface}" if best else f"unset {GLOO_IFNAME}"
        yield NO_SOCKET_INTERFACE.found(
            f"{GLOO_IFNAME}={names} names an interface that has no address here; {_available(addresses)}",
            fix=with_commands("Gloo takes whole names only, with no `^` or `=`.", command),
        )


def _ifname_fix(variables: Variables, best: SocketAddress | None) -> str:
    advice = "Name the interface that joins the nodes."
    return variables.fix(advice, IFNAME, f"={best.interface}") if best else ""


def _available(addresses: Sequence[SocketAddress]) -> str:
    first_of_each = {each.interface: each for each in reversed(addresses) if each.running}
    # A host has a veth for each pod.
    shown = [each for each in reversed(first_of_each.values()) if not each.address.ip.is_link_local]
    return f"here are {', '.join(map(str, shown))}" if shown else "none here has one"
