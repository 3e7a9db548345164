"""Finds a flaky port by counting its failed hops (losses). It fails too seldom for a check to catch it."""

import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence

from ringwatch.model.faults import Fault, FaultProgress, Kind, LaneState, Scope
from ringwatch.model.rings import LaneProfile
from ringwatch.rings.blame.hysteresis import record_failure, record_inconclusive, record_pass
from ringwatch.rings.blame.judge import TrialOutcome, TrialResult
from ringwatch.rings.blame.witnesses import NEIGHBOURS, PeerAnswers, has_reached_many

WINDOW = 120  # rings
LOSSES = 16  # in the window, to raise `flaky`
WORSE_THAN_NEIGHBOURS = 5  # times their median, to blame this node
LOSSY_RINGS, LOSSY_LOSSES = 8, 3  # so many losses in so few rings cast doubt on a GPU backend's verdicts

INSIDE_TRIALS = 64  # so many trials with mates show that the losses happen beyond the leaf
INSIDE_SHARE = 1 / 3  # this node is blamed if those trials lose at least this share of what its rings lose


class InsideLosses:
    """Counts a lossy lane's trials with its mates. A bad port loses those too, and a bad uplink loses none.

    Where the leaf is unknown, the other lossy nodes stand in for its mates. A `FaultState` owns it.
    """

    def __init__(self) -> None:
        self.partners: list[str] = []
        self._lost: dict[str, deque[bool]] = {}

    def choose(self, candidates: Sequence[str]) -> list[str]:
        """Return the members for the next trials. Those tried before come first, so that results add up."""
        self.partners = sorted(candidates, key=lambda name: name not in self._lost)[:NEIGHBOURS]
        self._lost = {name: self._lost.get(name, deque(maxlen=INSIDE_TRIALS)) for name in self.partners}
        return (self.partners * NEIGHBOURS)[:NEIGHBOURS]

    def note(self, outcomes: Iterable[TrialOutcome]) -> None:
        for each in outcomes:
            if each.answer in (TrialResult.PASSED, TrialResult.FAILED) and each.trial.other in self._lost:
                self._lost[each.trial.other].append(each.answer is TrialResult.FAILED)

    def scope(self, ring_rate: float) -> Scope | None:
        """Return where the losses are, or None while there are too few trials to say."""
        results = [lost for each in self._lost.values() for lost in each]
        if sum(results) > 1 and sum(results) >= INSIDE_SHARE * ring_rate * len(results):
            return Scope.NODE if all(map(any, self._lost.values())) else None
        return Scope.UNRESOLVED if len(results) >= INSIDE_TRIALS else None


def note_losses(saved: LaneState, lost_with: Sequence[str], now: float, *, clean: bool) -> None:
    """Count a scheduled ring and its losses.

    A ring without losses is not `clean` if a hop was slow, or failed through a peer's fault.
    """
    saved.rings += 1
    recent = [loss for loss in saved.losses if loss[0] > saved.rings - WINDOW]
    saved.losses = recent + [(saved.rings, peer) for peer in lost_with]
    if lost_with:
        record_inconclusive(saved.flaky)
    elif clean and saved.flaky.fault:
        record_pass(saved.flaky, now)
        if saved.flaky.fault is None:
            # The losses stay in its rate, or a neighbour that clears later would look far worse than it.
            saved.forgiven = saved.rings


def drop_latest_run(saved: LaneState) -> None:
    """Drop the latest unbroken run of losses, which belongs to the fault that was just raised."""
    lossy, start = {ring for ring, _ in saved.losses}, saved.rings
    while start in lossy:
        start -= 1
    saved.losses = [loss for loss in saved.losses if loss[0] < start]


def drop_losses_with(saved: LaneState, faulted: Collection[str]) -> None:
    """Drop the losses with these peers, which date from before the peers found their own faults.

    An unresolved `flaky` that they explain goes with them, so that a cut leaf is one alert.
    """
    kept = [loss for loss in saved.losses if loss[1] not in faulted]
    is_unresolved = saved.flaky.fault and saved.flaky.fault.scope is Scope.UNRESOLVED
    if is_unresolved and len(kept) < min(len(saved.losses), LOSSES / 2):
        saved.flaky = FaultProgress()
    saved.losses = kept


