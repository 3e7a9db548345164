"""The API's paths, requests and replies. The reply at STATUS_PATH is a whole `Snapshot`."""

from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.acceptance import NodeAcceptance
from ringwatch.model.drain import DrainCause
from ringwatch.model.fabric import LeafStatus
from ringwatch.model.findings import Finding, Level
from ringwatch.model.history import Event, PartFaults, Silence
from ringwatch.model.jobs import JobState, JobStatus
from ringwatch.model.protocol import NodeResult, Progress
from ringwatch.model.rings import Member
from ringwatch.model.state import Hold


class EmptyRequest(Struct, frozen=True):
    """The body of a signed request that only reads. The status token reads the same path with a GET."""


# `ringwatch clear`
CLEAR_PATH = "/api/v1/clear"


class ClearRequest(Struct, frozen=True):
    cause: str
    device: str | None = None  # None is every device

    def matches(self, finding: Finding) -> bool:
        return finding.cause == self.cause and self.device in (None, finding.device, finding.place)


class ClearReply(Struct, frozen=True):
    cleared: list[Finding]
    remaining: list[Finding]  # findings that the current readings raise again
    elsewhere: list[str] = []  # the other devices that have a finding of this cause


# `ringwatch hold` and `ringwatch release`
HOLD_PATH, RELEASE_PATH = "/api/v1/hold", "/api/v1/release"
MAX_HOLD_SECONDS = 31 * 24 * 3600
HOLD_NAME = r"\A[\w.:@-]{1,64}\Z"
HoldName = Annotated[str, Meta(pattern=HOLD_NAME)]


class HoldRequest(Struct, frozen=True, kw_only=True):
    name: HoldName
    seconds: Annotated[float, Meta(gt=0, le=MAX_HOLD_SECONDS)]
    keep_readings: bool = False


class ReleaseRequest(Struct, frozen=True):
    name: HoldName


class HoldReply(Struct, frozen=True):
    holds: dict[str, Hold]  # those in force now
    stuck: list[str] = []  # workers that still hold a device, because they cannot be killed
    unsaved: str = ""  # why a restart of the agent would undo this


# `ringwatch probe` sends a ProbeRequest here, and then its ProbeId to /poll or /cancel below this path.
PROBES_PATH = "/api/v1/probes"


class ProbeId(Struct, frozen=True):
    id: Annotated[str, Meta(max_length=64)]


class ProbeReply(Struct, frozen=True, kw_only=True):
    id: str = ""
    progress: Progress = Progress()
    nodes: list[NodeResult] | None = None  # once it is done
    refusal: str = ""  # what is wrong with the request


# `ringwatch probe --prolog`, before its probe and after one that has found a fault
PROLOG_PATH = "/api/v1/prolog"


class PrologRequest(Struct, frozen=True, kw_only=True):
    node: str  # as Slurm calls it
    found: tuple[DrainCause, ...] = ()


class PrologReply(Struct, frozen=True, kw_only=True):
    member: str  # the agent's own
    refusal: str  # why the node is still in service; empty once it is drained
    has_slurm: bool = True


# `ringwatch accept` sends an AcceptRequest here, and then polls and cancels as a probe does.
ACCEPT_PATH = "/api/v1/acceptances"


class AcceptReply(Struct, frozen=True, kw_only=True):
    id: str = ""
    progress: Progress = Progress()
    nodes: list[NodeAcceptance] | None = None  # once it is done
    refusal: str = ""


# `ringwatch status`
STATUS_PATH = "/api/v1/status"
SUMMARY_PATH = "/api/v1/summary"
MEMBERS_PATH = "/api/v1/members"


class Members(Struct, frozen=True):
    me: str  # the name of the member that answers
    members: list[Member]
    nodes: dict[str, str]  # node names by member, for the members that it has been in contact with
    other_groups: list[Member] = []  # the agents that `group_label` keeps apart from it


class Summary(Struct, frozen=True, kw_only=True):
    """A node's verdict and findings, small enough to fetch from thousands of agents."""

    findings: tuple[Finding, ...]
    node: str
    version: str
    level: Level
    verdict: str
    fit: bool | None = None
    doubts: tuple[str, ...] = ()  # why it cannot tell whether it is fit
    silence: Silence | None = None
    slurm_name: str = ""  # if that is not `node`
    group: str = ""
    leaves: tuple[str, ...] = ()  # of its rails, as far as they are known


