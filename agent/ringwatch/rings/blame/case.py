"""What a check sets out from: whom the suspect tries, and what it looks for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ringwatch.model.backends import Backend
from ringwatch.model.faults import Fault, Kind, LaneMemory, Scope
from ringwatch.model.rings import Skip
from ringwatch.rings.blame import paths, reach
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.suspicion import MOST_PARTNERS, Suspicion
from ringwatch.rings.blame.witnesses import Pair, witness_pairs


@dataclass(frozen=True, kw_only=True)
class Case:
    me: str
    backend: Backend
    pairs: Sequence[Pair]
    reached: Collection[str] = ()  # the members that it has passed with
    stranger_pairs: Sequence[Pair] = ()  # of members that it has never passed with
    lone_witness: str | None = None  # when only one member is free
    neighbours: Sequence[str] = ()  # those that are free
    partners: Sequence[str] = ()  # those that it failed with, and that are free
    flow_labels: Mapping[str, int] = field(default_factory=dict)
    timed: bool = False  # the suspicion is of slowness
    port_down: bool = False
    domain_dark: bool = False  # the ports of all neighbours in its domain are down
    fault: Fault | None = None  # that it has already
    is_apart: bool = False  # its last checks found members that it has never been able to reach
    met_stranger: bool = False  # a hop has failed with a member that it has never passed with


def case_of(memory: LaneMemory, suspicion: Suspicion, peers: Peers, backend: Backend) -> Case:
    me, topology = peers.me, peers.topology
    partners = [name for name in _partners(memory, suspicion) if name in peers.free]
    retest = [name for name in _last_witnesses(memory) if name not in peers.faulted]
    port_down = memory.lane.obstacle is not None and memory.lane.obstacle.reason is Skip.PORT_DOWN
    fault = memory.own.fault
    neighbours = [name for name in peers.neighbours if name in peers.free]
    if fault and fault.scope is Scope.DOMAIN:  # failing with a member of another domain is no news
        neighbours = [name for name in neighbours if topology.share_domain(me, name)]
    spared = set(peers.faulted)
    # A ring that fails as one hardly points at a partner, who needs its worker for its own check.
    if backend.fails_as_one:
        spared |= set(partners) - {*suspicion.repeaters, *paths.open_ones(memory)}
    doubted = {*partners, *peers.faulted}
    strangers = reach.strangers(memory, peers)
    return Case(
        me=me,
        backend=backend,
        pairs=reach.witness_pairs(memory, peers, doubted, retest),
        reached=frozenset(memory.reached),
        stranger_pairs=witness_pairs(me, strangers, (), topology, retest),
        lone_witness=next(iter(peers.free), None),
        neighbours=neighbours,
        partners=[name for name in partners if name not in spared],
        flow_labels=memory.flow_labels,
        timed=not port_down and (suspicion.slow or _was_slow(memory)),
        port_down=port_down,
        domain_dark=port_down and peers.domain_dark,
        fault=fault,
        is_apart=reach.is_apart(memory),
        met_stranger=any(name in strangers for name in partners),
    )


def acquaintances(memory: LaneMemory, suspicion: Suspicion) -> list[str]:
    """The members that it failed or passed with, whom its next check should include if they are free."""
    return [*_last_witnesses(memory), *_partners(memory, suspicion), *memory.reached[-reach.ASKED :]]


def _last_witnesses(memory: LaneMemory) -> Sequence[str]:
    fault = memory.own.pending or memory.own.fault
    return fault.witnesses if fault else ()


def _partners(memory: LaneMemory, suspicion: Suspicion) -> list[str]:
    return list(dict.fromkeys([*paths.open_ones(memory), *suspicion.partners]))[:MOST_PARTNERS]


def _was_slow(memory: LaneMemory) -> bool:
    faults = (each.pending or each.fault for each in (memory.own, *memory.paths.values()))
    return any(fault and fault.kind is Kind.SLOW for fault in faults)
