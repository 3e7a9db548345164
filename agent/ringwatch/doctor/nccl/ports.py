"""The RDMA ports as NCCL sees them, and the transport, ports and GIDs that it will choose.

Unlike the `rdma` collector, this reads every port, since NCCL does.
"""

from collections.abc import Sequence
from ipaddress import IPv6Address, ip_network
from pathlib import Path
from typing import NamedTuple

from ringwatch.collectors.rdma_layout import is_sub_device
from ringwatch.collectors.sysfs import FileReader, link_name
from ringwatch.config.nccl import GID_INDEX, MAX_DEVICES
from ringwatch.doctor.nccl.interfaces import Ip, SocketAddress, bootstrap_interface, socket_interfaces
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.doctor.software import NetworkLibraries

LINK_LAYERS = {"InfiniBand": "InfiniBand", "Ethernet": "RoCE"}  # NCCL skips any other

IB, SOCKET, PLUGIN = "IB", "Socket", "plugin"


class NcclGid(NamedTuple):
    address: IPv6Address
    roce_version: int | None

    @property
    def ip_version(self) -> int:
        return 4 if self.address.ipv4_mapped else 6

    @property
    def is_global(self) -> bool:
        return not self.address.is_unspecified and not self.address.is_link_local

    @property
    def routes(self) -> bool:
        return self.is_global and self.roce_version != 1

    def __str__(self) -> str:
        return f"{self.address.ipv4_mapped or self.address}, RoCE v{self.roce_version or '?'}"


EMPTY_GID = NcclGid(IPv6Address(0), None)


class NcclPort(NamedTuple):
    device: str
    number: int
    state: str
    kind: str  # InfiniBand, RoCE, or empty
    driver: str = ""
    gids: dict[int, NcclGid] | None = None  # the slots in use, of an active RoCE port whose table can be read

    @property
    def usable(self) -> bool:
        return self.state == "ACTIVE" and bool(self.kind)

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def read_ports(sysfs: Path) -> list[NcclPort]:
    """Read every port from sysfs. This can wait for firmware, so keep it off the event loop."""
    files, devices = FileReader(), f"{sysfs}/class/infiniband"
    ports = []
    for device in files.names(devices):
        if is_sub_device(f"{devices}/{device}"):
            continue  # It has no verbs, so NCCL never sees it.
        for number in files.numbered(f"{devices}/{device}/ports"):
            folder = f"{devices}/{device}/ports/{number}"
            state = files.text(f"{folder}/state").rpartition(" ")[2]
            kind = LINK_LAYERS.get(files.text(f"{folder}/link_layer"), "")
            gids = _read_gids(folder, files) if (state, kind) == ("ACTIVE", "RoCE") else None
            driver = link_name(f"{devices}/{device}/device/driver")
            ports.append(NcclPort(device, number, state, kind, driver, gids))
    return ports


def _read_gids(folder: str, files: FileReader) -> dict[int, NcclGid] | None:
    slots = files.numbered(f"{folder}/gids")
    gids = {}
    for slot in slots:
        address = files.value(f"{folder}/gids/{slot}", IPv6Address)
        if address and not address.is_unspecified:
            kind = files.text(f"{folder}/gid_attrs/types/{slot}")
            gids[slot] = NcclGid(address, {"v1": 1, "v2": 2}.get(kind[-2:]))
    return gids if slots else None


def exactly(ports: Sequence[NcclPort]) -> str:
    """Return the value of NCCL_IB_HCA that selects these ports and no others."""
    return "=" + ",".join(map(str, ports))


def selected_ports(variables: Variables, ports: Sequence[NcclPort]) -> list[NcclPort]:
    wanted = variables.hca_list
    return [port for port in ports if port.usable and wanted.selects(port.device, port.number)][:MAX_DEVICES]


