"""The vocabulary of rings: who takes part, on what, and with which result."""

import re
from enum import StrEnum
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, field

from ringwatch.model.node import Location, NodeConfig, Switch
from ringwatch.model.text import rail_and_device

Offer = dict[str, Any]  # how to reach one member's worker; only workers look inside
JobName = Annotated[str, Meta(max_length=320)]  # a Slurm job's ID, or a pod's NAMESPACE/NAME
Duration = Annotated[float, Meta(ge=0)]  # a peer's negative time would make every healthy hop look slow
Rate = Annotated[float, Meta(gt=0)]  # bytes a second
# A missed deadline, as this end or its partner sees it.
OUT_OF_TIME = re.compile("[Tt]imed out|(reset|closed) by peer|Broken pipe|closed the connection")


class Result(StrEnum):
    """Worst first."""

    CORRUPT = "corrupt"
    DOWN = "down"
    SETUP = "setup"
    SLOW = "slow"
    SKIPPED = "skipped"
    OK = "ok"

    @property
    def failed(self) -> bool:
        return self not in (Result.OK, Result.SKIPPED)


class SkipReason(StrEnum):
    """Why a probe did not run, or does not count. docs/rings.md explains each."""

    # This node, until something changes.
    NO_DEVICE = "no_device"
    NO_ADDRESS = "no_address"
    NO_GID = "no_gid"
    NO_GPU = "no_gpu"
    NO_LIBRARY = "no_library"
    NO_READINGS = "no_readings"
    UNSUPPORTED = "unsupported"
    PORT_DOWN = "port_down"
    GPU_OWNED = "gpu_owned"
    HELD = "held"
    FAULTED = "faulted"
    NEVER_PASSED = "never_passed"
    WORKER_STUCK = "worker_stuck"
    # This node, this time.
    BUSY = "busy"
    OVER_BUDGET = "over_budget"
    STARVED = "starved"
    LOADED = "loaded"
    WORKER_FAILED = "worker_failed"
    SOCKET_FALLBACK = "socket_fallback"
    UNPROVEN = "unproven"
    STRAYS = "stray_connections"
    # The others.
    NO_PARTNER = "no_partner"
    PARTNER_LEFT = "partner_left"
    SILENT = "silent"
    PROTOCOL = "protocol"
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        """A newer peer may give a reason that this release does not know."""
        return cls("other")


class Direction(StrEnum):
    SEND = "send"
    RECEIVE = "receive"


class Mismatch(StrEnum):
    """Why two agents that reach each other cannot talk."""

    TOKEN = "token"
    CLOCK = "clock"
    TLS = "tls"


class Obstacle(Struct, frozen=True):
    """Why a probe did not run, or does not count."""

    reason: SkipReason
    detail: str = ""


class AdmissionOverride(Struct, frozen=True):
    """Marks a ring that an operator has requested. It need not wait for `gpu_idle_time`."""

    job: JobName = ""  # the caller's own job; its allocation does not block the ring, but its processes do


class Member(Struct, frozen=True):
    """An agent, as discovery lists it."""

    name: str  # HOST:PORT as the operator wrote it, so that it is the same on every node
    address: str
    port: int


class Lane(Struct, frozen=True, kw_only=True):
    """One backend on one rail of this node."""

    backend: str
    rail: str
    device: str
    port: int | None = None
    slot: str = ""  # the card, which stays the same when its rail or device is renamed
    optional: bool = False  # if it has passed for no node, the port is taken not to be meant for RDMA
    expected: bool = False  # the `expect` setting counts it, so it must work even if it never has
    fabric: str = ""  # lanes share a ring only when this is equal
    obstacle: Obstacle | None = None
    mtu: int | None = None
    caveat: str = ""  # a local condition that could explain a failure

    @property
    def is_down(self) -> bool:
        return self.obstacle is not None and self.obstacle.reason is SkipReason.PORT_DOWN

    def __str__(self) -> str:
        return f"{self.backend} on {rail_and_device(self.rail, self.device)}"


