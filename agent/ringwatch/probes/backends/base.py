"""The `Backend` base class, and what backends share: checks of ports, memlock and a port's other traffic."""

import functools
import re
import resource
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct

from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import MIB, BackendSpec
from ringwatch.model.findings import Finding
from ringwatch.model.network import BYTES_PER_WORD, Interface, receive_bytes, transmit_bytes
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Report, SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.backends.library import LibraryCheck
from ringwatch.topology.rails import Rail, probe_gid

ENOUGH = 64 * MIB  # the lockable memory that RDMA needs
CAP_IPC_LOCK = 14


class NodeView(Struct, frozen=True, kw_only=True):
    """What is known of this node now."""

    rails: Sequence[Rail] = ()
    readings: Readings = Readings()
    address: str = ""  # where peers reach the agent


class Launch(Struct, frozen=True, kw_only=True):
    """How to start one worker."""

    argv: Sequence[str]
    lanes: Mapping[str, Mapping[str, Any]]  # each rail's settings for the worker
    pinned: Mapping[str, str | None] = {}  # environment variables; None unsets one
    gpu_uuid: str = ""


class Backend(ABC):
    """One kind of ring: its lanes, how to start its worker, and how to read the result.

    A subclass sets `spec`, and implements `lane` and `launch`. If its worker needs a library that
    may be missing, it also sets `library`, which `ProbeManager` keeps running.
    """

    spec: ClassVar[BackendSpec]
    library: LibraryCheck | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.node = NodeView()
        self.loads: defaultdict[str, PortLoad] = defaultdict(PortLoad)  # by the NIC's slot

    @classmethod
    def create(cls, settings: Settings, admission: GpuAdmission, changed: Callable[[], None]) -> Self:
        """Build the backend for `ProbeManager`. A backend that uses GPUs or a library overrides this."""
        return cls(settings)

    @property
    def nccl_version(self) -> str:
        """The NCCL version that this backend contributes to the node's config, if any."""
        return ""

    def update(self, node: NodeView) -> None:
        self.node = node

    def is_picked_by_auto(self, rail: Rail) -> bool:
        """Whether default settings run this backend on the rail. Otherwise an operator must name it."""
        return False

    @abstractmethod
    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        """Return the rail's lane, as a scheduled ring finds it, or a requested ring if `override` is set."""

    @abstractmethod
    def launch(self, rails: Sequence[Rail]) -> Launch:
        """Return the command and settings of a worker for these rails."""

    def review(self, rail: Rail, report: Report, log: str) -> Report | Obstacle:
        """Add details from the worker's log to a report, or return why the report does not count."""
        return report

    def findings(self) -> list[Finding]:
        return []

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        """Return why the worker must not start, or None. This is called right before it starts."""
        return None

    async def guard(
        self, launch: Launch, worker: Worker, override: AdmissionOverride | None
    ) -> Obstacle | None:
        """Watch while the worker runs, and return an obstacle if it must be stopped."""
        return None

    def port_folder(self, rail: Rail) -> str:
        """Return the sysfs folder of the rail's RDMA port."""
        return f"{self.settings.sysfs}/class/infiniband/{rail.nic.device}/ports/{rail.nic.port}"

    def port_settings(self, rail: Rail) -> dict[str, object]:
        """Return the settings that every worker needs to use verbs on the rail's port."""
        settings: dict[str, object] = {"port_folder": self.port_folder(rail)}
        if rail.nic.link_layer == "Ethernet":
            gid = probe_gid(rail)
            settings["gid"] = {"address": gid.address, "netdev": gid.netdev} if gid else None
        return settings

    def socket_settings(self, rail: Rail) -> dict[str, object]:
        """Return the settings that every worker needs to use sockets on the rail's interface."""
        return {"interface": rail.nic.netdev, "address": rail.address(self.node.address)}

    def socket_lane(self, rail: Rail) -> Lane:
        """Return the lane of a backend that uses sockets on the rail's interface."""
        address = rail.address(self.node.address) or ""
        return Lane(
            backend=self.spec.name,
            rail=rail.name,
            device=rail.nic.netdev or rail.nic.device,
            fabric=f"{rail.fabric} {'IPv6' if ':' in address else 'IPv4'}".strip(),
            obstacle=interface_obstacle(rail, self.node.address),
            mtu=rail.interface.mtu_bytes if rail.interface else None,
        )

    def traffic_counters(self, rail: Rail) -> dict[str, int]:
        """Return the files that count a NIC's bytes, with their units. RDMA bypasses the interface's."""
        sysfs, nic = self.settings.sysfs, rail.nic
        counters = {f"{sysfs}/class/net/{nic.netdev}/statistics/{way}_bytes": 1 for way in ("rx", "tx")}
        if rail.is_rdma:
            folder = f"{self.port_folder(rail)}/counters"
            counters |= {f"{folder}/port_{way}_data": BYTES_PER_WORD for way in ("rcv", "xmit")}
        return counters


