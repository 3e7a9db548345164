"""The messages between agents. A ring takes four calls from its coordinator to each member:

    Invite  -> Answer    the member reserves a worker, or declines at once
    Prepare -> Offers    it starts the worker
    Run     -> Reports   the workers connect and run their hops
    Finish  -> None      it records the outcome and stops the worker; sent early, it calls the ring off

`ringwatch probe` and `accept` send tasks, which take longer than one call may (see rings/preflight/):

    Begin   -> TaskStatus   the member starts the task, or joins an equal one that is running
    Poll    -> TaskStatus   it waits a moment for the result, and renews the task's lease
    Dismiss -> None         the caller has gone

Heartbeats and the sweep of a leaf's uplinks send these (see fabric/):

    Locate   -> the member's ports, by rail
    Trace    -> a path for each flow
    Exchange -> the packets sent on each flow; the member first starts to count the flows that it expects
    Collect  -> the packets that have arrived on each of those

Agents find the nodes that share their leaf, or their failure, through members that a hash picks:

    Introduce     -> Introduction   see rings/members.py
    ReportFailure -> member names   see rings/blame/failing_peers.py

The nodes of a running job share one verdict through these (see jobs/registry.py):

    Join   -> None       a node of the job reports to the job's registrar
    Gather -> Gathered   the member passes it on to some others, and merges their digests with its own

No message carries an environment, a path or a command, and what a peer can make an agent send is capped.
Unknown fields are ignored, so a release may add some without raising VERSION.
"""

from enum import StrEnum
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from ringwatch.model.acceptance import DEFAULT_DURATION, AcceptanceTask, Duration, LoadEnd, Part, Ports
from ringwatch.model.fabric import MAX_HOPS, MAX_PAYLOAD, MAX_TRAINS, Train
from ringwatch.model.findings import Finding
from ringwatch.model.health import Fitness
from ringwatch.model.jobs import Digest, JobId, JobVerdict
from ringwatch.model.node import Location
from ringwatch.model.rings import AdmissionOverride, JobName, Mismatch, Obstacle, Offers, Plan, Profile, Ring

MAX_NODES = 10_000
LONGEST_SOAK = 24 * 3600
DEFAULT_TIMEOUT = 900
LONGEST_TIMEOUT = 24 * 3600

SoakSeconds = Annotated[float, Meta(ge=0, le=LONGEST_SOAK)]

VERSION = 1
WIRE_NAMES = {"override": "waiver", "task": "errand", "task_id": "ticket"}  # the JSON keys of these fields
SMALLEST_RING, LARGEST_RING = 2, 4
FLOW_LABELS = 1 << 20

RingId = Annotated[str, Meta(max_length=64)]
TaskId = Annotated[str, Meta(max_length=64)]


class ProbeRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of a `ringwatch probe` request.

    Unknown fields are refused, or a misspelt `nodes` would mean all nodes.
    """

    # Empty means all nodes, or in a soak the agent's own.
    nodes: Annotated[tuple[str, ...], Meta(max_length=MAX_NODES)] = ()
    backends: tuple[str, ...] = ()  # empty means those that each node runs
    job: JobName = ""
    soak_seconds: SoakSeconds = 0
    timeout_seconds: Annotated[float, Meta(gt=0, le=LONGEST_TIMEOUT)] = DEFAULT_TIMEOUT  # besides the soak


class AcceptRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of a `ringwatch accept` request."""

    nodes: Annotated[tuple[str, ...], Meta(max_length=MAX_NODES)] = ()  # empty means all
    duration_seconds: Duration = DEFAULT_DURATION


class Grade(StrEnum):
    """Worst first."""

    FAULTY = "faulty"  # the fault is this node's own
    FAILED = "failed"  # and nothing shows that this node is the cause
    NOT_PROBED = "not_probed"
    PASSED = "passed"


class LaneResult(Struct, frozen=True, kw_only=True):
    backend: str
    rail: str
    device: str
    grade: Grade
    bandwidth_bytes_per_second: float | None = None
    failed_hop: str = ""  # also set on a lane that passed, if a partner caused the failure
    obstacle: Obstacle | None = None  # why it was not probed


class NodeResult(Struct, frozen=True, kw_only=True):
    node: str
    lanes: tuple[LaneResult, ...] = ()
    findings: tuple[Finding, ...] = ()  # those that do not single out this node are `info`
    obstacles: tuple[Obstacle, ...] = ()  # what kept the node, or all of a backend, from being probed
    cleared: tuple[Finding, ...] = ()  # by a soak
    fit: bool | None = True  # the node's own verdict; None if its agent does not know

    @property
    def has_passed(self) -> bool:
        lanes_passed = bool(self.lanes) and all(lane.grade is Grade.PASSED for lane in self.lanes)
        return lanes_passed and not self.obstacles and self.fit is True


class Progress(Struct, frozen=True):
    nodes: int = 0  # 0 while their names are being looked up
    done: int = 0
    stage: str = ""  # the part of an acceptance test; under `bandwidth` the numbers count ports


class LinkChanges(Struct, frozen=True, kw_only=True):
    """What a node's links have shown during a soak."""

    errors: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()  # why an error could have gone unseen


class Hello(Struct, frozen=True, tag="hello", omit_defaults=True, rename=WIRE_NAMES):
    """Asks for a member's Profile."""

    override: AdmissionOverride | None = None  # show the lanes as they are under this override


class Introduce(Struct, frozen=True, tag="introduce"):
    """Gives a member the caller's location, and asks which other nodes share the caller's leaves."""

    member: str  # the caller
    profile: Profile


