"""Everything that the agent knows at one moment. Metrics and the status API are views of it."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from ringwatch.model.fabric import LeafStatus
from ringwatch.model.faults import Fault
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.model.health import Cable, DeviceIdentity, Fitness
from ringwatch.model.history import Silence
from ringwatch.model.jobs import JobStatus
from ringwatch.model.kernel import KernelReading
from ringwatch.model.network import Interface, NetdevReading, RdmaPort, RdmaReading
from ringwatch.model.node import Owner
from ringwatch.model.pci import PciReading
from ringwatch.model.rings import Obstacle, Report, Result, Ring, SkipReason
from ringwatch.model.state import Hold
from ringwatch.model.text import counted, first_few

DEVICES_SHOWN = 3
# While one of these fails, a fault could go unseen, so the node's verdict is unknown.
DEVICE_COLLECTORS = ("gpu", "rdma", "netdev", "kmsg", "pci")

# Intel's and Azure's Ethernet cards show an RDMA port whether or not anyone wants one.
ETHERNET_DRIVERS = ("ice", "i40e", "mana")


class Readings(Struct, frozen=True, kw_only=True):
    """The latest reading of each collector. None means that it failed or is stale."""

    gpu: GpuReading | None = None
    rdma: RdmaReading | None = None
    netdev: NetdevReading | None = None
    kmsg: KernelReading | None = None
    pci: PciReading | None = None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that NVML can open."""
        return self.gpu.gpus if self.gpu else ()

    @property
    def ports(self) -> tuple[RdmaPort, ...]:
        return self.rdma.ports if self.rdma else ()

    @property
    def interfaces(self) -> tuple[Interface, ...]:
        return self.netdev.interfaces if self.netdev else ()


class CollectorStatus(Struct, frozen=True, kw_only=True):
    name: str
    success: bool
    error: str = ""
    hung: bool = False  # it failed by giving no answer in time
    duration_seconds: float | None = None
    last_success: float | None = None


class State(StrEnum):
    OK = "ok"
    SUSPECT = "suspect"
    FAULTY = "faulty"
    UNKNOWN = "unknown"


class ProbeRecord(Struct, frozen=True, kw_only=True):
    """One entry of a lane's history."""

    time: float
    result: Result
    ring: Ring
    report: Report | None = None  # this node's own


class LaneStatus(Struct, frozen=True, kw_only=True):
    backend: str
    rail: str
    device: str
    port: int | None = None
    has_passed: bool = False  # in this boot or an earlier one
    state: State
    why_unknown: Obstacle | None
    faults: tuple[Fault, ...]
    results: dict[Result, int]
    skips: dict[SkipReason, int]
    bandwidth_bytes_per_second: float | None
    latency_seconds: float | None
    last_success: float | None
    transport: str
    gpudirect: bool | None
    history: tuple[ProbeRecord, ...]  # newest first
    last_logged_failure: ProbeRecord | None = None  # kept apart, since retests soon push it out of `history`


class LocalRingStatus(Struct, frozen=True, kw_only=True):
    """The NCCL ring among the node's own GPUs."""

    state: State
    why_unknown: Obstacle | None
    results: dict[str, int]
    last_success: float | None


class RailStatus(Struct, frozen=True, kw_only=True):
    name: str
    matched_by: str
    device: str
    port: int | None
    domain: str = ""


class Platform(Struct, frozen=True, kw_only=True):
    """What a vendor's ticket needs besides the devices' own versions. An empty field is not known."""

    product: str = ""
    kernel: str = ""
    nccl: str = ""  # that probes use


class Snapshot(Struct, frozen=True, kw_only=True):
    findings: tuple[Finding, ...]
    node: str
    slurm_name: str = ""  # where Slurm calls the node otherwise
    member: str
    version: str
    time: float
    members: int
    group: str = ""
    platform: Platform = Platform()
    holds: dict[str, Hold]
    silence: Silence | None = None
    backends: tuple[str, ...]
    rails: tuple[RailStatus, ...]
    lanes: tuple[LaneStatus, ...]
    leaves: tuple[LeafStatus, ...] = ()  # those whose uplinks this node tests
    local_ring: LocalRingStatus | None = None  # none if it is off, or the node has no GPU
    collectors: tuple[CollectorStatus, ...]
    readings: Readings
    parts: tuple[DeviceIdentity, ...] = ()
    cables: tuple[Cable, ...] = ()  # as the cabling file says
    neighbors: tuple[Cable, ...] = ()  # as the switches say
    owners: tuple[Owner, ...] = ()  # none while the `owners` collector fails
    jobs: tuple[JobStatus, ...] = ()  # without their processes' IDs
    known_gpus: GpuReading  # the last good reading, which still names the GPUs while NVML hangs
    awaited: tuple[str, ...] = ()  # devices that are missing, and still have time to come back
    isolated_rails: tuple[str, ...] = ()  # on which most peers are cut off
    fitness: Fitness = Fitness()

    def blind_spots(self) -> Iterator[str]:
        """Yield each reason why the agent could miss a fault of the node's devices or links."""
        failing = (each.name for each in self.collectors if not each.success)
        yield from (f"the {name} collector is failing" for name in failing if name in DEVICE_COLLECTORS)
        if self.holds:
            yield "the node is on hold"
        if (gpu := self.readings.gpu) and gpu.unreadable:
            yield f"{counted(len(gpu.unreadable), 'GPU')} cannot be read"
        if (rdma := self.readings.rdma) and rdma.stalled:
            yield f"{counted(len(rdma.stalled), 'RDMA device')} cannot be read"
        if self.awaited:
            yield f"waiting for {first_few(self.awaited, DEVICES_SHOWN)} to come back"
        if self.isolated_rails:
            yield f"most peers are cut off on {first_few(self.isolated_rails, DEVICES_SHOWN)}"

    def rails_of(self, finding: Finding) -> list[str]:
        """Return the rails that the finding's port, or its interface, is on."""
        ports = self.readings.ports
        behind = {(port.device, port.port) for port in ports if port.netdev and port.netdev == finding.device}
        return [
            rail.name
            for rail in self.rails
            if (rail.device == finding.device and finding.port in (None, rail.port))
            or (rail.device, rail.port) in behind
        ]


def incidental_cards(readings: Readings) -> set[str]:
    """Return the PCI addresses of ordinary NICs that show an RDMA port, but are on no RDMA fabric."""
    ports, interfaces = readings.ports, readings.interfaces
    cards = readings.pci.cards if readings.pci else ()
    virtual = {card.address for card in cards if card.virtual_function}
    # A cloud puts a virtual function beneath a guest's ordinary interface, only to make that faster.
    accelerators = virtual & {each.pci_address for each in interfaces if each.master and not each.bond_state}
    return accelerators | {port.pci_address for port in ports if port.driver in ETHERNET_DRIVERS} - {""}
