"""What a probe on request is asked for, and what it comes to."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.findings import Finding
from ringwatch.model.rings import JobName, Obstacle

MOST_NODES = 10_000
LONGEST_SOAK = 24 * 3600
DEFAULT_TIMEOUT = 900
LONGEST_TIMEOUT = 24 * 3600

SoakSeconds = Annotated[float, Meta(ge=0, le=LONGEST_SOAK)]


class Order(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt `nodes` must not come to mean all of them."""

    nodes: Annotated[
        tuple[str, ...], Meta(max_length=MOST_NODES)
    ] = ()  # none is all; in a soak, the agent's own
    backends: tuple[str, ...] = ()  # none is those that each node runs
    job: JobName = ""
    soak_seconds: SoakSeconds = 0
    timeout_seconds: Annotated[float, Meta(gt=0, le=LONGEST_TIMEOUT)] = DEFAULT_TIMEOUT  # besides the soak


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
    failed_hop: str = ""  # a lane that passed has one if the hop's failure was not its doing
    obstacle: Obstacle | None = None  # why it was not probed


class NodeResult(Struct, frozen=True, kw_only=True):
    node: str
    lanes: tuple[LaneResult, ...] = ()
    findings: tuple[Finding, ...] = ()  # those that do not single out this node are `info`
    obstacles: tuple[Obstacle, ...] = ()  # what kept the node, or all of a backend, from being probed
    cleared: tuple[Finding, ...] = ()  # by a soak
    fit: bool | None = True  # the node's own verdict; None if its agent cannot tell

    @property
    def has_passed(self) -> bool:
        lanes_passed = bool(self.lanes) and all(lane.grade is Grade.PASSED for lane in self.lanes)
        return lanes_passed and not self.obstacles and self.fit is True


class Progress(Struct, frozen=True):
    nodes: int = 0  # none while their names are being looked up
    done: int = 0


class LinkChanges(Struct, frozen=True, kw_only=True):
    """What a node's links have shown during a soak."""

    errors: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()  # why an error could have gone unseen