# `ringwatch fabric`
FABRIC_PATH = "/api/v1/fabric"


class CabledPort(Struct, frozen=True, kw_only=True):
    node: str
    rail: str
    device: str
    switch: str  # its leaf, or empty if that is not known
    switch_port: str
    level: Level
    causes: tuple[str, ...]  # of its findings


class FabricReply(Struct, frozen=True, kw_only=True):
    """One node's part of the fabric's map."""

    findings: tuple[Finding, ...]  # of its rails' ports, and of the switches that it tests
    node: str
    group: str
    ports: tuple[CabledPort, ...]
    leaves: tuple[LeafStatus, ...]


# `ringwatch jobs`
JOBS_PATH = "/api/v1/jobs"


class JobsReply(Struct, frozen=True, kw_only=True):
    findings: tuple[Finding, ...]  # the stalls, and this node's stragglers
    node: str
    jobs: tuple[JobStatus, ...]
    sees_gpus: bool  # without NVML's list of processes, jobs may be missing


# `ringwatch history`
HISTORY_PATH = "/api/v1/history"
MAX_EVENTS = 20_000  # more than a history holds


class HistoryRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Asks for the events between two times, and for findings that began earlier and still held then."""

    since: float | None = None
    until: float | None = None
    limit: Annotated[int, Meta(ge=0, le=MAX_EVENTS)] = 1000  # the latest are given
    kernel_lines: bool = True


class HistoryReply(Struct, frozen=True, kw_only=True):
    node: str
    events: list[Event]  # in the order of their recording
    left_out: int = 0  # earlier events, beyond the limit
    parts: list[PartFaults] = []  # counted over all events of that time, whatever the limit
    installed: list[str] = []  # the serial numbers of the node's parts
    leaves: list[str] = []  # the switches that its ports are on
    unsaved: str = ""  # why a restart of the agent would lose the latest events


# `ringwatch ui`
REPORT_PATH, ACTIVITY_PATH = "/api/v1/report", "/api/v1/activity"


class PlacedFinding(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A finding, with what an operator needs to find its part."""

    finding: Finding
    label: str = ""  # its device, or for a GPU its number
    serial: str = ""
    switch: str = ""
    switch_port: str = ""
    is_shared: bool = False  # its leaf or most peers have it too


class NodeReport(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What the cluster's page polls from each node. It names no user, pod or job."""

    findings: tuple[PlacedFinding, ...]
    node: str
    level: Level
    is_blind: bool = False  # it cannot see all of the node, whatever it has found
    caveats: tuple[str, ...] = ()
    slurm_name: str = ""
    group: str = ""
    silence: Silence | None = None
    ports: tuple[CabledPort, ...] = ()
    leaves: tuple[LeafStatus, ...] = ()
    serials: tuple[str, ...] = ()
    activity: int | None = None  # a checksum of its `NodeActivity`, which is fetched only when this changes


class JobBrief(Struct, frozen=True, kw_only=True):
    name: str
    nodes: int  # a count, since each of thousands of nodes would otherwise list all the others
    state: JobState
    detail: str = ""


class NodeActivity(Struct, frozen=True, kw_only=True):
    """A node's jobs and its latest events, which need a token."""

    jobs: tuple[JobBrief, ...] = ()
    events: tuple[Event, ...] = ()


# `ringwatch silence`
SILENCE_PATH = "/api/v1/silence"
MAX_SILENCE_SECONDS = 90 * 24 * 3600
MAX_REASON_LENGTH = 200


def checked_reason(reason: str) -> str:
    if not (reason.strip() and reason.isprintable() and len(reason) <= MAX_REASON_LENGTH):
        raise ValueError(f"a reason is one line of 1 to {MAX_REASON_LENGTH} printable characters")
    return reason


class SilenceRequest(Struct, frozen=True, kw_only=True):
    seconds: Annotated[float, Meta(gt=0, le=MAX_SILENCE_SECONDS)] | None  # None ends the silence
    reason: str = ""

    def __post_init__(self) -> None:
        if self.seconds is not None:
            checked_reason(self.reason)


class SilenceReply(Struct, frozen=True):
    node: str
    silence: Silence | None
    unsaved: str = ""  # why a restart of the agent would undo this


# `ringwatch bundle`
NVIDIA_SMI_PATH = "/api/v1/nvidia-smi"


class NvidiaSmiReply(Struct, frozen=True, kw_only=True):
    output: str = ""
    error: str = ""  # why there is none
