"""A lane's faults, and the saved counts from which they are raised and cleared."""

from enum import StrEnum

from msgspec import Struct, field

from ringwatch.model.rings import Direction, Lane


class Scope(StrEnum):
    NODE = "node"  # this node's card, cable or switch port
    DOMAIN = "domain"  # something that it shares with its neighbours, such as a leaf's uplinks
    PATH = "path"  # between it and one peer
    UNRESOLVED = "unresolved"  # there is no healthy pair to compare with


class Kind(StrEnum):
    DOWN = "down"
    SLOW = "slow"
    CORRUPT = "corrupt"
    FLAKY = "flaky"
    SETUP = "setup"


class LeafState(StrEnum):
    """What a lane's checks have shown about its leaf switch."""

    WORKS = "works"
    FAILED = "failed"
    DOUBTED = "doubted"  # the lane fails, and nothing shows that the leaf and its uplinks work
    CHECKING = "checking"  # the port is down, and its first check has not ended
    UNKNOWN = "unknown"


class Fault(Struct, frozen=True, kw_only=True):
    scope: Scope
    kind: Kind
    evidence: str
    peer: str = ""  # the node at the other end of a path
    since: float = 0
    witnesses: tuple[str, ...] = ()  # the members that it failed with, who retest it
    never_worked: bool = False  # it may never have reached the witnesses, so the set-up may be the cause

    @property
    def is_own(self) -> bool:
        """Whether this node is to blame."""
        return self.scope is Scope.NODE and not self.never_worked


class FaultProgress(Struct, kw_only=True, omit_defaults=True):
    """The counts of checks that raise or clear one fault. rings/blame/hysteresis.py updates them."""

    fault: Fault | None = None
    pending: Fault | None = None  # what the last `failures` checks in a row have found
    failures: int = field(default=0, name="sightings")
    passes: int = 0
    relapses: int = 0
    cleared_at: float | None = None
    unlisted: int = 0  # checks in a row in which a path's other end was not a member

    @property
    def latest(self) -> Fault | None:
        """What the last failed check has found, whether or not that is raised yet."""
        return self.pending or self.fault

    @property
    def is_open(self) -> bool:
        return self.latest is not None

    def has_proven(self, scope: Scope) -> bool:
        """Whether a fault of this scope is pending or raised, on a link that is known to have worked."""
        return any(
            each and each.scope is scope and not each.never_worked for each in (self.fault, self.pending)
        )


class LaneState(Struct, kw_only=True):
    """What a lane keeps across restarts and reboots."""

    lane: Lane
    has_passed: bool = False
    reached: list[str] = []  # members that a hop has passed with, the latest last
    own: FaultProgress = field(default_factory=FaultProgress)
    flaky: FaultProgress = field(default_factory=FaultProgress)
    slow: dict[Direction, Fault] = {}  # the port carries less than its peers; rings/speed/ keeps it
    paths: dict[str, FaultProgress] = {}  # by member
    flow_labels: dict[str, int] = {}  # the one that last failed with each member
    rings: int = 0  # scheduled rings that were not skipped
    losses: list[tuple[int, str]] = []  # the ring's number and the peer of each recent failed hop
    forgiven: int = 0  # the ring that last cleared `flaky`; losses up to it cannot raise it again