def interface_obstacle(rail: Rail, own_address: str) -> Obstacle | None:
    """Return why sockets cannot use the rail, or None."""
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
    """Return why verbs cannot use the rail, or None."""
    port = rail.port
    if port is None:
        return _absent(rail, f"an RDMA port for {rail.nic.device}")
    if port.switchdev:
        return Obstacle(
            SkipReason.UNSUPPORTED, f"{port.device} is in switchdev mode, so only its VFs have RoCE"
        )
    # A pod that takes a NIC's interface may also bring it down and up at any time.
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
    """Return the interface's MTU on RoCE, where it sets the port's. IPoIB's MTU does not affect RDMA."""
    return rail.interface.mtu_bytes if rail.interface and rail.nic.link_layer == "Ethernet" else None


def memlock_limit() -> int | None:
    """Return the bytes that this process and its children may lock, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    exempt = effective is not None and int(effective[1], 16) >> CAP_IPC_LOCK & 1
    return None if exempt or limit == resource.RLIM_INFINITY else limit


@functools.cache
def memlock_caveat() -> str:
    """Return a note for a fault's evidence if the memlock limit could be its cause, or else ""."""
    limit = memlock_limit()
    if limit is None or limit >= ENOUGH:
        return ""
    return (
        f"the agent may lock only {limit // 1024} KiB of memory (memlock), which can be too little for RDMA"
    )


def _down(rail: Rail, state: str) -> Obstacle:
    """Return the obstacle for a port that is down.

    One that has not been up since a reboot may still be training, so the health rules judge it and the rings
    do not.
    """
    if rail.nic.awaited:
        return Obstacle(SkipReason.NO_DEVICE, f"{state}, and has not been up since the node booted")
    return Obstacle(SkipReason.PORT_DOWN, state)


def _back_from_pod(rail: Rail) -> Obstacle:
    return Obstacle(
        SkipReason.NO_DEVICE, f"{rail.nic.netdev} has been away, as in a pod, and is not set up here again"
    )


def _absent(rail: Rail, what: str) -> Obstacle:
    if not rail.readable:
        return Obstacle(SkipReason.NO_READINGS, f"the collector that would show {what} is failing")
    return Obstacle(SkipReason.NO_DEVICE, f"this node does not have {what} now; it may be dead, or in a pod")


HEADERS_SHARE = 0.15  # of a probe's payload, with the acknowledgements and at a small MTU
LIGHT_SHARE = 0.03  # of a train's rate; other traffic below that cannot make it look slow
SHORTEST_PERIOD = 5  # seconds; some cards update their counters only every second or two


class _Count(NamedTuple):
    time: float
    total: int


class PortLoad:
    """Decides whether other traffic on a port could have slowed a train. A backend has one for each NIC."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._readings: object = None
        self._last: _Count | None = None
        self._bytes_per_second: float | None = None
        self._counts_the_wire = False

    def update(self, rail: Rail, interfaces: Sequence[Interface]) -> None:
        if (readings := (rail.port, rail.interface)) == self._readings and self._bytes_per_second is not None:
            return
        self._readings, now = readings, self._clock()
        address = rail.nic.pci_address
        cards = [each.ethtool for each in interfaces if address and each.pci_address == address]
        on_wire = sum(each.get(f"{way}_bytes_phy", 0) for each in cards for way in ("rx", "tx"))
        self._counts_the_wire = on_wire > 0
        count = _Count(now, on_wire or _own_bytes(rail))
        if self._last is None or count.total < self._last.total:
            self._last, self._bytes_per_second = count, None
        elif now - self._last.time >= SHORTEST_PERIOD:
            self._bytes_per_second = (count.total - self._last.total) / (now - self._last.time)
            self._last = count

    def was_light(self, rate: float, port_bytes: int | None, own_bytes: int, seconds: float) -> bool:
        """Whether little else crossed the port during a probe that took `seconds` and reached `rate`.

        The counters that the worker reads leave out virtual functions, and may lag. So the load between
        the last readings counts too, where it shows more.
        """
        if port_bytes is None:
            return False
        light = LIGHT_SHARE * rate
        is_light_lately = self._bytes_per_second is not None and self._bytes_per_second <= light
        if port_bytes < own_bytes:
            return is_light_lately
        others = port_bytes - own_bytes * (1 + HEADERS_SHARE)
        return others <= light * seconds and (is_light_lately or not self._counts_the_wire)


def _own_bytes(rail: Rail) -> int:
    """Return the bytes that this host's interface and RDMA port have carried."""
    port, interface = rail.port, rail.interface
    counts = [receive_bytes(port), transmit_bytes(port)] if port else []
    counts += [interface.receive_bytes, interface.transmit_bytes] if interface else []
    return sum(filter(None, counts))
