"""Finds a port that fails too seldom for a check to catch it, by counting its failed hops."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence

from ringwatch.model.faults import Fault, Kind, LaneMemory, Scope
from ringwatch.rings.blame import reach, verdicts
from ringwatch.rings.blame.peers import Peers

WINDOW = 120  # rings
LOSSES = 16
WORSE_THAN_NEIGHBOURS = 5


def note_ring(memory: LaneMemory, lost_with: Sequence[str], now: float, *, clean: bool) -> None:
    """A ring with no loss is still not clean if a hop was slow, or failed through a peer's fault."""
    memory.rings += 1
    recent = [loss for loss in memory.losses if loss[0] > memory.rings - WINDOW]
    memory.losses = recent + [(memory.rings, peer) for peer in lost_with]
    if lost_with:
        verdicts.doubt(memory.flaky)
    elif clean and memory.flaky.fault:
        verdicts.acquit(memory.flaky, now)
        if memory.flaky.fault is None:
            # The losses stay in its rate, or a neighbour that clears later would look far worse than it.
            memory.forgiven = memory.rings


def drop_latest_run(memory: LaneMemory) -> None:
    """The rings that failed in a row before a port was found dead are that fault's, and end with it."""
    lossy, start = {ring for ring, _ in memory.losses}, memory.rings
    while start in lossy:
        start -= 1
    memory.losses = [loss for loss in memory.losses if loss[0] < start]


def drop_those_with(memory: LaneMemory, faulted: Collection[str]) -> None:
    """They date from before those peers knew of their faults."""
    memory.losses = [loss for loss in memory.losses if loss[1] not in faulted]


def rate(memory: LaneMemory, cluster_size: int) -> float | None:
    """Losses in a ring, once there are enough rings for a peer to compare itself with."""
    rings = min(memory.rings, WINDOW)
    return _count(memory.losses, cluster_size) / rings if rings >= LOSSES // 2 else None


def judge(memory: LaneMemory, peers: Peers, now: float, interval: float) -> None:
    """Raise `flaky`, or narrow it down to this node."""
    standing, fault = memory.flaky.fault, _fault(memory, peers)
    if fault and (standing is None or (standing.scope, fault.scope) == (Scope.UNRESOLVED, Scope.NODE)):
        verdicts.accuse(memory.flaky, fault, now, interval)


def _fault(memory: LaneMemory, peers: Peers) -> Fault | None:
    cluster_size = len(peers.topology)
    lost = _count([loss for loss in memory.losses if loss[0] > memory.forgiven], cluster_size)
    if lost < LOSSES:
        return None
    if not reach.is_wide(memory, peers) and not any(peer in memory.reached for _, peer in memory.losses):
        return None  # those peers may be on another fabric
    rings = min(memory.rings, WINDOW)
    evidence = f"{lost} hops failed in the last {rings} rings"
    rates = [
        each.loss_rate
        for each in peers.neighbours.values()
        if each.loss_rate is not None and not each.sidelined
    ]
    # The only peer shares every loss, so it is no yardstick.
    if cluster_size <= 2 or not rates:
        return Fault(
            scope=Scope.UNRESOLVED, kind=Kind.FLAKY, evidence=f"{evidence}, with no neighbour to compare"
        )
    usual = statistics.median(rates) * rings
    if WORSE_THAN_NEIGHBOURS / 2 * usual <= lost < WORSE_THAN_NEIGHBOURS * usual and rings < WINDOW:
        return None  # a few chance losses of the neighbours' decide this, so wait for more rings
    scope = Scope.NODE if lost >= WORSE_THAN_NEIGHBOURS * usual else Scope.UNRESOLVED
    return Fault(scope=scope, kind=Kind.FLAKY, evidence=f"{evidence}; its neighbours' median is {usual:.0f}")


def _count(losses: Sequence[tuple[int, str]], cluster_size: int) -> int:
    """The peer that failed most counts for no more than the next, since the fault may be that peer's."""
    if cluster_size <= 2:
        return len(losses)
    _, *rest = sorted(Counter(peer for _, peer in losses).values(), reverse=True) or [0]
    return sum(rest) + max(rest, default=0)