class Plan(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A member's place in one lane's ring."""

    rank: int
    offers: list[Offer]
    seed: int
    flow_label: int
    brief: bool = False  # one sound try is enough. The member sets it, for a scheduled ring


class TrainRate(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How fast the middle of a hop's payload was acknowledged."""

    rate: Rate
    link_bound: bool = False  # the network set the pace; otherwise it may be faster than this
    # The coordinator adds these from both members' reports.
    undisturbed: bool = False
    link_rate: Rate | None = None  # the lower of those that the two ports report


class End(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One member's view of a hop."""

    phase: str  # the last one entered: setup, connect, hop or allreduce
    error: str = ""
    corrupt: bool = False
    seconds: Duration | None = None  # the best try, on the end that times it
    latency: Duration | None = None
    cpu_wait: float = 0  # seconds in a try that the worker waited for a CPU
    train: TrainRate | None = None  # on the sending end

    @property
    def ran_out_of_time(self) -> bool:
        """Whether the error is a timeout. A job's traffic can cause a timeout, but no other error."""
        return bool(OUT_OF_TIME.search(self.error))


class Report(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What one member saw of one lane's ring."""

    sent: End
    received: End
    elapsed: float = 0  # in the worker; the rest of the coordinator's wait was a late start
    starved: bool = False  # kept off the CPU for so long that a missed deadline means nothing
    quiet: bool = True  # the port carried little but this probe
    undisturbed: bool = False  # neither other traffic nor this host can have slowed a train
    link_rate: Rate | None = None  # what the port reports
    transport: str = ""
    gpudirect: bool | None = None
    log_tail: str = ""


class Offers(Struct, frozen=True):
    """For each rail of a probe, an offer or the reason why there is none."""

    offers: dict[str, Offer] = {}
    obstacles: dict[str, Obstacle] = {}


class Reports(Struct, frozen=True):
    reports: dict[str, Report] = {}
    obstacles: dict[str, Obstacle] = {}
    sent_under_load: dict[str, End] = {}  # for each rail whose obstacle is `loaded`, the hop that it sent


class Hop(Struct, frozen=True, omit_defaults=True, kw_only=True):
    sender: str
    receiver: str
    result: Result
    phase: str = ""
    error: str = ""
    seconds: Duration | None = None
    least_seconds: float | None = None  # without waits for a CPU; None if other traffic shared a port
    latency: Duration | None = None
    train: TrainRate | None = None

    def partner_of(self, member: str) -> str:
        return self.receiver if self.sender == member else self.sender


class Ring(Struct, frozen=True, kw_only=True):
    """The outcome on one lane. Members go by their names in discovery."""

    hops: tuple[Hop, ...] = ()
    nodes: dict[str, str] = {}  # each member's node name
    left_out: dict[str, Obstacle] = {}  # who declined, fell silent or dropped out
    faulted: tuple[str, ...] = ()  # who had a fault on this lane already
    flow_label: int = 0

    def node(self, member: str) -> str:
        return self.nodes.get(member, member)

    def hops_of(self, member: str) -> list[Hop]:
        return [hop for hop in self.hops if member in (hop.sender, hop.receiver)]

    def result_of(self, member: str) -> Result:
        """Return the worse result of a member's two hops."""
        results = {hop.result for hop in self.hops_of(member)}
        return next((result for result in Result if result in results), Result.SKIPPED)

    def describe(self, hop: Hop) -> str:
        if not hop.receiver:  # the sender's own port was down
            return hop.error
        route = f"{self.node(hop.sender)} -> {self.node(hop.receiver)}"
        if hop.error:
            return f"{route} in phase {hop.phase}: {hop.error}"
        return f"{route} took {hop.seconds * 1000:.3g} ms" if hop.seconds else f"{route} was {hop.result}"


class LaneProfile(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What peers are shown of one lane."""

    fabric: str = ""
    obstacle: SkipReason | None = None
    mtu: int | None = None
    faulted: bool = False
    quarantined: bool = field(default=False, name="sidelined")  # it stays out of scheduled rings
    loss_rate: float | None = None  # failed hops per scheduled ring, lately
    has_passed: bool = False
    cut_off: bool = False  # it has a `domain` fault
    stranded: bool = False  # it is down with most members, through no fault of its own
    unused: bool = False  # it is optional, and has passed for no node
    rates: dict[Direction, float] = {}  # of its trains in scheduled rings, lately
    link_rate: Rate | None = None  # what its port reports
    troubled: bool = False  # no traffic seems to get beyond its leaf, even if no check has run yet
    dark_for: Duration | None = None  # seconds since its heartbeats stopped or its port dropped


class Profile(Struct, frozen=True, kw_only=True):
    """What an agent reports to its peers about itself."""

    node: str
    version: str
    domains: dict[str, str] = {}  # by rail, or under "*" for all
    switches: dict[str, Switch] = {}  # as in `Location`
    lanes: dict[str, dict[str, LaneProfile]] = {}  # by backend, then rail
    config: NodeConfig = field(default=NodeConfig(), name="traits")
    group: str | None = ""  # None until its label has been read
    failing: dict[str, bool] = {}  # by rail, and under "" for any device; empty if it does not know
    critical: tuple[str, ...] = ()  # the causes of its critical findings
    runs_tasks: bool = field(default=True, name="runs_errands")  # only older agents read it

    @property
    def place(self) -> Location:
        return Location(domains=self.domains, switches=self.switches, group=self.group)

    def lane(self, backend: str, rail: str) -> LaneProfile | None:
        return self.lanes.get(backend, {}).get(rail)
