"""What a backend must supply so that its probes can run: lanes, a worker's command, and a review."""

import functools
import re
import resource
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import MIB, BackendSpec
from ringwatch.model.findings import Finding
from ringwatch.model.network import BYTES_PER_WORD
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Report, SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.topology.rails import Rail

ENOUGH = 64 * MIB
CAP_IPC_LOCK = 14


# MERGED: Tells whether workers may pin enough memory for RDMA.


def memlock_limit() -> int | None:
    """The bytes that this process and its children may lock, or None for any number."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    exempt = effective is not None and int(effective[1], 16) >> CAP_IPC_LOCK & 1
    return None if exempt or limit == resource.RLIM_INFINITY else limit


@functools.cache
def memlock_caveat() -> str:
    """Words for a fault's evidence, if the limit could be its cause."""
    limit = memlock_limit()
    if limit is None or limit >= ENOUGH:
        return ""
    return (
        f"the agent may lock only {limit // 1024} KiB of memory (memlock), which can be too little for RDMA"
    )


class NodeView(Struct, frozen=True, kw_only=True):
    """What is known of this node now."""

    rails: Sequence[Rail] = ()
    readings: Readings = Readings()
    address: str = ""  # where peers reach the agent


class Launch(Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    lanes: Mapping[str, Mapping[str, Any]]  # each rail's settings for the worker
    pinned: Mapping[str, str | None] = {}
    gpu_uuid: str = ""


class Backend(ABC):
    backend: ClassVar[BackendSpec]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.node = NodeView()

    def update(self, node: NodeView) -> None:
        self.node = node

    @abstractmethod
    def suits(self, rail: Rail) -> bool:
        """Whether `auto` picks this backend for a rail."""

    @abstractmethod
    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        """As a scheduled ring finds it, or one that somebody has asked for."""

    @abstractmethod
    def launch(self, rails: Sequence[Rail]) -> Launch: ...

    def review(self, rail: Rail, report: Report, log: str) -> Report | Obstacle:
        """Add what the library's log tells, or find that the report does not count."""
        return report

    def findings(self) -> list[Finding]:
        return []

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        """The last look before a worker starts."""
        return None

    async def guard(
        self, launch: Launch, worker: Worker, override: AdmissionOverride | None
    ) -> Obstacle | None:
        """Runs beside a worker, and returns an obstacle if the worker must give way."""
        return None

    def port_folder(self, rail: Rail) -> str:
        return f"{self.settings.sysfs}/class/infiniband/{rail.nic.device}/ports/{rail.nic.port}"

    def traffic_counters(self, rail: Rail) -> dict[str, int]:
        """The files that count a card's bytes, with their units. RDMA bypasses the interface's counters."""
        sysfs, nic = self.settings.sysfs, rail.nic
        counters = {f"{sysfs}/class/net/{nic.netdev}/statistics/{way}_bytes": 1 for way in ("rx", "tx")}
        if rail.is_rdma:
            folder = f"{self.port_folder(rail)}/counters"
            counters |= {f"{folder}/port_{way}_data": BYTES_PER_WORD for way in ("rcv", "xmit")}
        return counters


def interface_obstacle(rail: Rail, own_address: str) -> Obstacle | None:
    """What keeps sockets from using a rail."""
    if rail.interface is None:
        return _absent(rail, rail.nic.netdev or f"an interface for {rail.nic.device}")
    if rail.nic.away:
        return _back_from_pod(rail)
    if not rail.interface.up:
        return _down(rail, f"{rail.interface.name} is down")
    if rail.address(own_address) is None:
        return Obstacle(SkipReason.NO_ADDRESS, f"{rail.interface.name} has no IP address to probe from")
    return None


def port_obstacle(rail: Rail) -> Obstacle | None:
    """What keeps verbs from using a rail."""
    port = rail.port
    if port is None:
        return _absent(rail, f"an RDMA port for {rail.nic.device}")
    if port.switchdev:
        return Obstacle(
            SkipReason.UNSUPPORTED, f"{port.device} is in switchdev mode, so only its VFs have RoCE"
        )
    # A pod that takes a card's interface also brings it down and up as it pleases.
    if port.roce_v2_gid is False and rail.interface is None and (port.up or not rail.nic.netdev):
        return Obstacle(
            SkipReason.NO_DEVICE, f"{port.device} has no interface on the host; a pod may have it"
        )
    if rail.nic.away and not port.up:
        return _back_from_pod(rail)
    if port.up is None:
        return Obstacle(SkipReason.NO_READINGS, f"the state of {port.device} cannot be read")
    if not port.up:
        return _down(rail, f"{port.device} port {port.port} is {port.state} ({port.physical_state})")
    if port.roce_v2_gid is False and not rail.is_link_local:
        return Obstacle(
            SkipReason.NO_GID, f"{port.device} has no RoCE v2 GID, as {port.netdev} has no routable address"
        )
    return None


def roce_mtu(rail: Rail) -> int | None:
    """On RoCE the interface's MTU sets the port's. IPoIB's MTU has no bearing on RDMA."""
    return rail.interface.mtu_bytes if rail.interface and rail.nic.link_layer == "Ethernet" else None


def _down(rail: Rail, state: str) -> Obstacle:
    """After a reboot a port needs time to train. The health rules decide when it has had enough."""
    if rail.nic.awaited:
        return Obstacle(SkipReason.NO_DEVICE, f"{state}, and has not been up since the node booted")
    return Obstacle(SkipReason.PORT_DOWN, state)


def _back_from_pod(rail: Rail) -> Obstacle:
    return Obstacle(
        SkipReason.NO_DEVICE, f"{rail.nic.netdev} has been away, as in a pod, and is not set up here again"
    )


def _absent(rail: Rail, what: str) -> Obstacle:
    if not rail.readable:
        return Obstacle(SkipReason.NO_READINGS, f"the sensor that would show {what} is failing")
    return Obstacle(SkipReason.NO_DEVICE, f"this node does not have {what} now; it may be dead, or in a pod")
