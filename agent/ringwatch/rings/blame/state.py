"""One lane's suspicion and faults. Rings and checks come in; what to check and what to export come out."""

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from ringwatch.model.backends import BackendSpec
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.faults import Fault, Kind, LaneState, Scope, Verdict
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Hop, Lane, Result, Ring, SkipReason
from ringwatch.rings.blame import verdicts
from ringwatch.rings.blame.check import Case, Conclusion, NoFault, Suspicion, case_of, recent_partners
from ringwatch.rings.blame.judge import Outcome, TrialResult
from ringwatch.rings.blame.verdicts import (
    drop_latest_run,
    drop_those_with,
    forget_old_paths,
    is_mine_to_export,
    judge_losses,
    note_losses,
    open_paths,
)
from ringwatch.rings.blame.witnesses import Peers, is_proven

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


# MERGED: Writes a conclusion up as a fault, and a fault as a finding.


def own_failed_hops(conclusion: Conclusion, me: str) -> list[Hop]:
    return [hop for each in conclusion.outcomes if each.trial.one == me for hop in each.failed_hops]


def fault_of(scope: Scope, conclusion: Conclusion, memory: LaneState, peers: Peers) -> Fault:
    hops = own_failed_hops(conclusion, peers.me)
    results = Counter(hop.result for hop in hops)
    # Result lists the worst first, which settles a tie. With no hop at all, the port is down.
    result = max(Result, key=lambda each: results[each]) if hops else Result.DOWN
    sentences = [*_local_readings(memory.lane, hops, peers.mtus), *_story(conclusion.outcomes)]
    first = conclusion.outcomes[0] if scope is Scope.PATH else None
    # Beside a leaf that is cut off, a mate may fail for reasons of its own.
    failed_with = conclusion.witnesses if scope is Scope.DOMAIN else conclusion.failed_with
    return Fault(
        scope=scope,
        kind=Kind(result),
        evidence="; ".join(sentences),
        peer=first.ring.node(first.trial.other) if first else "",
        witnesses=tuple(conclusion.witnesses),
        never_worked=not is_proven(scope, Kind(result), failed_with, memory, peers),
    )


def finding_of(fault: Fault, lane: Lane) -> Finding:
    if fault.never_worked:
        evidence = f"{lane} has never passed with these nodes: {fault.evidence}"
        return causes.RAIL_NEVER_PASSED.found(evidence, lane.device, port=lane.port)
    by_kind = fault.scope is Scope.NODE or fault.kind is Kind.SETUP
    cause = CAUSES_BY_KIND[fault.kind] if by_kind else CAUSES_BY_SCOPE[fault.scope]
    return cause.found(f"{lane} is {fault.kind}: {fault.evidence}", lane.device, port=lane.port)


def _local_readings(lane: Lane, hops: Sequence[Hop], peers_mtus: Sequence[int]) -> Iterator[str]:
    if lane.obstacle:
        yield lane.obstacle.detail
    if lane.mtu and peers_mtus and (usual := statistics.mode(peers_mtus)) != lane.mtu:
        yield f"the MTU is {lane.mtu} here and {usual} on its peers"
    elif hops and all(hop.result is Result.DOWN and hop.phase == "hop" for hop in hops):
        yield "small packets pass and full-sized ones do not, as when the switch port's MTU is too small"
    if lane.caveat:
        yield lane.caveat