class Introduction(Struct, frozen=True):
    profile: Profile
    mates: dict[str, Location] = {}  # the caller's mates, each with the leaves that it shares with them


class ReportFailure(Struct, frozen=True, tag="trouble"):
    """Reports to a keeper that a rail fails on the caller. The reply lists others that have reported it."""

    member: str  # the caller
    topic: Annotated[str, Meta(max_length=256)]
    age: Annotated[float, Meta(ge=0, le=1e9)]  # seconds since it began


class Invite(Struct, frozen=True, tag="invite", kw_only=True, rename=WIRE_NAMES):
    protocol: int
    ring: RingId
    backend: str
    rails: list[str]
    guest: str  # the coordinator's name for the member, which the outcome uses too
    profile: Profile
    trial: bool = False  # part of somebody's check: a faulted member takes part, and nobody becomes a suspect
    override: AdmissionOverride | None = None  # set by preflight: like `trial`, but the ring is counted

    @property
    def is_scheduled(self) -> bool:
        return not self.trial and not self.override


class Answer(Struct, frozen=True):
    profile: Profile
    accepted: list[str] = []
    declined: dict[str, Obstacle] = {}


class Prepare(Struct, frozen=True, tag="prepare"):
    ring: RingId
    rails: list[str]


class Run(Struct, frozen=True, tag="run"):
    ring: RingId
    plans: dict[str, Plan]


class Finish(Struct, frozen=True, tag="finish"):
    ring: RingId
    outcomes: dict[str, Ring]


class Lead(Struct, frozen=True, tag="lead", kw_only=True, rename=WIRE_NAMES):
    """Coordinate a ring of these members on each rail."""

    override: AdmissionOverride
    backend: str
    members: Annotated[list[str], Meta(max_length=LARGEST_RING)]
    rails: list[str]


class Settle(Struct, frozen=True, tag="settle", kw_only=True, rename=WIRE_NAMES):
    """Grade your lanes: find partners for those without a ring, and check those whose ring failed."""

    override: AdmissionOverride
    backend: str
    guest: str  # the member's name in `rings`
    rings: dict[str, Ring]


class Soak(Struct, frozen=True, tag="soak", kw_only=True, rename=WIRE_NAMES):
    """Run rings for `seconds`, and if nothing goes wrong, clear your latched link findings."""

    override: AdmissionOverride
    backends: list[str]
    seconds: SoakSeconds


class Assess(Struct, frozen=True, tag="assess"):
    """Say whether you are fit for a job."""


Task = Lead | Settle | Soak | Assess | AcceptanceTask


class Begin(Struct, frozen=True, tag="begin", rename=WIRE_NAMES):
    task_id: TaskId
    task: Task


class Poll(Struct, frozen=True, tag="poll", rename=WIRE_NAMES):
    task_id: TaskId
    wait: Annotated[float, Meta(ge=0, le=10)]


class Dismiss(Struct, frozen=True, tag="dismiss", rename=WIRE_NAMES):
    task_id: TaskId


class TaskStatus(Struct, frozen=True, kw_only=True):
    done: bool = True
    rings: dict[str, Ring] = {}  # of Lead
    result: NodeResult | None = None  # of Settle and Soak
    fitness: Fitness | None = None  # of Assess
    ports: Ports | None = None  # these five are of the tasks in acceptance.py
    has_turn: bool = False
    offers: Offers | None = None
    load: LoadEnd | None = None
    parts: tuple[Part, ...] = ()


Trains = Annotated[list[Train], Meta(max_length=MAX_TRAINS)]


class Locate(Struct, frozen=True, tag="locate"):
    """Asks for a member's ports."""


class Trace(Struct, frozen=True, tag="trace"):
    rail: str
    flows: Trains
    last_hop: Annotated[int, Meta(le=MAX_HOPS)]


class Exchange(Struct, frozen=True, tag="exchange", kw_only=True):
    rail: str
    ticket: TaskId
    expect: Trains
    send: Trains
    size: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD)]


class Collect(Struct, frozen=True, tag="collect"):
    rail: str
    ticket: TaskId


class Join(Struct, frozen=True, tag="join"):
    job: JobId
    member: str  # the caller
    node: str
    others: dict[str, str] = {}  # the job's nodes by member, as its last registrar listed them


class Gather(Struct, frozen=True, tag="gather", omit_defaults=True, kw_only=True):
    job: JobId
    registrar: str
    members: Annotated[list[str], Meta(max_length=MAX_NODES)]  # to pass it on to
    verdict: JobVerdict | None = None  # from the previous Gather
    nodes: dict[str, str] | None = None  # all of the job's by member, when they have changed
    has_ended: bool = False


class Gathered(Struct, frozen=True, omit_defaults=True, kw_only=True):
    digest: Digest = Digest()
    followers: int = 0  # the members that take their verdict from this registrar
    silent: list[str] = []
    left: list[str] = []  # the members that have no rank of the job
    is_partial: bool = False  # a silent member should have passed it on
    lacks_nodes: bool = False  # a member has not had the list of nodes


JobRequest = Join | Gather
FabricRequest = Locate | Trace | Exchange | Collect
RingRequest = Hello | Invite | Prepare | Run | Finish
TaskRequest = Begin | Poll | Dismiss
Request = RingRequest | Introduce | ReportFailure | TaskRequest
PeerRequest = Request | FabricRequest | JobRequest
Reply = TypeVar("Reply")


class PeerError(Exception):
    """A peer did not answer, or not in a way that can be used. It says nothing about any rail."""

    mismatch: Mismatch | None = None
