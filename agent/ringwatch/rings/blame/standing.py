"""One lane's suspicion and faults. Rings and checks come in; what to check and what to export come out."""

from collections import deque
from collections.abc import Callable

from ringwatch.model.backends import Backend
from ringwatch.model.faults import Fault, Kind, LaneMemory, Scope, Verdict
from ringwatch.model.rings import Result, Ring, Skip
from ringwatch.rings.blame import evidence, losses, paths, verdicts
from ringwatch.rings.blame.case import Case, acquaintances, case_of
from ringwatch.rings.blame.check import Conclusion, NoFault
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.suspicion import Suspicion

MOST_FLOW_LABELS = 16
MOST_PAST_PARTNERS = 16


class Standing:
    def __init__(self, memory: LaneMemory, backend: Backend, interval: float) -> None:
        self.memory = memory
        self._backend = backend
        self._interval = interval
        self._suspicion = Suspicion()
        self._under_check = self._suspicion
        self._past_partners: deque[str] = deque(maxlen=MOST_PAST_PARTNERS)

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
    def sidelined(self) -> bool:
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
        return verdicts.is_open(self.memory.own) or bool(paths.open_ones(self.memory))

    @property
    def wants_check(self) -> bool:
        return bool(self._suspicion) or self.is_open

    @property
    def acquaintances(self) -> list[str]:
        return acquaintances(self.memory, self._suspicion)

    def note_ring(self, ring: Ring, me: str, now: float) -> None:
        """Take in a scheduled ring. A failed hop makes a suspect, not a fault."""
        if faulted := [name for name, why in ring.left_out.items() if why.reason is Skip.FAULTED]:
            losses.drop_those_with(self.memory, faulted)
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
            losses.note_ring(self.memory, lost_with, now, clean=result is Result.OK)

    def begin_check(self, peers: Peers) -> Case:
        self._under_check = self._suspicion
        return case_of(self.memory, self._suspicion, peers, self._backend)

    def conclude(self, conclusion: Conclusion, peers: Peers, now: float) -> None:
        memory, unsure = self.memory, conclusion.verdict is NoFault.UNSURE
        # A hop that failed while the check ran needs a check of its own.
        if self._suspicion is self._under_check:
            self._suspicion = self._suspicion.after_unsure_check() if unsure else Suspicion()
        self._apply(memory.own, conclusion, peers, now)
        if self.sidelined:
            losses.drop_latest_run(memory)
        if not unsure:
            self._conclude_paths(conclusion, peers, now)
        paths.forget_old(memory, peers.topology, now, self._interval)
        losses.judge(memory, peers, now, self._interval)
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
                verdicts.doubt(verdict)
        for partner, path in conclusion.paths.items():
            theirs = path.verdict is Scope.PATH and not paths.is_mine_to_export(path.outcomes, peers.me)
            verdict = self.memory.paths.setdefault(partner, Verdict())
            self._apply(verdict, Conclusion(NoFault.CLEAN) if theirs else path, peers, now)

    def _apply(self, verdict: Verdict, conclusion: Conclusion, peers: Peers, now: float) -> None:
        if isinstance(conclusion.verdict, Scope):
            fault = evidence.fault_of(conclusion.verdict, conclusion, self.memory, peers)
            verdicts.accuse(verdict, fault, now, self._interval)
            for each in conclusion.outcomes:
                if each.trial.one == peers.me and each.failed_hops:
                    self._remember_label(each.trial.other, each.ring.flow_label)
        elif conclusion.verdict is NoFault.CLEAN:
            verdicts.acquit(verdict, now)
        elif conclusion.verdict is NoFault.MIXED:
            verdicts.doubt(verdict)

    def _remember_label(self, peer: str, flow_label: int) -> None:
        labels = {name: label for name, label in self.memory.flow_labels.items() if name != peer}
        self.memory.flow_labels = dict([*labels.items(), (peer, flow_label)][-MOST_FLOW_LABELS:])