def gid_index(variables: Variables, gids: dict[int, NcclGid]) -> int:
    """Return the GID slot that a RoCE port sends from. An explicit index wins, even if its slot is empty."""
    searches = variables.version >= (2, 21)
    if (index := variables.number(GID_INDEX, -1)) >= 0 or not searches:
        return max(index, 0)
    ip_version = 6 if variables.text("NCCL_IB_ADDR_FAMILY") == "AF_INET6" else 4
    roce_version = variables.number("NCCL_IB_ROCE_VERSION_NUM", 2)
    index = 0
    for slot, gid in gids.items():
        best = gids.get(index, EMPTY_GID)
        if gid.ip_version != ip_version or not _is_in_range(gid, variables.text("NCCL_IB_ADDR_RANGE")):
            continue
        is_better = best.roce_version != roce_version or not best.is_global
        is_wanted = gid.is_global and gid.roce_version == roce_version
        if best.ip_version != ip_version or (is_better and is_wanted):
            index = slot
    return index


def _is_in_range(gid: NcclGid, subnet: str) -> bool:
    """Apply NCCL_IB_ADDR_RANGE. NCCL ignores a range that it cannot parse, or of the other IP version."""
    try:
        network = ip_network(subnet, strict=False)
    except ValueError:
        return True
    if "/" not in subnet or network.version != gid.ip_version:
        return True
    return (gid.address.ipv4_mapped or gid.address) in network


class TransportPlan(NamedTuple):
    """The transport and the devices that NCCL will use between nodes."""

    transport: str | None  # None if NCCL will not start
    bootstrap: SocketAddress | None
    interfaces: list[SocketAddress]
    ports: list[NcclPort]  # empty unless the transport can use them
    gid_indexes: dict[str, int]

    def as_json(self) -> dict[str, object]:
        interfaces = [each.interface for each in self.interfaces]
        return {
            "transport": self.transport,
            "bootstrap": self.bootstrap.interface if self.bootstrap else None,
            "devices": interfaces if self.transport == SOCKET else list(map(str, self.ports)),
            "gid_indexes": self.gid_indexes,
        }


def plan_of(
    variables: Variables,
    addresses: Sequence[SocketAddress],
    root: Ip | None,
    ports: Sequence[NcclPort],
    libraries: NetworkLibraries,
) -> TransportPlan:
    bootstrap = bootstrap_interface(variables, addresses, root)
    interfaces = socket_interfaces(variables, addresses, root)
    opened = [] if is_ib_disabled(variables) else [port for port in ports if port.device in libraries.opened]
    chosen = selected_ports(variables, opened)
    # In NCCL's order. Only the plugin knows its name, so any name but IB and Socket counts as the plugin's.
    working = {PLUGIN: libraries.plugin, IB: chosen, SOCKET: interfaces}
    wanted = wanted_transport(variables)
    transport = next((name for name, works in working.items() if works and wanted in (None, name)), None)
    if not bootstrap or not interfaces:
        transport = None
    used = chosen if transport in (IB, PLUGIN) else []
    indexes = {str(port): gid_index(variables, port.gids) for port in used if port.gids is not None}
    return TransportPlan(transport, bootstrap, interfaces, used, indexes)


def wanted_transport(variables: Variables) -> str | None:
    if "NCCL_NET" not in variables:
        return None
    return {"ib": IB, "socket": SOCKET}.get(variables.text("NCCL_NET").lower(), PLUGIN)


def is_ib_disabled(variables: Variables) -> bool:
    return bool(variables.number("NCCL_IB_DISABLE", 0))


def verbs_names(variables: Variables) -> list[str]:
    own = variables.text("NCCL_IBVERBS_LIB") if variables.version >= (2, 30) else ""
    return [*filter(None, [own]), "libibverbs.so", "libibverbs.so.1"]


def plugin_names(variables: Variables) -> list[str]:
    if "NCCL_NET_PLUGIN" not in variables:
        return ["libnccl-net.so"]
    listed = (
        name for name in variables.text("NCCL_NET_PLUGIN").split(",") if name.lower() not in ("", "none")
    )
    return [form for name in listed for form in (name, f"libnccl-net-{name}.so")]
