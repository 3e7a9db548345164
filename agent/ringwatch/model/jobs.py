"""Running jobs: their ranks, what their nodes report of them, and the verdict that all of them share."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from ringwatch.model.findings import Component, Finding, Severity

MAX_NAME = 320
MAX_RANKS_NAMED = 8
MAX_FINDINGS = 16

K = TypeVar("K")


class JobId(Struct, frozen=True, omit_defaults=True, order=True):
    name: Annotated[str, Meta(max_length=MAX_NAME)]  # a Slurm job's ID, a workload, or a launcher's address
    namespace: Annotated[str, Meta(max_length=MAX_NAME)] = ""
    is_local: bool = False  # all of its ranks are on one node

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class RankState(StrEnum):
    """The states that best explain a stall come first."""

    GONE = "gone"
    STOPPED = "stopped"
    WORKING = "working"
    IDLE = "idle"  # it does nothing, and is in no collective
    WAITING = "waiting"  # in a collective
    GAVE_UP = "gave_up"  # NCCL's proxy thread has ended, as it does after a network error
    UNREAD = "unread"  # it has not been read twice yet, or cannot be read


IN_COLLECTIVE = RankState.WAITING, RankState.GAVE_UP
LOST = RankState.GONE, RankState.STOPPED


class JobState(StrEnum):
    RUNNING = "running"
    IDLE = "idle"
    WAITING = "waiting"
    STALLED = "stalled"
    UNKNOWN = "unknown"

    @property
    def is_paused(self) -> bool:
        return self in (JobState.WAITING, JobState.STALLED)


class Rank(Struct, frozen=True, kw_only=True):
    node: str
    rank: int | None  # None if no launcher has numbered it
    pid: int | None  # None on the routes that need no token
    gpu: int  # its index
    state: RankState


class JobFinding(Struct, frozen=True, kw_only=True):
    """A finding on one of a job's nodes, or on one of their leaves."""

    node: str  # empty for a switch's
    cause: str
    severity: Severity
    component: Component
    device: str

    @classmethod
    def of(cls, finding: Finding, node: str = "") -> "JobFinding":
        return cls(
            node=node,
            cause=finding.cause,
            severity=finding.severity,
            component=finding.component,
            device=finding.device,
        )

    def __str__(self) -> str:
        where = " ".join(filter(None, [self.node, self.device]))
        return f"{self.cause} on {where}" if where else self.cause


class GpuCounts(Struct, frozen=True):
    """How many of a job's GPUs of one model have each clock, in MHz, and each power limit, in watts."""

    clocks: dict[int, int] = {}
    limits: dict[int, int] = {}
    set_clocks: int = 0  # how many have a clock that somebody has set


