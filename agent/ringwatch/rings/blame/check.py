"""A check: the trials by which a lane that failed a ring finds out where the fault is.

A check is a generator. It yields the trials to run side by side, and is sent their rings. The agent runs
the trials over the network, and the simulator by calling a function.
"""

from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

from ringwatch.model.backends import BackendSpec
from ringwatch.model.faults import Fault, Kind, LaneState, Scope
from ringwatch.model.rings import Result, Ring
from ringwatch.rings.blame.judge import (
    Outcome,
    Trial,
    TrialResult,
    directions_always_failed,
    fastest_seconds,
    read_trial,
)
from ringwatch.rings.blame.verdicts import open_paths
from ringwatch.rings.blame.witnesses import (
    NEIGHBOURS,
    REACHED_ASKED,
    Pair,
    Peers,
    is_apart,
    known_pairs_first,
    unreached_members,
    witness_pairs,
)

MAX_PARTNERS = 4  # the most that a check retests, so that its cost does not grow with the cluster
UNSURE_CHECKS = 3  # a suspicion is dropped after this many checks without a result

T = TypeVar("T")
Steps = Generator[list[Trial], list[Ring], T]

# Each trial takes a fresh flow label. With fewer, one bad spine link in eight would often look like a path
# fault.
PATH_CONFIRMATIONS = 4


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
    """The input of a check: which members the suspect tries, and what it looks for."""

    me: str
    spec: BackendSpec
    pairs: Sequence[Pair]
    reached: Collection[str] = ()  # the members that it has passed with
    unreached_pairs: Sequence[Pair] = ()  # of members that it has never passed with
    lone_witness: str | None = None  # when only one member is free
    neighbours: Sequence[str] = ()  # only the free ones
    partners: Sequence[str] = ()  # the free members that it failed with
    flow_labels: Mapping[str, int] = field(default_factory=dict)
    timed: bool = False  # the suspicion is of slowness
    port_down: bool = False
    domain_dark: bool = False  # the ports of all neighbours in its domain are down
    fault: Fault | None = None  # the lane's current fault
    is_apart: bool = False  # its last checks found members that it has never been able to reach
    failed_with_unreached: bool = False  # a hop has failed with a member that it has never passed with


def case_of(saved: LaneState, suspicion: Suspicion, peers: Peers, spec: BackendSpec) -> Case:
    """Choose the witnesses, neighbours and partners for a lane's next check."""
    me, topology = peers.me, peers.topology
    partners = [name for name in _partners(saved, suspicion) if name in peers.free]
    retest = [name for name in _last_witnesses(saved) if name not in peers.faulted]
    port_down = saved.lane.is_down
    fault = saved.own.fault
    neighbours = [name for name in peers.neighbours if name in peers.free]
    if fault and fault.scope is Scope.DOMAIN:  # it is already known to fail with other domains
        neighbours = [name for name in neighbours if topology.share_domain(me, name)]
    spared = set(peers.faulted)
    # When all hops fail together, one ring is weak evidence against a partner, and that partner needs its
    # only worker for its own check.
    if spec.fails_as_one:
        spared |= set(partners) - {*suspicion.repeaters, *open_paths(saved)}
    doubted = {*partners, *peers.faulted}
    unreached = unreached_members(saved, peers)
    return Case(
        me=me,
        spec=spec,
        pairs=known_pairs_first(saved, peers, doubted, retest),
        reached=frozenset(saved.reached),
        unreached_pairs=witness_pairs(me, unreached, (), topology, retest),
        lone_witness=next(iter(peers.free), None),
        neighbours=neighbours,
        partners=[name for name in partners if name not in spared],
        flow_labels=saved.flow_labels,
        timed=not port_down and (suspicion.slow or _was_slow(saved)),
        port_down=port_down,
        domain_dark=port_down and peers.domain_dark,
        fault=fault,
        is_apart=is_apart(saved),
        failed_with_unreached=any(name in unreached for name in partners),
    )


def recent_partners(saved: LaneState, suspicion: Suspicion) -> list[str]:
    """Return the members that the lane lately failed or passed with, for its next check to include."""
    return [*_last_witnesses(saved), *_partners(saved, suspicion), *saved.reached[-REACHED_ASKED:]]


def _last_witnesses(saved: LaneState) -> Sequence[str]:
    fault = saved.own.pending or saved.own.fault
    return fault.witnesses if fault else ()


def _partners(saved: LaneState, suspicion: Suspicion) -> list[str]:
    return list(dict.fromkeys([*open_paths(saved), *suspicion.partners]))[:MAX_PARTNERS]


def _was_slow(saved: LaneState) -> bool:
    faults = (each.pending or each.fault for each in (saved.own, *saved.paths.values()))
    return any(fault and fault.kind is Kind.SLOW for fault in faults)


class NoFault(Enum):
    CLEAN = auto()  # a retest that counts towards clearing
    MIXED = auto()  # some passes and some failures
    UNSURE = auto()  # too few trials ran


