"""When a fault is raised, and when it is lifted."""

import statistics
from collections import Counter
from collections.abc import Collection, Container, Sequence

from msgspec.structs import replace

from ringwatch.model.faults import Fault, Kind, LaneState, Scope, Verdict
from ringwatch.rings.blame.judge import Outcome, directions_always_failed
from ringwatch.rings.blame.witnesses import Peers, is_wide

CONFIRMATIONS = 3  # checks running, for every scope but `node`
RETESTS = 2
CALM_RINGS = 30  # to clear `flaky`
MAX_RELAPSES = 4
RELAPSE_ROUNDS = 240  # a fault that stays away for longer than this starts afresh

# A restarting agent may be out of the list for a moment, and its own list may be empty at first.
UNLISTED_CHECKS = 20

WINDOW = 120  # rings
LOSSES = 16
WORSE_THAN_NEIGHBOURS = 5


def is_open(verdict: Verdict) -> bool:
    return verdict.fault is not None or verdict.pending is not None


def cleared_lately(verdict: Verdict, now: float, interval: float) -> bool:
    return verdict.cleared_at is not None and now - verdict.cleared_at < RELAPSE_ROUNDS * interval


def record_failure(verdict: Verdict, fault: Fault, now: float, interval: float) -> None:
    verdict.passes = 0
    same_scope = verdict.pending is not None and verdict.pending.scope is fault.scope
    verdict.pending, verdict.sightings = fault, verdict.sightings + 1 if same_scope else 1
    standing = verdict.fault
    is_located = standing and standing.scope is not Scope.UNRESOLVED and not standing.never_worked
    if is_located and fault.scope is Scope.UNRESOLVED:
        return  # losing the witnesses takes nothing from what they showed
    if fault.scope is not Scope.NODE and fault.kind is not Kind.FLAKY and verdict.sightings < CONFIRMATIONS:
        return
    if standing is None:
        back_soon = cleared_lately(verdict, now, interval)
        verdict.relapses = min(verdict.relapses + 1, MAX_RELAPSES) if back_soon else 0
    verdict.fault = replace(fault, since=standing.since if standing else now)


def record_inconclusive(verdict: Verdict) -> None:
    """Neither a sighting nor a clean retest: both counts start again."""
    verdict.pending, verdict.sightings, verdict.passes = None, 0, 0
    if verdict.fault:  # one of its witnesses may be the broken one by now
        verdict.fault = replace(verdict.fault, witnesses=())


def record_pass(verdict: Verdict, now: float) -> None:
    verdict.pending, verdict.sightings = None, 0
    if verdict.fault is None:
        return
    verdict.passes += 1
    needed = CALM_RINGS if verdict.fault.kind is Kind.FLAKY else RETESTS
    if verdict.passes >= needed << verdict.relapses:
        verdict.fault, verdict.passes, verdict.cleared_at = None, 0, now


# MERGED: Keeps a lane's verdicts on the ways to single members.


def open_paths(memory: LaneState) -> list[str]:
    return [name for name, path in memory.paths.items() if is_open(path)]


def is_mine_to_export(outcomes: Sequence[Outcome], me: str) -> bool:
    """Both ends find a broken path, and one reports it: the sender, or the lower name if both ways fail."""
    mine = [each for each in outcomes if each.trial.one == me]
    partner, ring = mine[0].trial.other, mine[0].ring
    outward, inward = directions_always_failed(mine)
    return outward and (not inward or (ring.node(me), me) < (ring.node(partner), partner))


def forget_old_paths(memory: LaneState, members: Container[str], now: float, interval: float) -> None:
    """Drop those that are settled, and those that can never be retested since the member has left."""
    for name, path in list(memory.paths.items()):
        path.unlisted = 0 if name in members else path.unlisted + 1
        settled = not (is_open(path) or cleared_lately(path, now, interval))
        if settled or path.unlisted >= UNLISTED_CHECKS:
            del memory.paths[name]


# MERGED: Finds a port that fails too seldom for a check to catch it, by counting its failed hops.


def note_losses(memory: LaneState, lost_with: Sequence[str], now: float, *, clean: bool) -> None:
    """A ring with no loss is still not clean if a hop was slow, or failed through a peer's fault."""
    memory.rings += 1
    recent = [loss for loss in memory.losses if loss[0] > memory.rings - WINDOW]
    memory.losses = recent + [(memory.rings, peer) for peer in lost_with]
    if lost_with:
        record_inconclusive(memory.flaky)
    elif clean and memory.flaky.fault:
        record_pass(memory.flaky, now)
        if memory.flaky.fault is None:
            # The losses stay in its rate, or a neighbour that clears later would look far worse than it.
            memory.forgiven = memory.rings


def drop_latest_run(memory: LaneState) -> None:
    """The rings that failed in a row before a port was found dead are that fault's, and end with it."""
    lossy, start = {ring for ring, _ in memory.losses}, memory.rings
    while start in lossy:
        start -= 1
    memory.losses = [loss for loss in memory.losses if loss[0] < start]


def drop_those_with(memory: LaneState, faulted: Collection[str]) -> None:
    """They date from before those peers knew of their faults."""
    memory.losses = [loss for loss in memory.losses if loss[1] not in faulted]


def loss_rate(memory: LaneState, cluster_size: int) -> float | None:
    """Losses in a ring, once there are enough rings for a peer to compare itself with."""
    rings = min(memory.rings, WINDOW)
    return _count_losses(memory.losses, cluster_size) / rings if rings >= LOSSES // 2 else None


def judge_losses(memory: LaneState, peers: Peers, now: float, interval: float) -> None:
    """Raise `flaky`, or narrow it down to this node."""
    standing, fault = memory.flaky.fault, _flaky_fault(memory, peers)
    if fault and (standing is None or (standing.scope, fault.scope) == (Scope.UNRESOLVED, Scope.NODE)):
        record_failure(memory.flaky, fault, now, interval)


def _flaky_fault(memory: LaneState, peers: Peers) -> Fault | None:
    cluster_size = len(peers.topology)
    lost = _count_losses([loss for loss in memory.losses if loss[0] > memory.forgiven], cluster_size)
    if lost < LOSSES:
        return None
    if not is_wide(memory, peers) and not any(peer in memory.reached for _, peer in memory.losses):
        return None  # those peers may be on another fabric
    rings = min(memory.rings, WINDOW)
    evidence = f"{lost} hops failed in the last {rings} rings"
    rates = [
        each.loss_rate
        for each in peers.neighbours.values()
        if each.loss_rate is not None and not each.quarantined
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


def _count_losses(losses: Sequence[tuple[int, str]], cluster_size: int) -> int:
    """The peer that failed most counts for no more than the next, since the fault may be that peer's."""
    if cluster_size <= 2:
        return len(losses)
    _, *rest = sorted(Counter(peer for _, peer in losses).values(), reverse=True) or [0]
    return sum(rest) + max(rest, default=0)
