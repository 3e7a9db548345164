"""The fixed properties of each backend, and the timeouts that follow from its settings."""

from msgspec import Struct
from msgspec.structs import replace

MIB = 1 << 20
TRIES = 3  # the most that a worker tries each hop; workers/ has the same number
STARVED_SHARE = 0.25  # a worker that waits for a CPU for this share of a deadline is starved


class BackendSpec(Struct, frozen=True, kw_only=True):
    """What settings, commands and blame rules know of a backend. Its code is in probes/backends/."""

    name: str
    default_interval: float
    default_timeout: float
    payload_bytes: int
    phases: int  # such as tcp's connect and hop. Each has its own deadline
    timing_noise: float  # seconds by which two healthy hops can differ
    max_workers: int
    one_lane_per_worker: bool = False
    fails_as_one: bool = False  # one member's dead link fails every hop of the ring
    has_trains: bool = False  # its worker times the middle of each payload, to find slow ports
    on_gpus: bool = False  # a node is in one such ring at a time, of whichever backend

    @property
    def bytes_per_probe(self) -> int:
        """The most that one member sends on one lane. The extra payload covers headers and an all-reduce."""
        return (TRIES + 1) * self.payload_bytes


TCP = BackendSpec(
    name="tcp",
    default_interval=15,
    default_timeout=1.5,  # outlasts one lost SYN; a verdict takes three of these
    payload_bytes=MIB,
    phases=2,
    timing_noise=0.005,
    max_workers=12,
    has_trains=True,
)
RDMA = BackendSpec(
    name="rdma",
    default_interval=15,
    default_timeout=2,
    payload_bytes=MIB,
    phases=2,
    timing_noise=0.001,
    max_workers=12,
    has_trains=True,
)
NCCL = BackendSpec(
    name="nccl",
    default_interval=300,
    default_timeout=20,
    payload_bytes=4 * MIB,
    phases=4,
    timing_noise=0.005,
    max_workers=1,  # each holds a CUDA context of some hundred MiB
    one_lane_per_worker=True,  # NCCL reads its environment once per process
    fails_as_one=True,
    on_gpus=True,
)
PADDLE = BackendSpec(
    name="paddle",
    default_interval=1800,
    default_timeout=30,  # twice this must cover importing the framework from a shared file system
    payload_bytes=4 * MIB,
    phases=4,
    timing_noise=0.05,  # gloo copies on a thread of its own, whose waits for a CPU are not measured
    max_workers=1,
    one_lane_per_worker=True,
    fails_as_one=True,
    on_gpus=True,
)
TORCH = replace(PADDLE, name="torch")
BACKENDS = {spec.name: spec for spec in (RDMA, NCCL, PADDLE, TORCH, TCP)}


class Timing(Struct, frozen=True):
    """A backend's interval and phase deadline, and the limits that follow from them, in seconds."""

    interval: float
    timeout: float
    phases: int

    @property
    def control(self) -> float:
        """The timeout for a peer's answer that needs no worker."""
        return min(self.timeout, 5)

    @property
    def offer(self) -> float:
        """The timeout for a worker to start and open its devices. A busy node starts it late."""
        return self.timeout * 2

    @property
    def run(self) -> float:
        """The timeout for a worker's report. The worker times each phase, so this only catches a hang."""
        return self.timeout * (self.phases + 1) + 1

    @property
    def stale(self) -> float:
        """The age at which a result no longer describes the lane."""
        return 3 * self.interval + self.offer + self.run