def loss_rate(saved: LaneState, cluster_size: int) -> float | None:
    """Return the losses per ring, or None while there are too few rings for a peer to compare with."""
    rings = min(saved.rings, WINDOW)
    return _count_losses(saved.losses, cluster_size) / rings if rings >= LOSSES // 2 else None


def is_lossy(saved: LaneState) -> bool:
    """Whether the lane loses hops now and then, and nothing shows that its own port is the cause."""
    if saved.flaky.fault:
        return saved.flaky.fault.scope is not Scope.NODE
    return len({peer for ring, peer in saved.losses if ring > saved.rings - LOSSY_RINGS}) >= LOSSY_LOSSES


def is_suspect(saved: LaneState, peers: PeerAnswers) -> bool:
    """Whether the lane has reached half of both thresholds that would blame its own port for `flaky`."""
    lost, rates = _unforgiven_losses(saved, peers), _neighbours_rates(peers)
    if lost < LOSSES / 2 or not rates or (saved.flaky.fault and saved.flaky.fault.scope is Scope.NODE):
        return False
    return lost >= WORSE_THAN_NEIGHBOURS / 2 * statistics.median(rates) * min(saved.rings, WINDOW)


def equally_lossy(saved: LaneState, peers: PeerAnswers) -> dict[str, LaneProfile]:
    """Return the members that answered and lose at least half as many hops as this lane."""
    own = loss_rate(saved, len(peers.topology))
    return {name: lane for name, lane in peers.free.items() if own and 2 * (lane.loss_rate or 0) >= own}


def judge_losses(
    saved: LaneState, peers: PeerAnswers, inside: InsideLosses, now: float, interval: float
) -> None:
    """Raise `flaky`, or narrow it down to this node."""
    current, fault = saved.flaky.fault, _flaky_fault(saved, peers, inside)
    if fault and (current is None or (current.scope, fault.scope) == (Scope.UNRESOLVED, Scope.NODE)):
        record_failure(saved.flaky, fault, now, interval)


def _unforgiven_losses(saved: LaneState, peers: PeerAnswers) -> int:
    return _count_losses([loss for loss in saved.losses if loss[0] > saved.forgiven], len(peers.topology))


def _neighbours_rates(peers: PeerAnswers) -> list[float]:
    lanes = peers.neighbours.values()
    return [each.loss_rate for each in lanes if each.loss_rate is not None and not each.quarantined]


def _flaky_fault(saved: LaneState, peers: PeerAnswers, inside: InsideLosses) -> Fault | None:
    cluster_size = len(peers.topology)
    lost = _unforgiven_losses(saved, peers)
    if lost < LOSSES:
        return None
    if not has_reached_many(saved, peers) and not any(peer in saved.reached for _, peer in saved.losses):
        return None  # those peers may be on another fabric
    rings = min(saved.rings, WINDOW)
    evidence = f"{lost} hops failed in the last {rings} rings"
    rates = _neighbours_rates(peers)
    # A single peer shares every loss, so comparing with it shows nothing.
    if cluster_size <= 2 or not rates:
        return Fault(
            scope=Scope.UNRESOLVED, kind=Kind.FLAKY, evidence=f"{evidence}, with no neighbour to compare"
        )
    usual = statistics.median(rates) * rings
    if WORSE_THAN_NEIGHBOURS / 2 * usual <= lost < WORSE_THAN_NEIGHBOURS * usual and rings < WINDOW:
        return None  # a few chance losses of the neighbours' decide this, so wait for more rings
    evidence += f"; its neighbours' median is {usual:.0f}"
    scope: Scope | None = Scope.NODE if lost >= WORSE_THAN_NEIGHBOURS * usual else Scope.UNRESOLVED
    if scope is Scope.NODE and (inside.partners or peers.has_mates):
        scope = inside.scope(lost / rings) if inside.partners else Scope.UNRESOLVED
        evidence += "" if scope is Scope.NODE else "; nothing shows that it loses any inside its leaf"
    return Fault(scope=scope, kind=Kind.FLAKY, evidence=evidence) if scope else None


def _count_losses(losses: Sequence[tuple[int, str]], cluster_size: int) -> int:
    """Count the losses. The worst peer's are capped at the second worst's, since it may be the cause."""
    if cluster_size <= 2:
        return len(losses)
    _, *rest = sorted(Counter(peer for _, peer in losses).values(), reverse=True) or [0]
    return sum(rest) + max(rest, default=0)
