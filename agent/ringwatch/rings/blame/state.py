"""One lane's suspicion and faults. It turns a check's conclusion into a fault, and a fault into a finding."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.faults import Fault, FaultProgress, Kind, LaneState, LeafState, Scope
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Hop, Lane, LaneProfile, Result, Ring, SkipReason
from ringwatch.model.text import counted
from ringwatch.rings.blame import flaky, hysteresis
from ringwatch.rings.blame.case import UNSURE_CHECKS, Case, Suspicion, case_of, recent_partners
from ringwatch.rings.blame.check import Conclusion, NoFault
from ringwatch.rings.blame.judge import TrialOutcome, TrialResult, directions_always_failed
from ringwatch.rings.blame.outage import Outage
from ringwatch.rings.blame.witnesses import PeerAnswers, is_proven

CAUSES_BY_SCOPE = {
    Scope.DOMAIN: causes.DOMAIN_FAULT,
    Scope.PATH: causes.PATH_FAULT,
    Scope.UNRESOLVED: causes.UNRESOLVED_FAULT,
}
CAUSES_BY_KIND = {
    Kind.DOWN: causes.LINK_DOWN,
    Kind.SLOW: causes.LINK_SLOW,
    Kind.CORRUPT: causes.LINK_CORRUPT,
    Kind.FLAKY: causes.LINK_FLAKY,
    Kind.SETUP: causes.RING_SETUP_FAILED,
}

MAX_FLOW_LABELS = 16
MAX_PAST_PARTNERS = 16


def fault_of(scope: Scope, conclusion: Conclusion, saved: LaneState, peers: PeerAnswers) -> Fault:
    """Build the fault for a conclusion, with its evidence."""
    hops = [hop for each in conclusion.outcomes if each.trial.one == peers.me for hop in each.failed_hops]
    results = Counter(hop.result for hop in hops)
    # Result lists the worst first, which settles a tie. With no hop at all, the port is down.
    result = max(Result, key=lambda each: results[each]) if hops else Result.DOWN
    sentences = [
        *_leaf_sentences(scope, conclusion, peers),
        *_local_readings(saved.lane, hops, peers.mtus),
        *_trial_sentences(conclusion.outcomes),
    ]
    first = conclusion.outcomes[0] if scope is Scope.PATH else None
    # In a domain fault only the witnesses count, since a neighbour may fail for reasons of its own.
    failed_with = conclusion.witnesses if scope is Scope.DOMAIN else conclusion.failed_with
    return Fault(
        scope=scope,
        kind=Kind(result),
        evidence="; ".join(sentences),
        peer=first.ring.node(first.trial.other) if first else "",
        witnesses=tuple(conclusion.witnesses),
        never_worked=not is_proven(scope, Kind(result), failed_with, saved, peers),
    )


def finding_of(fault: Fault, lane: Lane) -> Finding:
    if fault.never_worked:
        evidence = f"{lane} has never passed with these nodes: {fault.evidence}"
        return causes.RAIL_NEVER_PASSED.found(evidence, lane.device, port=lane.port)
    by_kind = fault.scope is Scope.NODE or fault.kind is Kind.SETUP
    cause = CAUSES_BY_KIND[fault.kind] if by_kind else CAUSES_BY_SCOPE[fault.scope]
    return cause.found(f"{lane} is {fault.kind}: {fault.evidence}", lane.device, port=lane.port)


def _leaf_sentences(scope: Scope, conclusion: Conclusion, peers: PeerAnswers) -> Iterator[str]:
    leaf = peers.topology.domain(peers.me)
    if scope is Scope.DOMAIN and leaf:
        yield f"other nodes on {leaf} fail too"
    if conclusion.together:
        yield f"{counted(len(conclusion.together), 'other node')} or more began to fail at the same moment"
    if conclusion.leaf is LeafState.DOUBTED:
        yield f"nothing shows that {leaf or 'its leaf'} and its uplinks work"


def _local_readings(lane: Lane, hops: Sequence[Hop], peers_mtus: Sequence[int]) -> Iterator[str]:
    if lane.obstacle:
        yield lane.obstacle.detail
    if lane.mtu and peers_mtus and (usual := statistics.mode(peers_mtus)) != lane.mtu:
        yield f"the MTU is {lane.mtu} here and {usual} on its peers"
    elif hops and all(hop.result is Result.DOWN and hop.phase == "hop" for hop in hops):
        yield "small packets pass and full-sized ones do not, as when the switch port's MTU is too small"
    if lane.caveat:
        yield lane.caveat


def _trial_sentences(outcomes: Sequence[TrialOutcome]) -> Iterator[str]:
    """Yield a sentence for each run of like trials, in order. Each kind of error is quoted once."""
    reported = set()
    ran = (
        each
        for each in outcomes
        if each.ring.hops and each.answer in (TrialResult.PASSED, TrialResult.FAILED)
    )
    for (_, answer), group in itertools.groupby(ran, key=lambda each: (each.trial.one, each.answer)):
        alike = list(group)
        first = alike[0]
        others = ", ".join(dict.fromkeys(each.ring.node(each.trial.other) for each in alike))
        sentence = f"{first.ring.node(first.trial.one)} {answer.name.lower()} with {others}"
        hop = max(first.failed_hops or first.ring.hops, key=lambda hop: len(hop.error))
        if (kind := (hop.result, hop.phase)) not in reported:
            reported.add(kind)
            sentence += f" ({first.ring.describe(hop)})"
        yield sentence


def _is_reporting_end(outcomes: Sequence[TrialOutcome], me: str) -> bool:
    """Whether this end reports a broken path.

    Both ends find it. The sender reports it, or the lower name if both directions fail.
    """
    mine = [each for each in outcomes if each.trial.one == me]
    partner, ring = mine[0].trial.other, mine[0].ring
    outward, inward = directions_always_failed(mine)
    return outward and (not inward or (ring.node(me), me) < (ring.node(partner), partner))


class FaultState:
    """Decides when one lane needs a check, and which faults it has.

    Its `LaneRecord` passes in the scheduled rings, and `RetestScheduler` the checks. `saved` goes into the
    state file.
    """

    def __init__(self, saved: LaneState, spec: BackendSpec, interval: float) -> None:
        self.saved = saved
        self._spec = spec
        self._interval = interval
        self._suspicion = Suspicion()
        self._under_check = self._suspicion
        self._past_partners: deque[str] = deque(maxlen=MAX_PAST_PARTNERS)
        self.outage = Outage(interval)
        self._silence_under_check: float | None = None  # when the silence began that is being checked
        self._check_began = 0.0
        self._inside = flaky.InsideLosses()
        self._leaf: LeafState | None = None  # by the latest check that had a result; None if one is awaited

    @property
    def faults(self) -> list[Fault]:
        saved = self.saved
        own = None if self.never_passed else saved.own.fault
        # A located, constant fault says more than a count of failures.
        first = own if own and own.scope is not Scope.UNRESOLVED else saved.flaky.fault or own
        slow = next(iter(saved.slow.values()), None)
        if first and first.is_own and first.kind is Kind.SLOW:
            slow = None  # one `slow` fault is enough
        return [fault for fault in (first, slow, *(path.fault for path in saved.paths.values())) if fault]

    @property
    def never_passed(self) -> Fault | None:
        """The fault, if it is with members that the lane has never reached.

        That points to the set-up, and must page nobody.
        """
        fault = self.saved.own.fault
        return fault if fault and (fault.never_worked or self.passes_nowhere) else None

    @property
    def passes_nowhere(self) -> bool:
        """Whether it has never passed, and its peers fail with each other too."""
        fault = self.saved.own.fault
        return fault is not None and fault.scope is Scope.UNRESOLVED and not self.saved.has_passed

    @property
    def is_cut_off(self) -> bool:
        fault = self.saved.own.fault
        return fault is not None and fault.scope is Scope.DOMAIN and not fault.never_worked

    @property
    def is_stranded(self) -> bool:
        """Whether the lane is down through no fault of its own."""
        fault = self.saved.own.fault
        return fault is not None and fault.kind is Kind.DOWN and not fault.is_own

    @property
    def quarantined(self) -> bool:
        """Whether the lane stays out of scheduled rings, where it would only make its partners fail."""
        fault = self.saved.own.fault
        if fault is None or fault.scope is not Scope.NODE:
            return fault is not None and fault.scope is Scope.DOMAIN
        return fault.kind is Kind.DOWN or (self._spec.fails_as_one and fault.kind is not Kind.SLOW)

    @property
    def faulted(self) -> bool:
        """Whether a peer should blame this lane when a hop between them fails."""
        flaky = self.saved.flaky.fault
        return self.saved.own.fault is not None or (flaky is not None and flaky.scope is Scope.NODE)

    @property
    def is_open(self) -> bool:
        """Whether a fault is pending or raised. Either takes one check in each round."""
        return self.saved.own.is_open or bool(hysteresis.open_paths(self.saved))

    @property
    def wants_check(self) -> bool:
        return bool(self._suspicion) or self.is_open

    @property
    def leaf(self) -> LeafState:
        """What the checks say of the leaf, for the node's fitness."""
        own = self.saved.own
        if own.has_proven(Scope.DOMAIN):
            return LeafState.FAILED
        if own.pending and own.pending.scope is Scope.NODE and not own.fault:
            return LeafState.DOUBTED  # its leaf has only just come back
        if self._leaf is None:
            return LeafState.CHECKING if self.saved.lane.is_down and not own.fault else LeafState.UNKNOWN
        return self._leaf

    @property
    def leaf_for_other_lanes(self) -> LeafState:
        """The leaf's state, for the checks of a GPU backend's lane on the same rail."""
        saved, leaf = self.saved, self.leaf
        if leaf in (LeafState.FAILED, LeafState.DOUBTED):
            return leaf
        if saved.own.fault and saved.own.fault.is_own:
            return LeafState.WORKS
        if flaky.is_lossy(saved):
            return LeafState.DOUBTED
        passes = all(self.outage.passed_in_ring) and not saved.lane.obstacle and not self.wants_check
        return LeafState.WORKS if passes else LeafState.UNKNOWN

    def is_troubled(self, now: float) -> bool:
        """Whether no traffic seems to get beyond the lane's leaf, even if no check has run yet."""
        fault = self.saved.own.latest
        return (fault is not None and fault.kind is Kind.DOWN) or self.outage.has_signs(now)

    @property
    def recent_partners(self) -> list[str]:
        return recent_partners(self.saved, self._suspicion)

    def note_ring(self, ring: Ring, me: str, now: float) -> None:
        """Record a scheduled ring. A failed hop makes the lane a suspect, but only a check raises a fault."""
        if faulted := [name for name, why in ring.left_out.items() if why.reason is SkipReason.FAULTED]:
            flaky.drop_losses_with(self.saved, faulted)
        if (result := ring.result_of(me)) is Result.SKIPPED:
            return
        self.outage.note_ring(ring, me, now, fails_as_one=self._spec.fails_as_one)
        lost_with, failed_before = [], set(self._past_partners)
        for hop in ring.hops_of(me):
            peer = hop.partner_of(me)
            if hop.result.failed and not self._is_explained(ring, me, peer):
                self._suspicion = self._suspicion.with_failure(
                    peer, again=peer in failed_before, slow=result is Result.SLOW
                )
                self._past_partners.append(peer)
                self._remember_label(peer, ring.flow_label)
                if hop.result in (Result.DOWN, Result.CORRUPT):
                    lost_with.append(peer)
        if not self.saved.own.is_open:
            flaky.note_losses(self.saved, lost_with, now, clean=result is Result.OK)

    def note_port(self, now: float, *, is_down: bool) -> None:
        self.outage.note_port(now, is_down=is_down)
        if not self.is_open:
            self._leaf = None

    def note_silence(self, now: float, *, is_silent: bool, checks: bool) -> bool:
        """Record that the heartbeats have stopped or are back. Return whether a check must start now.

        `checks` is set for only one of a rail's lanes, so that one silence starts one check.
        """
        if not (self.outage.note_silence(now, is_silent=is_silent) and checks) or self.quarantined:
            return False
        self._suspicion = replace(self._suspicion, slow=False, checks_left=UNSURE_CHECKS)
        return True

    def begin_check(
        self, peers: PeerAnswers, now: float = 0, lossy: Mapping[str, LaneProfile] | None = None
    ) -> Case:
        """Plan a check. `lossy` are other members that lose many hops; they stand in for unknown mates."""
        outage, case = self.outage, case_of(self.saved, self._suspicion, peers, self._spec)
        self._under_check, self._silence_under_check = self._suspicion, outage.silent_since
        self._check_began = now
        silent, outage.is_silence_unchecked = outage.is_silence_unchecked, False
        candidates = (
            peers.mates if peers.has_mates else flaky.equally_lossy(self.saved, peers) | dict(lossy or {})
        )
        free = [name for name, lane in candidates.items() if not lane.obstacle and not lane.faulted]
        return replace(
            case,
            silent=silent
            and self._spec.max_workers > 1
            and not (case.timed or case.port_down or self.quarantined),
            dark_for=outage.dark_for(now),
            passed_in_ring=outage.passed_in_ring,
            insiders=self._inside.choose(free) if flaky.is_suspect(self.saved, peers) else (),
        )

    def conclude(self, conclusion: Conclusion, peers: PeerAnswers, now: float) -> None:
        conclusion = self._weigh_silence(conclusion, now)
        saved, unsure = self.saved, conclusion.verdict is NoFault.UNSURE
        self._leaf = (self._leaf or LeafState.UNKNOWN) if unsure else conclusion.leaf
        self._inside.note(conclusion.inside)
        # A hop that failed while the check ran needs a check of its own.
        if self._suspicion is self._under_check:
            self._suspicion = self._suspicion.after_unsure_check() if unsure else Suspicion()
        # A leaf with a bad uplink may never pass a whole check, but it is no longer cut off.
        is_rejoined = (
            conclusion.verdict is NoFault.MIXED
            and conclusion.left_leaf
            and self.is_cut_off
            and self.is_stranded
        )
        self._apply(saved.own, Conclusion(NoFault.CLEAN) if is_rejoined else conclusion, peers, now)
        if self.quarantined:
            flaky.drop_latest_run(saved)
        if not unsure:
            self._conclude_paths(conclusion, peers, now)
        hysteresis.forget_old_paths(saved, peers.topology, now, self._interval)
        flaky.judge_losses(saved, peers, self._inside, now, self._interval)
        if not self.wants_check:
            saved.flow_labels = {}

    def record_node_fault(self, conclusion: Conclusion, peers: PeerAnswers, now: float) -> None:
        """Record the `node` verdict of a preflight check. Other verdicts must repeat over several rounds."""
        self._apply(self.saved.own, conclusion, peers, now)
        self._leaf = conclusion.leaf

    def forget(self, is_over: Callable[[Fault], bool]) -> None:
        """Drop the faults that `is_over` picks, with their history, as after a repair."""
        saved = self.saved

        def is_dropped(progress: FaultProgress) -> bool:
            return progress.fault is not None and is_over(progress.fault)

        if is_dropped(saved.own):
            saved.own = FaultProgress()
        if is_dropped(saved.flaky):
            saved.flaky, saved.forgiven = FaultProgress(), saved.rings
        saved.slow = {direction: fault for direction, fault in saved.slow.items() if not is_over(fault)}
        saved.paths = {name: path for name, path in saved.paths.items() if not is_dropped(path)}

    def _weigh_silence(self, conclusion: Conclusion, now: float) -> Conclusion:
        """Discard a failed check if the heartbeats came back during it. If it passed, end the outage."""
        if conclusion.verdict in (NoFault.CLEAN, NoFault.MIXED):
            self.outage.note_pass(self._check_began, now)
        has_ended = self._silence_under_check not in (None, self.outage.silent_since)
        if has_ended and isinstance(conclusion.verdict, Scope):
            return Conclusion(NoFault.UNSURE)
        return conclusion

    def _is_explained(self, ring: Ring, me: str, peer: str) -> bool:
        """Whether a known fault explains a failed hop. If all hops fail together, any other member's does."""
        if self._spec.fails_as_one:
            return any(name != me for name in ring.faulted)
        return peer in ring.faulted

    def _conclude_paths(self, conclusion: Conclusion, peers: PeerAnswers, now: float) -> None:
        for partner, progress in self.saved.paths.items():
            if partner not in conclusion.paths:
                hysteresis.record_inconclusive(progress)
        for partner, path in conclusion.paths.items():
            theirs = path.verdict is Scope.PATH and not _is_reporting_end(path.outcomes, peers.me)
            progress = self.saved.paths.setdefault(partner, FaultProgress())
            self._apply(progress, Conclusion(NoFault.CLEAN) if theirs else path, peers, now)

    def _apply(self, progress: FaultProgress, conclusion: Conclusion, peers: PeerAnswers, now: float) -> None:
        if isinstance(conclusion.verdict, Scope):
            fault = fault_of(conclusion.verdict, conclusion, self.saved, peers)
            hysteresis.record_failure(progress, fault, now, self._interval)
            for each in conclusion.outcomes:
                if each.trial.one == peers.me and each.failed_hops:
                    self._remember_label(each.trial.other, each.ring.flow_label)
        elif conclusion.verdict is NoFault.CLEAN:
            hysteresis.record_pass(progress, now)
        elif conclusion.verdict is NoFault.MIXED:
            hysteresis.record_inconclusive(progress)

    def _remember_label(self, peer: str, flow_label: int) -> None:
        labels = {name: label for name, label in self.saved.flow_labels.items() if name != peer}
        self.saved.flow_labels = dict([*labels.items(), (peer, flow_label)][-MAX_FLOW_LABELS:])
