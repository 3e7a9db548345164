"""What `ringwatch accept` asks of the nodes, and what it finds. The tasks travel as those of protocol.py do.

Survey     -> Ports     whether the node is idle, and what it has on each rail
Inspect    -> parts     it compares itself with peers, checks its cables, and starts to count link errors
AskTurn    -> has_turn  one member says whether this test may load the rails now
OfferLoad  -> Offers    it starts a worker for one rail
RunLoad    -> LoadEnd   the worker sends to its partner, and then receives, at full bandwidth
LoadGpus   -> parts     all-reduces among its GPUs
Diagnose   -> parts     `dcgmi diag`
Conclude   -> parts     it adds its health to the parts, and records the outcome in its history
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from ringwatch.model.findings import Finding, Severity, ranked
from ringwatch.model.rings import Obstacle, Plan

DEFAULT_DURATION, LONGEST_DURATION = 300, 4 * 3600  # of the GPUs' load
LONGEST_RAIL_LOAD = 3  # seconds in each direction
WAITING_FOR_TURN = "turn"  # a stage of the progress, besides the parts
MAX_PEERS = 24  # the most peers that a node is compared with

Duration = Annotated[float, Meta(gt=0, le=LONGEST_DURATION)]
RunId = Annotated[str, Meta(max_length=64)]


class PartName(StrEnum):
    """The parts of the test, in the order in which they run."""

    INVENTORY = "inventory"
    CABLING = "cabling"
    RINGS = "rings"
    BANDWIDTH = "bandwidth"
    GPU_LOAD = "gpu_load"
    DCGM = "dcgm"
    HEALTH = "health"


class Outcome(StrEnum):
    """Worst first."""

    FAILED = "failed"
    NOT_TESTED = "not_tested"  # in whole or in part
    PASSED = "passed"


class Quantity(StrEnum):
    LINK_RATES = "link_bytes_per_second"  # of all rails together
    POWER_LIMIT = "power_limit_watts"
    RAIL = "rail_bytes_per_second"  # in the slower direction, with the fastest partner
    ALL_REDUCE = "all_reduce_bytes_per_second"  # the bus bandwidth, as nccl-tests reckon it
    CLOCK = "sm_clock_hertz"  # the median under load
    TEMPERATURE = "temperature_celsius"  # the highest under load
    POWER = "power_watts"  # the highest under load


class Spread(Struct, frozen=True):
    """A quantity on a node's peers."""

    low: float
    median: float
    high: float
    count: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Self | None:
        ordered = sorted(values)
        return cls(ordered[0], ordered[len(ordered) // 2], ordered[-1], len(ordered)) if ordered else None


class Measurement(Struct, frozen=True, omit_defaults=True, kw_only=True):
    quantity: Quantity
    values: dict[str, float]  # by device, or under "" for the whole node
    rail: str = ""
    peers: Spread | None = None
    least: float | None = None  # the lowest value that passes
    is_host_bound: bool = False  # the CPU set the pace, so it says nothing of the device


class Part(Struct, frozen=True, kw_only=True):
    """One part of the test on one node. Make it with `graded`."""

    name: PartName
    outcome: Outcome
    summary: str = ""  # what was done
    findings: tuple[Finding, ...] = ()
    gaps: tuple[str, ...] = ()  # what was not tested, and why
    measurements: tuple[Measurement, ...] = ()

    def with_findings(self, findings: Iterable[Finding]) -> "Part":
        """Replace the findings, and grade the part anew."""
        found = ranked(findings)
        outcome = Outcome.NOT_TESTED if self.gaps else Outcome.PASSED
        has_failed = any(each.severity is not Severity.INFO for each in found)
        return replace(self, findings=found, outcome=Outcome.FAILED if has_failed else outcome)


def graded(
    name: PartName,
    summary: str = "",
    findings: Iterable[Finding] = (),
    gaps: Iterable[str] = (),
    measurements: Iterable[Measurement] = (),
) -> Part:
    part = Part(
        name=name,
        outcome=Outcome.NOT_TESTED,
        summary=summary,
        gaps=tuple(dict.fromkeys(gaps)),
        measurements=tuple(measurements),
    )
    return part.with_findings(findings)


def not_tested(name: PartName, why: str | Obstacle) -> Part:
    return graded(name, gaps=[why if isinstance(why, str) else why.detail or why.reason])


def worst(parts: Sequence[Part]) -> Outcome:
    return min((part.outcome for part in parts), key=list(Outcome).index, default=Outcome.NOT_TESTED)


class NodeAcceptance(Struct, frozen=True, kw_only=True):
    node: str
    outcome: Outcome
    kind: str = ""  # its model of server and GPU
    inventory: dict[str, str] = {}  # for people to read
    parts: tuple[Part, ...] = ()  # a node without GPUs lacks the parts that test GPUs

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The parts' findings. If several parts report one cause on a device, only the first part's count."""
        first: dict[tuple[str, str], Part] = {}
        return ranked(
            each
            for part in self.parts
            for each in part.findings
            if each.severity is Severity.INFO or first.setdefault((each.cause, each.place), part) is part
        )


class RailPort(Struct, frozen=True):
    device: str
    port: int | None
    mates: tuple[str, ...]  # a few of the members that share its leaf


class Ports(Struct, frozen=True, kw_only=True):
    rails: dict[str, RailPort]
    has_gpus: bool
    obstacle: Obstacle | None  # why the node may not be loaded


class LoadEnd(Struct, frozen=True, kw_only=True):
    """What one node of a pair saw of a rail's load."""

    sent: float = 0  # bytes a second
    error: str = ""
    starved: bool = False  # it was short of CPU, so the link may be faster
    sent_bytes: int = 0
    port_bytes: int = 0  # all that crossed its port meanwhile, in both directions
    obstacle: Obstacle | None = None  # why the load did not run, or does not count


class Survey(Struct, frozen=True, tag="survey"):
    pass


class Inspect(Struct, frozen=True, tag="inspect"):
    run: RunId
    peers: Annotated[list[str], Meta(max_length=MAX_PEERS)]


class AskTurn(Struct, frozen=True, tag="ask_turn"):
    run: RunId
    is_done: bool = False


class OfferLoad(Struct, frozen=True, tag="offer_load"):
    load: RunId
    backend: str
    rail: str
    seconds: Annotated[float, Meta(gt=0, le=LONGEST_RAIL_LOAD)]


class RunLoad(Struct, frozen=True, tag="run_load"):
    load: RunId
    plan: Plan | None  # None calls it off


class LoadGpus(Struct, frozen=True, tag="load_gpus"):
    seconds: Duration


class Diagnose(Struct, frozen=True, tag="diagnose"):
    level: Annotated[int, Meta(ge=1, le=3)]


class Conclude(Struct, frozen=True, tag="conclude"):
    run: RunId
    parts: tuple[Part, ...]


AcceptanceTask = Survey | Inspect | AskTurn | OfferLoad | RunLoad | LoadGpus | Diagnose | Conclude
