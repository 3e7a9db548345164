"""Everything that the agent knows at one moment. Metrics and the status API are views of it."""

from enum import StrEnum

from msgspec import Struct

from ringwatch.model.faults import Fault
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import GpuReading
from ringwatch.model.health import Cable, Part
from ringwatch.model.kernel import KernelReading
from ringwatch.model.memory import Hold
from ringwatch.model.netdev import NetdevReading
from ringwatch.model.owners import Owner
from ringwatch.model.pci import PciReading
from ringwatch.model.rdma import RdmaReading
from ringwatch.model.rings import Obstacle, Report, Result, Ring, Skip


class Readings(Struct, frozen=True, kw_only=True):
    """The latest reading of each sensor. None means that it failed or is stale."""

    gpu: GpuReading | None = None
    rdma: RdmaReading | None = None
    netdev: NetdevReading | None = None
    kmsg: KernelReading | None = None
    pci: PciReading | None = None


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


class Probe(Struct, frozen=True, kw_only=True):
    """One entry of a lane's history."""

    time: float
    result: Result
    ring: Ring
    report: Report | None = None  # this node's own


class LaneStatus(Struct, frozen=True, kw_only=True):
    backend: str
    rail: str
    device: str
    state: State
    why_unknown: Obstacle | None
    faults: tuple[Fault, ...]
    results: dict[Result, int]
    skips: dict[Skip, int]
    bandwidth_bytes_per_second: float | None
    latency_seconds: float | None
    last_success: float | None
    transport: str
    gpudirect: bool | None
    history: tuple[Probe, ...]  # newest first
    last_logged_failure: Probe | None = None  # a fault's retests have no log, and soon fill the history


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
    """What a vendor asks for, beyond the devices' own versions. Empty is "not known"."""

    product: str = ""
    kernel: str = ""
    nccl: str = ""  # that probes use


class Snapshot(Struct, frozen=True, kw_only=True):
    findings: tuple[Finding, ...]
    node: str
    member: str
    version: str
    time: float
    members: int
    group: str = ""
    platform: Platform = Platform()
    holds: dict[str, Hold]
    backends: tuple[str, ...]
    rails: tuple[RailStatus, ...]
    lanes: tuple[LaneStatus, ...]
    local_ring: LocalRingStatus | None = None  # none if it is off, or the node has no GPU
    collectors: tuple[CollectorStatus, ...]
    readings: Readings
    parts: tuple[Part, ...] = ()
    cables: tuple[Cable, ...] = ()
    owners: tuple[Owner, ...] = ()  # none while the `owners` collector fails
    known_gpus: GpuReading  # the last good reading, which still names the GPUs while NVML hangs