@dataclass(frozen=True)
class Conclusion:
    """The result of a check. `outcomes` are the trials that support it, in order."""

    verdict: Scope | NoFault
    outcomes: Sequence[Outcome] = ()
    witnesses: Sequence[str] = ()
    paths: dict[str, "Conclusion"] = field(default_factory=dict)  # by partner
    failed_with: Collection[str] = ()  # every member that it failed with, also outside `outcomes`


def check(case: Case) -> Steps[Conclusion]:
    return _Check(case).run()


def _any(answer: TrialResult, outcomes: Iterable[Outcome]) -> bool:
    return any(outcome.answer is answer for outcome in outcomes)


def _all(answer: TrialResult, outcomes: Iterable[Outcome]) -> bool:
    return all(outcome.answer is answer for outcome in outcomes)


def _fail_alike(outcomes: Sequence[Outcome]) -> bool:
    """Whether one direction failed in every trial, as with a broken link and unlike random loss."""
    return any(directions_always_failed(outcomes))


class _Check:
    """One run of a check. Each step yields trials and returns a conclusion."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._me = case.me
        self._flow_labels = dict(case.flow_labels)
        self._side_by_side = case.spec.max_workers > 1
        self._reference: float | None = None
        self._own: list[Outcome] = []  # the trials that it was in

    def run(self) -> Steps[Conclusion]:
        conclusion = yield from self._with_witnesses()
        if conclusion.verdict in (NoFault.CLEAN, NoFault.MIXED) and self._may_be_apart():
            conclusion = (yield from self._with_unreached()) or conclusion
        return replace(conclusion, failed_with=self._others(TrialResult.FAILED))

    def _others(self, answer: TrialResult) -> set[str]:
        return {each.trial.other for each in self._own if each.answer is answer}

    def _may_be_apart(self) -> bool:
        """Whether the lane, which passes with known members, may be on another fabric than the rest."""
        case = self._case
        failed, passed = (
            self._others(each) - set(case.reached) for each in (TrialResult.FAILED, TrialResult.PASSED)
        )
        return not case.timed and (
            case.is_apart or ((case.failed_with_unreached or bool(failed)) and not passed)
        )

    def _with_unreached(self) -> Steps[Conclusion | None]:
        """Try members that it has never reached.

        Return None unless it fails with two that pass with each other.
        """
        for pair in self._case.unreached_pairs:
            outcomes = yield from self._try(self._with_each(pair))
            # One hop that arrives shows that they share a fabric, and that the port is at most flaky.
            if any(hop.result is Result.OK for each in outcomes for hop in each.ring.hops):
                return None
            if _all(TrialResult.FAILED, outcomes):
                control = yield from self._try([Trial(*pair)])
                if _all(TrialResult.PASSED, control):
                    passes = [each for each in self._own if each.answer is TrialResult.PASSED]
                    return Conclusion(Scope.DOMAIN, [*outcomes, *control, *passes], pair)
        return None

    def _with_witnesses(self) -> Steps[Conclusion]:
        if not self._case.pairs:
            return (yield from self._without_witnesses())
        isolated: list[Outcome] = []
        for pair in self._case.pairs:
            if self._case.timed and not (yield from self._take_reference(pair)):
                continue
            before = yield from self._try(self._with_each(pair))
            if _any(TrialResult.PASSED, before):
                return (yield from self._with_a_pass(before))
            if not _all(TrialResult.FAILED, before):
                continue
            control = yield from self._try([Trial(*pair)])
            if _all(TrialResult.PASSED, control):
                return (yield from self._locate(pair, before + control))
            if _all(TrialResult.FAILED, control):
                isolated += before + control
        return Conclusion(Scope.UNRESOLVED, isolated) if isolated else Conclusion(NoFault.UNSURE)

    def _without_witnesses(self) -> Steps[Conclusion]:
        """Check with one peer or none. That can show a failure, but cannot locate it."""
        if self._case.port_down:
            return Conclusion(Scope.UNRESOLVED)
        if self._case.lone_witness is None or self._case.timed:
            return Conclusion(NoFault.UNSURE)
        outcomes = yield from self._try(self._with_each([self._case.lone_witness]))
        if _all(TrialResult.FAILED, outcomes):
            return Conclusion(Scope.UNRESOLVED, outcomes)
        if not _all(TrialResult.PASSED, outcomes):
            return Conclusion(NoFault.UNSURE)
        return Conclusion(NoFault.CLEAN, paths={self._case.lone_witness: Conclusion(NoFault.CLEAN)})

    def _take_reference(self, pair: Pair) -> Steps[bool]:
        self._reference = None
        (control,) = yield from self._try([Trial(*pair)])
        self._reference = fastest_seconds(control.ring.hops)
        return control.answer is TrialResult.PASSED

    def _locate(self, pair: Pair, so_far: list[Outcome]) -> Steps[Conclusion]:
        """Decide between a node fault and a domain fault, after failing with witnesses that pass together."""
        # With one worker, six more deadlines in every round would leave no time for the other rails.
        if not self._side_by_side and self._fails_as_before(so_far):
            return Conclusion(Scope.NODE, so_far, pair)
        # Try the witnesses again: a short outage of the whole fabric may have ended before their own trial.
        others = [name for name in self._case.neighbours if name not in pair]
        witnesses = [*pair, *self._extra_witnesses(pair, NEIGHBOURS - len(others))]
        outcomes = yield from self._try(self._with_each([*witnesses, *others]))
        again, nearby = outcomes[: len(witnesses)], outcomes[len(witnesses) :]
        if _any(TrialResult.PASSED, again):
            return Conclusion(NoFault.MIXED)
        if not _all(TrialResult.FAILED, again):
            return Conclusion(NoFault.UNSURE)
        passing = next((each for each in nearby if each.answer is TrialResult.PASSED), None)
        if passing is None:
            return self._alone(pair, so_far + again, nearby)
        theirs = yield from self._try([Trial(passing.trial.other, witness) for witness in pair])
        if _all(TrialResult.FAILED, theirs):
            return Conclusion(Scope.DOMAIN, [*so_far, *again, passing, *theirs], pair)
        return Conclusion(NoFault.MIXED if _any(TrialResult.PASSED, theirs) else NoFault.UNSURE)

    def _extra_witnesses(self, pair: Pair, missing_neighbours: int) -> list[str]:
        """Return a witness to try again for each missing neighbour.

        A flaky port often fails a few trials in a row, and would look dead. Extra trials take no extra time
        when they run side by side.
        """
        return [pair[each % 2] for each in range(missing_neighbours)] if self._side_by_side else []

    def _fails_as_before(self, outcomes: list[Outcome]) -> bool:
        fault, kinds = self._case.fault, {Kind(hop.result) for each in outcomes for hop in each.failed_hops}
        return fault is not None and fault.scope is Scope.NODE and kinds == {fault.kind}

    def _alone(self, pair: Pair, so_far: list[Outcome], nearby: list[Outcome]) -> Conclusion:
        """Conclude for a lane that passes with no neighbour either."""
        outcomes = so_far + nearby
        if self._case.domain_dark:
            return Conclusion(Scope.DOMAIN, outcomes, pair)
        if self._case.port_down:
            return Conclusion(Scope.NODE, outcomes, pair)
        # Keep a domain fault if no neighbour could be tried this time.
        fault = self._case.fault
        domain_unchecked = fault and fault.scope is Scope.DOMAIN and not _any(TrialResult.FAILED, nearby)
        if domain_unchecked or _any(TrialResult.UNSURE, nearby):
            return Conclusion(NoFault.UNSURE)
        if not _fail_alike([each for each in outcomes if each.answer is TrialResult.FAILED]):
            return Conclusion(NoFault.MIXED)
        return Conclusion(Scope.NODE, outcomes, pair)

    def _with_a_pass(self, outcomes: list[Outcome]) -> Steps[Conclusion]:
        """Check the path to each partner that the lane failed with, now that its port is known to work."""
        partners = self._case.partners
        passed = [each.trial.other for each in outcomes if each.answer is TrialResult.PASSED]
        paths = {}
        for partner in partners:
            if witness := next((name for name in passed if name != partner), None):
                paths[partner] = yield from self._path_to(partner, witness)
            else:
                paths[partner] = Conclusion(NoFault.CLEAN)
        others = [each for each in outcomes if each.trial.other not in partners]
        return Conclusion(NoFault.MIXED if _any(TrialResult.FAILED, others) else NoFault.CLEAN, paths=paths)

    def _path_to(self, partner: str, witness: str) -> Steps[Conclusion]:
        first, theirs = yield from self._try([*self._with_each([partner]), Trial(witness, partner)])
        if first.answer is TrialResult.PASSED:
            return Conclusion(NoFault.CLEAN)
        if theirs.answer is TrialResult.FAILED:
            return Conclusion(NoFault.MIXED)  # the partner has a fault of its own, and will report it
        if first.answer is not TrialResult.FAILED or theirs.answer is not TrialResult.PASSED:
            return Conclusion(NoFault.UNSURE)
        failures = [first]
        for _ in range(PATH_CONFIRMATIONS):
            failures += yield from self._try(self._with_each([partner]))
            if failures[-1].answer not in (TrialResult.PASSED, TrialResult.FAILED):
                return Conclusion(NoFault.UNSURE)
            if not _fail_alike(failures):
                return Conclusion(NoFault.MIXED)
        return Conclusion(Scope.PATH, [first, theirs, *failures[1:]])

    def _with_each(self, others: Iterable[str]) -> list[Trial]:
        """Make a trial with each member.

        The first with a member reuses the flow label that failed with it.
        """
        return [Trial(self._me, other, self._flow_labels.pop(other, None)) for other in others]

    def _try(self, wanted: list[Trial]) -> Steps[list[Outcome]]:
        if self._case.port_down and wanted[0].one == self._me:
            return [Outcome(trial, TrialResult.FAILED, Ring()) for trial in wanted]
        rings = []
        # Trials that share a port would slow each other.
        for batch in [[trial] for trial in wanted] if self._case.timed else [wanted]:
            rings += yield batch
        spec = self._case.spec
        outcomes = [
            read_trial(trial, ring, spec, self._reference) for trial, ring in zip(wanted, rings, strict=True)
        ]
        self._own += [each for each in outcomes if each.trial.one == self._me]
        return outcomes