def _story(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Who tried what, in order. Each error is told once."""
    told = set()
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
        if (kind := (hop.result, hop.phase)) not in told:
            told.add(kind)
            sentence += f" ({first.ring.describe(hop)})"
        yield sentence


class FaultState:
    def __init__(self, memory: LaneState, backend: BackendSpec, interval: float) -> None:
        self.memory = memory
        self._backend = backend
        self._interval = interval
        self._suspicion = Suspicion()
        self._under_check = self._suspicion
        self._past_partners: deque[str] = deque(maxlen=MAX_PAST_PARTNERS)

    @property
    def faults(self) -> list[Fault]:
        memory = self.memory
        own = None if self.never_passed else memory.own.fault
        # A fault that is there all the time says more than a count of failures.
        first = own if own and own.scope is not Scope.UNRESOLVED else memory.flaky.fault or own
        return [fault for fault in (first, *(path.fault for path in memory.paths.values())) if fault]

    @property
    def never_passed(self) -> Fault | None:
        """A failure with members that it has never reached. That is the set-up's, and must page nobody."""
        fault = self.memory.own.fault
        return fault if fault and (fault.never_worked or self.passes_nowhere) else None

    @property
    def passes_nowhere(self) -> bool:
        """Whether it has never passed, and its peers fail with each other too."""
        fault = self.memory.own.fault
        return fault is not None and fault.scope is Scope.UNRESOLVED and not self.memory.has_passed

    @property
    def is_cut_off(self) -> bool:
        fault = self.memory.own.fault
        return fault is not None and fault.scope is Scope.DOMAIN and not fault.never_worked

    @property
    def is_stranded(self) -> bool:
        fault = self.memory.own.fault
        return fault is not None and fault.kind is Kind.DOWN and not fault.is_own

    @property
    def quarantined(self) -> bool:
        """Whether it stays out of scheduled rings, where it would only keep its partners from passing."""
        fault = self.memory.own.fault
        if fault is None or fault.scope is not Scope.NODE:
            return fault is not None and fault.scope is Scope.DOMAIN
        return fault.kind is Kind.DOWN or (self._backend.fails_as_one and fault.kind is not Kind.SLOW)

    @property
    def faulted(self) -> bool:
        """Whether a peer should put a failure with this lane down to this lane."""
        flaky = self.memory.flaky.fault
        return self.memory.own.fault is not None or (flaky is not None and flaky.scope is Scope.NODE)

    @property
    def is_open(self) -> bool:
        """Whether a fault is building up or waiting to clear, which takes one check a round."""
        return verdicts.is_open(self.memory.own) or bool(open_paths(self.memory))

    @property
    def wants_check(self) -> bool:
        return bool(self._suspicion) or self.is_open

    @property
    def recent_partners(self) -> list[str]:
        return recent_partners(self.memory, self._suspicion)

    def note_ring(self, ring: Ring, me: str, now: float) -> None:
        """Take in a scheduled ring. A failed hop makes a suspect, not a fault."""
        if faulted := [name for name, why in ring.left_out.items() if why.reason is SkipReason.FAULTED]:
            drop_those_with(self.memory, faulted)
        if (result := ring.result_of(me)) is Result.SKIPPED:
            return
        lost_with, failed_before = [], set(self._past_partners)
        for hop in ring.hops_of(me):
            peer = hop.receiver if hop.sender == me else hop.sender
            if hop.result.failed and not self._is_explained(ring, me, peer):
                self._suspicion = self._suspicion.with_failure(
                    peer, again=peer in failed_before, slow=result is Result.SLOW
                )
                self._past_partners.append(peer)
                self._remember_label(peer, ring.flow_label)
                if hop.result in (Result.DOWN, Result.CORRUPT):
                    lost_with.append(peer)
        if not verdicts.is_open(self.memory.own):
            note_losses(self.memory, lost_with, now, clean=result is Result.OK)

    def begin_check(self, peers: Peers) -> Case:
        self._under_check = self._suspicion
        return case_of(self.memory, self._suspicion, peers, self._backend)

    def conclude(self, conclusion: Conclusion, peers: Peers, now: float) -> None:
        memory, unsure = self.memory, conclusion.verdict is NoFault.UNSURE
        # A hop that failed while the check ran needs a check of its own.
        if self._suspicion is self._under_check:
            self._suspicion = self._suspicion.after_unsure_check() if unsure else Suspicion()
        self._apply(memory.own, conclusion, peers, now)
        if self.quarantined:
            drop_latest_run(memory)
        if not unsure:
            self._conclude_paths(conclusion, peers, now)
        forget_old_paths(memory, peers.topology, now, self._interval)
        judge_losses(memory, peers, now, self._interval)
        if not self.wants_check:
            memory.flow_labels = {}

    def convict(self, conclusion: Conclusion, peers: Peers, now: float) -> None:
        """Take in the `node` verdict of a check on request. The other verdicts need rounds, not checks."""
        self._apply(self.memory.own, conclusion, peers, now)

    def forget(self, is_over: Callable[[Fault], bool]) -> None:
        """Drop these faults with their past, as after a repair."""
        memory = self.memory

        def is_dropped(verdict: Verdict) -> bool:
            return verdict.fault is not None and is_over(verdict.fault)

        if is_dropped(memory.own):
            memory.own = Verdict()
        if is_dropped(memory.flaky):
            memory.flaky, memory.forgiven = Verdict(), memory.rings
        memory.paths = {name: path for name, path in memory.paths.items() if not is_dropped(path)}

    def _is_explained(self, ring: Ring, me: str, peer: str) -> bool:
        """Where one member's failure stops the whole ring, any faulted member explains it."""
        if self._backend.fails_as_one:
            return any(name != me for name in ring.faulted)
        return peer in ring.faulted

    def _conclude_paths(self, conclusion: Conclusion, peers: Peers, now: float) -> None:
        for partner, verdict in self.memory.paths.items():
            if partner not in conclusion.paths:
                verdicts.record_inconclusive(verdict)
        for partner, path in conclusion.paths.items():
            theirs = path.verdict is Scope.PATH and not is_mine_to_export(path.outcomes, peers.me)
            verdict = self.memory.paths.setdefault(partner, Verdict())
            self._apply(verdict, Conclusion(NoFault.CLEAN) if theirs else path, peers, now)

    def _apply(self, verdict: Verdict, conclusion: Conclusion, peers: Peers, now: float) -> None:
        if isinstance(conclusion.verdict, Scope):
            fault = fault_of(conclusion.verdict, conclusion, self.memory, peers)
            verdicts.record_failure(verdict, fault, now, self._interval)
            for each in conclusion.outcomes:
                if each.trial.one == peers.me and each.failed_hops:
                    self._remember_label(each.trial.other, each.ring.flow_label)
        elif conclusion.verdict is NoFault.CLEAN:
            verdicts.record_pass(verdict, now)
        elif conclusion.verdict is NoFault.MIXED:
            verdicts.record_inconclusive(verdict)

    def _remember_label(self, peer: str, flow_label: int) -> None:
        labels = {name: label for name, label in self.memory.flow_labels.items() if name != peer}
        self.memory.flow_labels = dict([*labels.items(), (peer, flow_label)][-MAX_FLOW_LABELS:])
