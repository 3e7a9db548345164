"""The input of a check: why the lane is a suspect, and which members it will try."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.faults import Fault, Kind, LaneState, Scope
from ringwatch.model.rings import LaneProfile, SkipReason
from ringwatch.rings.blame.hysteresis import open_paths
from ringwatch.rings.blame.witnesses import (
    REACHED_ASKED,
    Pair,
    PeerAnswers,
    Topology,
    is_apart,
    is_sound,
    known_pairs_first,
    unreached_members,
    witness_pairs,
)

MIN_LOSSY_RINGS, RECENT_RINGS = 3, 8  # a lane is lossy after so many; a dead port gets its fault sooner
MAX_PARTNERS = 4  # the most that a check retests, so that its cost does not grow with the cluster
UNSURE_CHECKS = 3  # a suspicion is dropped after this many checks without a result


@dataclass(frozen=True)
class Suspicion:
    """A lane's failed hops that no check has explained yet."""

    partners: tuple[str, ...] = ()  # the members at the other end, the latest last
    repeaters: tuple[str, ...] = ()  # the partners that an earlier ring failed with, too
    slow: bool = False
    checks_left: int = 0

    def __bool__(self) -> bool:
        return self.checks_left > 0

    def with_failure(self, partner: str, *, again: bool, slow: bool) -> "Suspicion":
        partners = (*(name for name in self.partners if name != partner), partner)[-MAX_PARTNERS:]
        repeaters = tuple(name for name in partners if name in self.repeaters or (again and name == partner))
        return Suspicion(partners, repeaters, slow, UNSURE_CHECKS)

    def after_unsure_check(self) -> "Suspicion":
        return replace(self, checks_left=self.checks_left - 1) if self.checks_left > 1 else Suspicion()


@dataclass(frozen=True, kw_only=True)
class Case:
    """Which members the suspect tries, and what it looks for."""

    me: str
    spec: BackendSpec
    topology: Topology
    pairs: Sequence[Pair]
    reached: Collection[str] = ()  # the members that it has passed with
    unreached_pairs: Sequence[Pair] = ()  # pairs of members that it has never passed with
    lone_witness: str | None = None  # when only one member is free
    neighbours: Sequence[str] = ()  # only the free ones; its mates, if it has any
    has_mates: bool = False  # other nodes are known to share its leaf
    mates: Mapping[str, LaneProfile] = field(default_factory=dict)  # those that answered
    outsiders: Sequence[str] = ()  # free and sound members that are not known to share its leaf
    insiders: Sequence[str] = ()  # mates to try, to see if it also loses hops inside its leaf
    partners: Sequence[str] = ()  # the free members that it failed with
    flow_labels: Mapping[str, int] = field(default_factory=dict)
    timed: bool = False  # the suspicion is of slowness
    silent: bool = False  # its heartbeats have just stopped, so the first trials can be skipped
    dark_for: float | None = None  # seconds since its heartbeats stopped or its port dropped
    passed_in_ring: tuple[bool, bool] = (False, False)  # whether its sent and its received hop last passed
    is_lossy: bool = False  # earlier rings have failed too, and no check has found a fault
    port_down: bool = False
    domain_dark: bool = False  # the ports of all mates are down
    fault: Fault | None = None  # the lane's current fault
    is_apart: bool = False  # its last checks found members that it has never been able to reach
    failed_with_unreached: bool = False  # a hop has failed with a member that it has never passed with

    def has_fault(self, scope: Scope) -> bool:
        return self.fault is not None and self.fault.scope is scope

    @property
    def failing_mates(self) -> set[str]:
        """The mates that say themselves that their ports carry nothing."""
        return {
            name
            for name, lane in self.mates.items()
            if lane.obstacle is SkipReason.PORT_DOWN or lane.dark_for is not None or lane.quarantined
        }


def case_of(saved: LaneState, suspicion: Suspicion, peers: PeerAnswers, spec: BackendSpec) -> Case:
    """Choose the witnesses, neighbours and partners for a lane's next check."""
    me, topology = peers.me, peers.topology
    partners = [name for name in _partners(saved, suspicion) if name in peers.free]
    retest = [name for name in _last_witnesses(saved) if name not in peers.faulted]
    port_down = saved.lane.is_down
    spared = set(peers.faulted)
    # When all hops fail together, one ring is weak evidence against a partner, and that partner needs its
    # only worker for its own check.
    if spec.fails_as_one:
        spared |= set(partners) - {*suspicion.repeaters, *open_paths(saved)}
    doubted = {*partners, *peers.faulted, *peers.troubled}
    unreached = unreached_members(saved, peers)
    by_name = [name for name in peers.neighbours if name in peers.free and not peers.is_leaf_mate(name)]
    return Case(
        me=me,
        spec=spec,
        topology=topology,
        pairs=known_pairs_first(saved, peers, doubted, retest),
        reached=frozenset(saved.reached),
        unreached_pairs=witness_pairs(me, unreached, (), topology, retest),
        lone_witness=next(iter(peers.free), None),
        neighbours=peers.free_mates if peers.has_mates else by_name,
        has_mates=peers.has_mates,
        mates=peers.mates,
        outsiders=[
            name
            for name, lane in peers.free.items()
            if is_sound(lane) and name not in peers.neighbours and not peers.is_leaf_mate(name)
        ],
        partners=[name for name in partners if name not in spared],
        flow_labels=saved.flow_labels,
        timed=not port_down and (suspicion.slow or _was_slow(saved)),
        is_lossy=len({ring for ring, _ in saved.losses if ring > saved.rings - RECENT_RINGS})
        >= MIN_LOSSY_RINGS,
        port_down=port_down,
        domain_dark=port_down and peers.domain_dark,
        fault=saved.own.fault,
        is_apart=is_apart(saved),
        failed_with_unreached=any(name in unreached for name in partners),
    )


def recent_partners(saved: LaneState, suspicion: Suspicion) -> list[str]:
    """Return the members that the lane lately failed or passed with, for its next check to include."""
    return [*_last_witnesses(saved), *_partners(saved, suspicion), *saved.reached[-REACHED_ASKED:]]


def _last_witnesses(saved: LaneState) -> Sequence[str]:
    fault = saved.own.latest
    return fault.witnesses if fault else ()


def _partners(saved: LaneState, suspicion: Suspicion) -> list[str]:
    return list(dict.fromkeys([*open_paths(saved), *suspicion.partners]))[:MAX_PARTNERS]


def _was_slow(saved: LaneState) -> bool:
    faults = (each.latest for each in (saved.own, *saved.paths.values()))
    return any(fault and fault.kind is Kind.SLOW for fault in faults)