class Digest(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What some of a job's nodes see of it. Its size does not depend on how many they are.

    Times are seconds before now, so the nodes' clocks need not agree. A node with several jobs reports no
    traffic.
    """

    ranks: dict[RankState, int] = {}  # how many are in each state
    size: int = 0  # the number of ranks that the launcher gives, or 0
    not_waiting: tuple[Rank, ...] = ()  # the first few
    moving_nodes: int = 0  # their ports or NVLinks carry traffic
    quiet_nodes: int = 0
    waited: float = 0  # the longest that a rank has been waiting
    quiet_for: float | None = None  # the longest that a node has had no traffic
    last_traffic: float | None = None  # when any node's rails last had traffic, other than short bursts
    last_work: float | None = None  # when any rank last worked
    is_blind: bool = False  # a node with waiting ranks has never seen the job's traffic
    serves: bool = False  # it is an inference server or a notebook
    findings: tuple[JobFinding, ...] = ()  # the worst few
    gpus: dict[str, GpuCounts] = {}  # by model: those that have been busy for long
    idle_gpus: int = 0  # the others

    def count(self, *states: RankState) -> int:
        """Count the ranks in these states, or in any."""
        return sum(self.ranks.get(state, 0) for state in states or RankState)


def merged(digests: Iterable[Digest]) -> Digest:
    parts = list(digests)
    ranks = (rank for each in parts for rank in each.not_waiting)
    findings = {finding for each in parts for finding in each.findings}
    models = {model: [each.gpus[model] for each in parts if model in each.gpus] for model in _models(parts)}
    return Digest(
        ranks=_summed(each.ranks for each in parts),
        size=max((each.size for each in parts), default=0),
        not_waiting=tuple(sorted(ranks, key=_by_relevance)[:MAX_RANKS_NAMED]),
        moving_nodes=sum(each.moving_nodes for each in parts),
        quiet_nodes=sum(each.quiet_nodes for each in parts),
        waited=max((each.waited for each in parts), default=0),
        quiet_for=max((each.quiet_for for each in parts if each.quiet_for is not None), default=None),
        last_traffic=least(each.last_traffic for each in parts),
        last_work=least(each.last_work for each in parts),
        is_blind=any(each.is_blind for each in parts),
        serves=any(each.serves for each in parts),
        findings=tuple(sorted(findings, key=_worst_first)[:MAX_FINDINGS]),
        gpus={
            model: GpuCounts(
                _summed(each.clocks for each in counts),
                _summed(each.limits for each in counts),
                sum(each.set_clocks for each in counts),
            )
            for model, counts in models.items()
        },
        idle_gpus=sum(each.idle_gpus for each in parts),
    )


def least(values: Iterable[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def _models(digests: Iterable[Digest]) -> set[str]:
    return {model for each in digests for model in each.gpus}


def _summed(counts: Iterable[dict[K, int]]) -> dict[K, int]:
    total = Counter[K]()
    for each in counts:
        total.update(each)
    return dict(total)


def _by_relevance(rank: Rank) -> tuple[int, int, str, int]:
    return list(RankState).index(rank.state), rank.rank or 0, rank.node, rank.gpu


def _worst_first(finding: JobFinding) -> tuple[int, str, str, str]:
    return list(Severity).index(finding.severity), finding.node, finding.cause, finding.device


class Norm(Struct, frozen=True, kw_only=True):
    """The medians of a job's GPUs of one model."""

    clock_mhz: int
    limit_watts: int | None
    gpus: int
    clocks_are_set: bool  # on most of them


class JobVerdict(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A job as a whole. Its registrar makes this from the digests, and hands it to every node."""

    state: JobState = JobState.UNKNOWN
    detail: str = ""
    waiting_for: tuple[Rank, ...] = ()
    findings: tuple[JobFinding, ...] = ()
    norms: dict[str, Norm] = {}  # by model; empty unless its GPUs have been busy for long


class Stall(Struct, frozen=True, kw_only=True):
    since: float
    until: float | None = None
    evidence: str
    waiting_for: tuple[Rank, ...] = ()
    findings: tuple[JobFinding, ...] = ()
    went_on: bool = False  # the job ran again afterwards


class JobStatus(Struct, frozen=True, kw_only=True):
    """A job that has ranks on this node, or that had some and stalled."""

    job: str
    namespace: str = ""
    nodes: tuple[str, ...]
    state: JobState
    detail: str = ""
    waiting_for: tuple[Rank, ...] = ()
    findings: tuple[JobFinding, ...] = ()
    last_stall: Stall | None = None
    ended: float | None = None

    @property
    def name(self) -> str:
        return str(JobId(self.job, self.namespace))

    def without_pids(self) -> "JobStatus":
        def hidden(ranks: Iterable[Rank]) -> tuple[Rank, ...]:
            return tuple(replace(rank, pid=None) for rank in ranks)

        stall = self.last_stall and replace(self.last_stall, waiting_for=hidden(self.last_stall.waiting_for))
        return replace(self, waiting_for=hidden(self.waiting_for), last_stall=stall)


class OwnTraffic:
    """An upper bound on what the agent's own probes and sweeps put on the ports, in both directions.

    Probes and sweeps add their bytes. The job service subtracts them from the ports' counters.
    """

    def __init__(self) -> None:
        self.ended = 0  # bytes of those that are over
        self.under_way = 0  # bytes of those that are not

    def begin(self, size: int) -> None:
        self.under_way += size

    def end(self, size: int) -> None:
        self.under_way -= size
        self.ended += size
